# The Gymnasium environment: two task programs that call rollyard.run_agent. Build it from examples/.
FROM python:3.12-slim
ENV PYTHONUNBUFFERED=1
# The base image has no bytecode for the standard library, and every rollout's pod would compile it again.
RUN python -m compileall -q -j 0 -x '/(tests?|site-packages)/' /usr/local/lib/python3.12 \
    && useradd --uid 10001 --create-home agent
WORKDIR /app
COPY gymnasium/requirements.txt ./
RUN pip install --no-cache-dir --root-user-action=ignore -r requirements.txt
COPY gymnasium/ ./
# Last, since it changes most. requirements.txt has the few of its dependencies that an agent imports.
COPY --from=localhost/rollyard/platform:dev /wheels /wheels
RUN pip install --quiet --no-cache-dir --root-user-action=ignore --no-index --no-deps /wheels/*.whl
USER 10001:10001
CMD ["python", "cartpole.py"]
