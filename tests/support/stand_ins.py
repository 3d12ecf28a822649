"""Scripted servers and gateways, for what real ones cannot be made to do."""

import http.server
import threading
from contextlib import contextmanager
from typing import NamedTuple

import httpx


class Answer(NamedTuple):
    """A status of None hangs up instead. A header of None is left out."""

    status: int | None
    body: bytes = b""
    headers: dict = {}  # noqa: RUF012


@contextmanager
def answering(*answers):
    """Yields its URL and the headers of each request. The last answer repeats."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            status, body, headers = answers[min(len(seen), len(answers) - 1)]
            seen.append(self.headers)
            self.rfile.read(int(self.headers["Content-Length"]))
            if status is None:
                return
            self.send_response_only(status)
            usual = {
                "Content-Type": "application/msgpack",
                "X-Request-ID": seen[-1]["X-Request-ID"],
            }
            for name, value in (usual | headers).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with _serving(Handler) as url:
        yield url, seen


@contextmanager
def losing_replies(upstream, of_every):
    """A gateway that passes on every request, but only one reply `of_every` so many.

    It hangs up on some tries and says 504 to others. It yields its URL and each reply's status.
    """
    statuses = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = dict(self.headers)
            reply = httpx.request(
                self.command, upstream + self.path, content=body, headers=headers, timeout=120
            )
            statuses.append(reply.status_code)
            if len(statuses) % of_every == 0:
                self.send_response_only(reply.status_code)
                for name, value in [*reply.headers.items(), ("Connection", "close")]:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply.content)
            elif len(statuses) % 2:
                self.send_error(504)

        do_GET = do_POST = do_PUT = do_DELETE = relay  # noqa: N815

    with _serving(Handler) as url:
        yield url, statuses


@contextmanager
def _serving(handler):
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as stand_in:
        threading.Thread(target=stand_in.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{stand_in.server_port}"
        finally:
            stand_in.shutdown()
