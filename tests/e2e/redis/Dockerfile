# Debian's Redis, for the test cluster, which cannot pull the official image and has only this base.
FROM python:3.12-slim
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/*
USER 999:999
CMD ["redis-server"]
