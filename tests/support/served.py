"""`prefloop serve` as a real server on loopback."""

import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.client import HTTPResponse
from pathlib import Path
from queue import Queue
from unittest.mock import patch
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import uvicorn

from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job

PATIENCE = 120  # Seconds after which a test that would hang fails.
SAMPLE = re.compile(r'([a-z_]+)(\{(?:[a-z_]+="[^"\\\n]*",?)+\})? ([-+.e\d]+)')


@contextmanager
def command(*keys, **environment):
    """Yields the URL of the installed command, which must end cleanly on SIGTERM."""
    arguments = [Path(sys.executable).with_name("prefloop"), "serve", "port=0", *keys]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            yield next(found[1] for line in process.stderr if (found := re.search(r"Serving on (\S+)", line)))
        finally:
            process.send_signal(signal.SIGTERM)
        log = process.stderr.read()
    assert process.returncode == 0, log
    assert not any(secret in log for secret in environment.values())


@contextmanager
def in_thread(*keys):
    """The same job in this process, which spares the imports."""
    config, started, stock = load_recipe("serve", "port=0", *keys), Queue(), uvicorn.Server.run

    def run(server, sockets):
        started.put((server, sockets[0].getsockname()[1]))
        stock(server, sockets)

    def job():
        try:
            run_job(config)
        except Exception:
            logging.exception("serve")
            started.put(None)

    with patch.object(uvicorn.Server, "run", run):
        (thread := threading.Thread(target=job)).start()
        server, port = started.get()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


def call(url, body=None, **headers):
    """The status and the JSON reply. A list or dict is sent as JSON, and anything else as it is."""
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    try:
        with urlopen(Request(url, data, headers), timeout=120) as reply:
            return reply.status, json.load(reply)
    except HTTPError as error:
        return error.code, json.load(error)


def send(url, body, length=None):
    """Start a POST on a connection of its own, which is returned. With a `length` beyond the body's, it stalls."""
    data, address = json.dumps(body).encode() if isinstance(body, dict | list) else body, urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port), timeout=PATIENCE)
    head = f"POST {address.path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def reply_on(connection):
    """The status and the JSON reply to what `send` sent."""
    with connection, HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, json.load(reply)


def metrics(url):
    """Each sample of /metrics by its name and labels. It is read by the format's grammar, with no Prometheus code."""
    with urlopen(f"{url}/metrics", timeout=PATIENCE) as reply:
        assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        *lines, after_the_last = reply.read().decode().split("\n")
    assert after_the_last == ""
    samples, typed_names = {}, set()
    for line in lines:
        if line.startswith("# TYPE "):
            name, kind = line.split()[2:]
            endings = {"counter": [""], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}[kind]
            typed_names = {name + ending for ending in endings}
        elif not line.startswith("# HELP "):
            name, labels, value = SAMPLE.fullmatch(line).groups("")
            assert name in typed_names and name + labels not in samples
            samples[name + labels] = float(value)
    return samples


def wait_for(url, **gauges):
    """Return when the server has this many requests `waiting` or `at_work`."""
    deadline = time.monotonic() + PATIENCE
    while any((seen := metrics(url))[f"prefloop_requests_{name}"] != count for name, count in gauges.items()):
        assert time.monotonic() < deadline, seen
        time.sleep(0.01)


def plain_score(folder):
    """What anyone gets from transformers alone: a function from messages to a score."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return lambda messages: model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits[0, 0].item()
