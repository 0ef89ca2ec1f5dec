"""A judge in a process of its own that takes a fixed time for each reply, and says how busy it was."""

import asyncio
import re
import socket
import sys
import time
from contextlib import closing, suppress
from typing import Any

import orjson
import uvloop

from tests.support import rules

REPLY_SECONDS = 0.05
SUPPORTED = "The evidence has it. [[Fully supported]]"


def cheap_reply(request: dict[str, Any]) -> str:
    """Answer in the right form with next to no work, since the judge shares the machine with the client."""
    match rules.kind(request):
        case "statements":
            return rules.judge(request)
        case "support":
            return SUPPORTED
        case "supports":
            return rules.supports(request, lambda *_: SUPPORTED)
    return f"A short analysis. [[{request['seed'] % 11}]]"


async def serve(listener: socket.socket) -> None:
    """Serve HTTP on bare streams. A web framework would take as much processor time as the measured client."""
    times: list[float] = []
    bodies: list[bytes] = []

    def send(writer: asyncio.StreamWriter, reply: Any) -> None:
        body = orjson.dumps(reply)
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )

    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError), closing(writer):
            while head := await reader.readuntil(b"\r\n\r\n"):
                if length := re.search(rb"content-length: (\d+)", head.lower()):
                    bodies.append(await reader.readexactly(int(length[1])))
                    times.append(time.monotonic())
                    choice = {"finish_reason": "stop", "message": {"content": cheap_reply(orjson.loads(bodies[-1]))}}
                    asyncio.get_running_loop().call_later(REPLY_SECONDS, send, writer, {"choices": [choice]})
                elif b"/report" in head:  # Since the last one: the seconds from the first request to the last reply.
                    seconds = times[-1] + REPLY_SECONDS - times[0]
                    send(writer, {"seconds": seconds, "requests": [body.decode() for body in bodies]})
                    times.clear()
                    bodies.clear()
                else:
                    send(writer, {"data": []})

    await (await asyncio.start_server(connection, sock=listener, backlog=512)).serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(socket.socket(fileno=int(sys.argv[1]))))
