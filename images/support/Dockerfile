# The support environment: an agent and its judge, with no Rollyard code and no tasks. Build it from examples/.
FROM python:3.12-slim
ENV PYTHONUNBUFFERED=1
# The base image has no bytecode for the standard library, and every rollout's pod would compile it again.
RUN python -m compileall -q -j 0 -x '/(tests?|site-packages)/' /usr/local/lib/python3.12 \
    && useradd --uid 10001 --create-home agent
WORKDIR /app
COPY support/requirements.txt ./
RUN pip install --no-cache-dir --root-user-action=ignore -r requirements.txt
COPY support/ ./
USER 10001:10001
CMD ["python", "agent.py"]
