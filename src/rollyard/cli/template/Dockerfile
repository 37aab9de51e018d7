FROM python:3.12-slim
RUN pip install --no-cache-dir openai==3.76.1
WORKDIR /app
COPY . .
USER 10001:10001
