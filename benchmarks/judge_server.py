"""A judge in a process of its own that takes a fixed time for each reply, and says how busy it was."""

import asyncio
import socket
import sys
import time
from typing import Any

from aiohttp import web

from tests.support import rules

REPLY_SECONDS = 0.05


def cheap_reply(request: dict[str, Any]) -> str:
    """It shares the machine with the client, so it does next to no work."""
    match rules.kind(request):
        case "statements":
            return rules.judge(request)
        case "support" | "supports":
            return rules.supports(request, lambda *_: "The evidence has it. [[Fully supported]]")
    return "A short analysis. [[7]]"


def serve(listener: socket.socket) -> None:
    spans: list[tuple[float, float]] = []
    bodies: list[bytes] = []

    async def chat(request: web.Request) -> web.Response:
        start = time.monotonic()
        bodies.append(await request.read())
        message = {"role": "assistant", "content": cheap_reply(await request.json())}
        await asyncio.sleep(REPLY_SECONDS - (time.monotonic() - start))
        spans.append((start, time.monotonic()))
        return web.json_response({"choices": [{"index": 0, "finish_reason": "stop", "message": message}]})

    async def report(request: web.Request) -> web.Response:
        """Since the last report: the seconds from the first request to the last reply, and the requests."""
        seconds = max(end for _, end in spans) - min(start for start, _ in spans)
        response = web.json_response({"seconds": seconds, "requests": [body.decode() for body in bodies]})
        spans.clear()
        bodies.clear()
        return response

    app = web.Application(client_max_size=2**24)
    app.add_routes([web.post("/v1/chat/completions", chat), web.get("/v1/report", report)])
    web.run_app(app, sock=listener, print=None, access_log=None)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
