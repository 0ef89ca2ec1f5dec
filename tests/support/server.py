"""A real HTTP server on loopback that speaks OpenAI's protocol, with scripted replies."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prefloop.llm.endpoint import PROBE_MESSAGES


def completion(text, reason="stop", **more):
    choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", "content": text}}
    return {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]} | more


@contextmanager
def chat_server(script, models=None, port=0, probes=False):
    """Yields the base URL and the requests. `models` maps the names that it lists to their owners or entries.

    `script(request)` gives a text, (text, finish reason), a whole body, a status, or (status, message, headers).
    A function that it gives writes the reply itself. Unless `probes`, the question with which a job tests its fields is
    answered without the script, and is not among the requests.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listed = [
                {"id": name} | ({"owned_by": said} if isinstance(said, str) else said)
                for name, said in (models or {}).items()
            ]
            self.send(*(200, {"data": listed}) if models and self.path == "/v1/models" else (404, {}))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if request.get("messages") == PROBE_MESSAGES and not probes:
                self.send(200, completion("OK"))
                return
            requests.append(request | {"authorization": self.headers["Authorization"]})
            match script(request):
                case int(status):
                    self.send(status, {"error": {"message": f"refused {self.headers['Authorization']}"}})
                case int(status), message, headers:
                    self.send(status, {"error": {"message": message}}, headers)
                case dict(body) | bytes(body):
                    self.send(200, body)
                case str(text):
                    self.send(200, completion(text))
                case text, reason:
                    self.send(200, completion(text, reason))
                case write:
                    write(self)

        def send(self, status, body, headers=None):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            headers = {"retry-after-ms": 1} if headers is None else headers
            with suppress(ConnectionError):  # The client has timed out, or was killed.
                self.send_response(status)
                for name, value in (
                    {"Content-Type": "application/json", "Content-Length": len(data)} | headers
                ).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
