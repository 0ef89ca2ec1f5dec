"""`prefloop serve` as a real server on loopback."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from queue import Queue
from unittest.mock import patch
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import uvicorn

from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job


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


def plain_score(folder):
    """What anyone gets from transformers alone: a function from messages to a score."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return lambda messages: model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits[0, 0].item()
