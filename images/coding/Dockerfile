# What the coding tasks' images share: git, the agent and the verifier, with no Rollyard code. Build it from examples/.
FROM python:3.12-slim
ENV PYTHONUNBUFFERED=1
# The base image has no bytecode for the standard library, and every rollout's pod would compile it again.
RUN python -m compileall -q -j 0 -x '/(tests?|site-packages)/' /usr/local/lib/python3.12 \
    && useradd --uid 10001 --create-home agent
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o agent -g agent /repo
COPY coding/requirements.txt /app/
RUN pip install --no-cache-dir --root-user-action=ignore -r /app/requirements.txt
COPY coding/agent.py coding/verify.py /app/
USER 10001:10001
WORKDIR /repo
CMD ["python", "/app/agent.py"]
