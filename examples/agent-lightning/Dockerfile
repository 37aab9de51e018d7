FROM python:3.12-slim
WORKDIR /app
COPY agent.py .
USER 10001:10001
