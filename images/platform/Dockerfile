# The server, the operator and the stub model. Build it from the repository's root.
# An environment that needs Rollyard takes the wheel: COPY --from=localhost/rollyard/platform:dev /wheels /wheels
FROM python:3.12-slim AS wheel
WORKDIR /source
COPY images/platform/build-requirements.txt ./
RUN pip install --no-cache-dir --root-user-action=ignore -r build-requirements.txt
COPY . .
RUN python -m hatchling build --target wheel --directory /wheels

FROM python:3.12-slim
ENV PYTHONUNBUFFERED=1
# The base image has no bytecode for the standard library, and a read-only pod would compile it at every start.
RUN python -m compileall -q -j 0 -x '/(tests?|site-packages)/' /usr/local/lib/python3.12 \
    && useradd --uid 10001 --no-create-home --home-dir /tmp rollyard
COPY images/platform/requirements.txt /opt/rollyard/
RUN pip install --no-cache-dir --root-user-action=ignore -r /opt/rollyard/requirements.txt
COPY --from=wheel /wheels /wheels
RUN pip install --quiet --no-cache-dir --root-user-action=ignore --no-index "$(ls /wheels/*.whl)[tokens]" \
    || { echo "The pins do not cover pyproject.toml: run scripts/update_constraints.sh" >&2; exit 1; }
# What each sandbox's pod copies: the daemon, with a Python of its own.
RUN python -m rollyard_operator.sandboxes.runtime /opt/rollyard/runtime
USER 10001:10001
EXPOSE 8000
CMD ["python", "-m", "rollyard.server"]
