# The OpenEnv environment: the agent, and the server that runs in each episode's sandbox. Build it from examples/.
# reasoning-gym imports pycosat, which is published only as C source.
FROM python:3.12-slim AS pycosat
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends gcc libc6-dev
COPY openenv/requirements.txt ./
RUN pip wheel --no-cache-dir --wheel-dir /built --constraint requirements.txt pycosat

FROM python:3.12-slim
ENV PYTHONUNBUFFERED=1
# The base image has no bytecode for the standard library, and every rollout's pod would compile it again.
RUN python -m compileall -q -j 0 -x '/(tests?|site-packages)/' /usr/local/lib/python3.12 \
    && useradd --uid 10001 --create-home agent
WORKDIR /app
COPY --from=pycosat /built /built
COPY openenv/requirements.txt ./
# Without --no-deps, pip would bring back what images/openenv/excludes.txt leaves out.
RUN pip install --no-cache-dir --root-user-action=ignore --no-deps /built/*.whl -r requirements.txt
COPY openenv/ ./
# Last, since it changes most. requirements.txt has the few of its dependencies that an agent imports.
COPY --from=localhost/rollyard/platform:dev /wheels /wheels
RUN pip install --quiet --no-cache-dir --root-user-action=ignore --no-index --no-deps /wheels/*.whl
USER 10001:10001
CMD ["python", "server.py"]
