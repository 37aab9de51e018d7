"""The clients of the server's HTTP API."""
