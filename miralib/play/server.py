"""`miralib serve`: a room behind Tornado, with the notebook's player as its page."""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tornado import web
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from miralib.data.checks import whole
from miralib.errors import MiraError
from miralib.play.room import Guest, Room

if TYPE_CHECKING:
    from miralib.model import Model

MAX_GUESTS = 1000
MESSAGE_BYTES = 2048
RATE, BURST = 60, 240  # messages from one guest: in a second, and at once
UNSENT = 64  # messages that a guest's connection has not taken
PING_SECONDS = 10
_HERE = Path(__file__).parent
_FILES = {"player.js": "text/javascript", "guest.js": "text/javascript", "player.css": "text/css"}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>MIRA</title><link rel="icon" href="data:,"><link rel="stylesheet" href="player.css">
<body class="mira-page"><script type="module" src="guest.js"></script></body></html>
"""
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Links(NamedTuple):
    guest: str
    teacher: str  # which can also restart the match, set its length and free the seats


class _Page(web.RequestHandler):
    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def get(self, name: str) -> None:
        if name in _FILES:
            self.set_header("Content-Type", f"{_FILES[name]}; charset=utf-8")
            self.write((_HERE / name).read_bytes())
        elif name:
            self.send_error(404)
        elif _admitted(self):
            self.write(_PAGE)


def _argument(handler: web.RequestHandler, name: str) -> bytes:
    return handler.request.query_arguments.get(name, [b""])[0]


def _has_token(handler: web.RequestHandler, role: str) -> bool:
    token = handler.settings["tokens"][role]
    return secrets.compare_digest(_argument(handler, "token"), token.encode())


def _admitted(handler: web.RequestHandler) -> bool:
    if not (right := any(_has_token(handler, role) for role in Links._fields)):
        handler.set_status(403)
        handler.finish("Open the whole link that miralib serve printed, with its token.")
    return right


class _Connection(WebSocketHandler):
    """Tornado itself refuses a page from another origin."""

    guest: Guest | None = None

    def prepare(self) -> None:
        _admitted(self)

    def open(self, *args: str, **kwargs: str) -> None:
        teacher = _has_token(self, "teacher")
        if len(self.settings["connections"]) >= self.settings["guests"] + teacher:
            return self.close(1013, "The room is full.")
        self.settings["connections"].add(self)
        self.set_nodelay(True)
        self._allowance, self._last, self._unsent = float(BURST), time.monotonic(), 0
        loop = asyncio.get_running_loop()

        def send(message: dict[str, Any], jpeg: bytes | None) -> None:
            loop.call_soon_threadsafe(
                self._post, json.dumps(message).encode() + b"\n" + (jpeg or b"")
            )

        self.guest = self.settings["room"].join(send, _argument(self, "guest").hex(), teacher)

    def on_message(self, message: str | bytes) -> None:
        if self.guest is None:
            return
        now = time.monotonic()
        self._allowance = min(BURST, self._allowance + RATE * (now - self._last)) - 1
        self._last = now
        if self._allowance < 0:
            return self._dismiss(1008, "Too many messages.")
        try:
            content = json.loads(message)
        except (ValueError, RecursionError):
            return self._dismiss(1007, "A message was not JSON.")
        self.settings["room"].receive(self.guest, content)

    def on_close(self) -> None:
        guest, self.guest = self.guest, None
        if guest is not None:
            self.settings["connections"].discard(self)
            self.settings["room"].leave(guest)

    def _dismiss(self, code: int, reason: str) -> None:
        self.close(code, reason)
        self.on_close()  # it leaves the room at once, whether it answers or not

    def _post(self, data: bytes) -> None:
        if self._unsent >= UNSENT:
            return self._dismiss(1008, "The connection is too slow.")
        try:
            written = self.write_message(data, binary=True)
        except WebSocketClosedError:
            return
        self._unsent += 1
        written.add_done_callback(self._taken)

    def _taken(self, written: "asyncio.Future[None]") -> None:
        self._unsent -= 1
        if not written.cancelled():
            written.exception()  # a closed connection is no news


@asynccontextmanager
async def serving(
    model: "Model", host: str = "127.0.0.1", port: int = 8800, seed: int = 0, guests: int = 40
) -> AsyncIterator[Links]:
    """Serve inside this. It gives the links. Port 0 is any free one."""
    if whole("port", port, 0) > 65535 or not host:
        raise MiraError(f"Give a host, and a port from 0 to 65535, not {host!r} and {port}.")
    guests, seed = whole("guests", guests, 1, MAX_GUESTS), whole("seed", seed, 0)
    try:
        sockets = bind_sockets(port, host)
    except OSError as error:
        raise MiraError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    room, tokens = Room(model, seed), {role: secrets.token_urlsafe(16) for role in Links._fields}
    app = web.Application(
        [("/ws", _Connection), ("/(.*)", _Page)],
        room=room,
        tokens=tokens,
        guests=guests,
        connections=set(),
        websocket_max_message_size=MESSAGE_BYTES,
        websocket_ping_interval=PING_SECONDS,
        log_function=lambda handler: None,  # a line would hold the token
    )
    limits = {"max_body_size": 0, "idle_connection_timeout": PING_SECONDS, "body_timeout": 1}
    server = HTTPServer(app, **limits)
    server.add_sockets(sockets)
    name = (
        socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    )
    try:
        page = f"http://{name}:{sockets[0].getsockname()[1]}/"
        yield Links(**{role: f"{page}?token={token}" for role, token in tokens.items()})
    finally:
        server.stop()
        for connection in list(app.settings["connections"]):
            connection._dismiss(1001, "The server has stopped.")
        room.close()


def serve(model: "Model", host: str, port: int, seed: int, guests: int) -> None:
    """Until Ctrl+C."""

    async def main() -> None:
        async with serving(model, host, port, seed, guests) as links:
            print(f"Anyone with this link can join:\n{links.guest}")
            print("Keep this one for yourself. It can also restart the match and free the seats:")
            print(links.teacher, flush=True)
            await asyncio.Event().wait()

    asyncio.run(main())
