"""A server that gives scripted answers, for what a real one cannot be made to say."""

import http.server
import threading
from contextlib import contextmanager
from typing import NamedTuple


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
            self.send_response(status)
            usual = {
                "Content-Type": "application/msgpack",
                "X-Request-ID": seen[-1]["X-Request-ID"],
            }
            for name, value in (usual | headers).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        threading.Thread(target=stand_in.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{stand_in.server_port}", seen
        finally:
            stand_in.shutdown()
