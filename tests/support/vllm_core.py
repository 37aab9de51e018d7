"""A stand-in for vLLM's engine core, the half that needs a GPU. It speaks ZeroMQ and msgpack to the real front end.

The messages are those of vllm/v1/engine/__init__.py: lists, with a place for each field.
"""

import struct
import threading
import time
from dataclasses import dataclass, field

import msgpack
import zmq

ADD, ABORT = b"\x00", b"\x01"
STOP, LENGTH = 0, 1
RAW_BYTES = 3
READY = {
    "max_model_len": 8192,
    "num_gpu_blocks": 1000,
    "block_size": 16,
    "dp_stats_address": None,
    "dtype": "float32",
    "vllm_version": "0.35.0",
    "world_size": 1,
    "data_parallel_size": 1,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "data_parallel_rank": 0,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 8192,
    "instance_id": "stand-in",
    "supports_lora": True,
    "max_loras": 1,
}


def logprob(token_id):
    return -(1 + token_id % 16) / 16


def experts(token_id):
    """Two layers, and two experts in each."""
    return bytes((token_id + n) % 128 for n in range(4))


def array(dtype, shape, data):
    return [dtype, shape, msgpack.ExtType(RAW_BYTES, data)]


@dataclass
class Request:
    id: str
    prompt: list[int]
    sampling: dict
    adapter: str | None
    to_say: list[int]
    said: list[int] = field(default_factory=list)


class EngineCore:
    """Answers every request with `script`, from where its prompt leaves off, a token at each step."""

    def __init__(self, handshake_port):
        self.script, self.step_seconds, self.version, self.reports_experts = [], 0, "default", False
        self.requests, self.running = [], {}
        self._context = zmq.Context()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, args=(handshake_port,), daemon=True)
        self._thread.start()

    def close(self):
        self._closing.set()
        self._thread.join(5)

    def _connect(self, kind, address):
        socket = self._context.socket(kind)
        socket.identity, socket.linger = bytes(2), 0
        socket.connect(address)
        return socket

    def _serve(self, handshake_port):
        with self._connect(zmq.DEALER, f"tcp://127.0.0.1:{handshake_port}") as handshake:
            handshake.send(msgpack.packb({"status": "HELLO", "local": False, "headless": True}))
            addresses = msgpack.unpackb(handshake.recv())["addresses"]
            with (
                self._connect(zmq.DEALER, addresses["inputs"][0]) as inputs,
                self._connect(zmq.PUSH, addresses["outputs"][0]) as outputs,
            ):
                inputs.send(msgpack.packb(READY))
                handshake.send(msgpack.packb({"status": "READY", "local": False, "headless": True}))
                while not self._closing.is_set():
                    while inputs.poll(0 if self.running else 50):
                        self._receive(outputs, *inputs.recv_multipart())
                    if stepped := [self._step(request) for request in list(self.running.values())]:
                        outputs.send(msgpack.packb([0, stepped, None, 0.0, None, None, None, None, self.version]))
                        time.sleep(self.step_seconds)

    def _receive(self, outputs, kind, *frames):
        message = msgpack.unpackb(frames[0], strict_map_key=False)
        if kind == ADD:
            request_id, (_, [length], ids), _, sampling, _, _, lora, *_ = message
            prompt = list(struct.unpack(f"<{length}i", frames[ids] if isinstance(ids, int) else ids.data))
            said = max(n for n in range(len(self.script)) if n == 0 or prompt[-n:] == self.script[:n])
            self.requests.append(Request(request_id, prompt, sampling, lora and lora[0], self.script[said:]))
            self.running[request_id] = self.requests[-1]
        elif kind == ABORT:
            for request_id in message:
                self.running.pop(request_id, None)
        else:
            # Any other call, such as one to load a LoRA, succeeds.
            call_id = message[1]
            outputs.send(msgpack.packb([0, [], None, 0.0, [call_id, None, [None, True]]]))

    def _step(self, request):
        run_on = request.said[-1:] or request.prompt[request.sampling.get("routed_experts_prompt_start", 0) :]
        token_id = request.to_say[len(request.said)]
        request.said.append(token_id)
        finish = None
        if token_id in [request.sampling.get("_eos_token_id"), *request.sampling.get("stop_token_ids", [])]:
            finish = STOP
        elif len(request.said) == request.sampling.get("max_tokens", 16):
            finish = LENGTH
        if finish is not None:
            del self.running[request.id]
        logprobs = [
            array("<i4", [1, 1], struct.pack("<i", token_id)),
            array("<f4", [1, 1], struct.pack("<f", logprob(token_id))),
            array("<i4", [1], struct.pack("<i", 1)),
            None,
        ]
        routed = array("|u1", [len(run_on), 2, 2], b"".join(map(experts, run_on))) if self.reports_experts else None
        return [request.id, [token_id], logprobs, None, None, finish, *[None] * 6, routed]
