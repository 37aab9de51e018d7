"""A model server that does what the first word of a prompt says. It needs only the standard library."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# As vLLM words it.
TOO_LONG = "This model's maximum context length is 2048 tokens. However, you requested 4110 tokens."


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": "served"}]})

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"][0]["content"]
        does = prompt.split()[0]
        is_new = prompt not in self.server.seen
        self.server.seen.add(prompt)
        if does == "hang" or (does == "hang-once" and is_new):
            self.server.closing.wait()
        elif does == "refuse":
            self.reply(400, {"error": {"message": TOO_LONG}})
        elif does == "fail":
            self.reply(500, {"error": {"message": "CUDA error"}})
        else:
            self.reply(200, {"choices": [{"message": {"role": "assistant", "content": "hi"}, "finish_reason": "stop"}]})

    def reply(self, status, body):
        content = json.dumps(body).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, address):
        super().__init__(address, Handler)
        self.seen, self.closing = set(), threading.Event()


if __name__ == "__main__":
    Server(("0.0.0.0", 8000)).serve_forever()
