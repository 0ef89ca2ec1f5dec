"""An engine with vLLM's routes and no model. It is for faults, for exact arithmetic, and for timing.

As a program it takes vLLM's flags, and notes them and its requests in the file PORT.jsonl.
"""

import json
import os
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

SETTINGS = {
    "model_config": {"dtype": "torch.float32", "logprobs_mode": "processed_logprobs"},
    "lora_config": {"max_lora_rank": 16},
    "weight_transfer_config": None,
}
UNCHECKED = "sampling.vllm.max_gap=99"  # Its log-probabilities are made up.


def full_length(request):
    """Responses that differ from one another, as (ids, log-probabilities)."""
    tokens = request["max_tokens"]
    return [([70 + place] * tokens, [-5.0] * tokens) for place in range(request["n"])]


@contextmanager
def running(sample=full_length, note=None, port=0, name="policy", lacking=(), settings=None, applies_adapters=True):
    """Yields the URL, and a list of each POST's (route, body). `sample(request)` gives responses, or a status."""
    posts, models = [], {name: {"id": name, "owned_by": "vllm", "root": "origin", "max_model_len": 4096}}

    note = note or posts.append

    def greedy(request):
        return [
            (
                [70 + (applies_adapters and request["model"] != name)] * request["max_tokens"],
                [-1.0] * request["max_tokens"],
            )
        ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            replies = {"/v1/models": {"data": list(models.values())}, "/health": {}}
            replies |= {
                "/server_info": {"vllm_config": SETTINGS | (settings or {})},
                "/get_world_size": {"world_size": 2},
            }
            route = self.path.partition("?")[0]
            self.send(404 if route in lacking else 200 if route in replies else 405, replies.get(route))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            note((self.path, body))
            if self.path == "/v1/load_lora_adapter":
                models[body["lora_name"]] = {"id": body["lora_name"], "parent": name}
            elif self.path == "/v1/unload_lora_adapter":
                del models[body["lora_name"]]
            if self.path != "/v1/completions":
                self.send(200, {"success": True})
            elif isinstance(responses := (sample if body["temperature"] else greedy)(body), int):
                self.send(responses, {"error": f"refused {self.headers['Authorization']}"})
            else:
                choices = [{"token_ids": ids, "logprobs": {"token_logprobs": values}} for ids, values in responses]
                self.send(200, {"choices": [choice | {"index": index} for index, choice in enumerate(choices)]})

        def send(self, status, body):
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", posts
        finally:
            server.shutdown()


def environment(folder):
    """A folder whose `python` starts this engine in place of vLLM."""
    python = Path(folder, "bin/python")
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I "{__file__}" "$@"\n')
    python.chmod(0o755)
    return Path(folder).resolve()


def started():
    """Of each engine that has run in the present folder: its process id, flags, variables and posts."""
    engines = [list(map(json.loads, file.read_text().splitlines())) for file in Path().glob("[0-9]*.jsonl")]
    return [lines[0] | {"posts": lines[1:]} for lines in engines]


if __name__ == "__main__":
    words = pairwise([*sys.argv, "--"])
    flags = {word[2:]: then.startswith("--") or then for word, then in words if word.startswith("--")}

    def write(line):
        with Path(f"{flags['port']}.jsonl").open("a") as log:
            log.write(json.dumps(line) + "\n")

    write({"pid": os.getpid(), "flags": flags, "variables": dict(os.environ)})
    with running(note=write, port=int(flags["port"]), name=flags["served-model-name"]):
        threading.Event().wait()
