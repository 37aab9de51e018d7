# This folder's programs, on a release's images and with that release's package.
ARG RELEASE
FROM rollyard/platform:$RELEASE AS trainer
WORKDIR /app
COPY gate.py trainer.py ./

FROM rollyard/math:$RELEASE AS environment
USER root
COPY --from=trainer /wheels /wheels
RUN pip install --quiet --no-cache-dir --root-user-action=ignore --no-index --no-deps /wheels/*.whl
COPY gate.py agent.py verifier.py ./
USER 10001:10001
