"""The CPU build of vLLM that `make test-vllm` installs, started as a user would start a server."""

import os
import subprocess
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import psutil
import tiny
from cluster import free_port

from prefloop.llm.vllm.client import VllmClient
from prefloop.llm.vllm.process import CPU_DEFAULTS, DEFAULTS, ENTRY

ENVIRONMENT = Path(__file__).parents[2] / ".venv-vllm"
FOR_TRAINING = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def save(folder, architecture="llama", **settings):
    """A tiny model with the smallest heads that vLLM has a kernel for."""
    return tiny.save(folder, architecture, head_dim=32, **settings)


def started_by_the_job(key="sampling"):
    return [f"{key}.engine=vllm", f"{key}.vllm.python={ENVIRONMENT}"]


@contextmanager
def serving(model, *flags, variables=None, log):
    """Yields the URL of a server that knows the model as `served`."""
    url = f"http://127.0.0.1:{(port := free_port())}/v1"
    command = [ENVIRONMENT / "bin/python", "-m", ENTRY, f"--model={model}", "--host=127.0.0.1", f"--port={port}"]
    command += ["--served-model-name=served", "--dtype=float32", "--enforce-eager", *flags]
    environment = os.environ | DEFAULTS | CPU_DEFAULTS | (variables or {})
    with (
        Path(log).open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            while VllmClient(url).status_of("/health") != 200:
                assert server.poll() is None, Path(log).read_text()[-4000:]
                time.sleep(0.2)
            yield url
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                    process.kill()


def engines_of(process):
    """vLLM's processes among the descendants of this one: each server, and after it its workers."""
    found = []
    for child in psutil.Process(process).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.cmdline()[1:3] == ["-m", ENTRY]:
                found += [child, *child.children(recursive=True)]
    return found


@contextmanager
def without_transfer(url, after):
    """Yields the URL of a proxy that passes weights on `after` times, and from then on only says that it has."""
    transfers = count()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            is_lost = b"reload_weights" in body and b"/vllm/prefloop-" in body and next(transfers) >= after
            self.answer(200, b"{}") if is_lost else self.pass_on(body)

        def do_GET(self):
            self.pass_on(None)

        def pass_on(self, body):
            request = urllib.request.Request(
                url.removesuffix("/v1") + self.path, body, {"Content-Type": "application/json"}
            )
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                    self.answer(200, reply.read())
            except urllib.error.HTTPError as error:
                self.answer(error.code, error.read())

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}/v1"
        finally:
            proxy.shutdown()
