# The math environment: two agents, a verifier and the tasks, with no Rollyard code. Build it from examples/.
FROM python:3.12-slim
ENV PYTHONUNBUFFERED=1
# The base image has no bytecode for the standard library, and every rollout's pod would compile it again.
RUN python -m compileall -q -j 0 -x '/(tests?|site-packages)/' /usr/local/lib/python3.12 \
    && useradd --uid 10001 --create-home agent
WORKDIR /app
COPY math/requirements.txt ./
RUN pip install --no-cache-dir --root-user-action=ignore -r requirements.txt
COPY math/ ./
USER 10001:10001
CMD ["python", "qa_agent.py"]
