"""A webhook as people write them: the standard library's HTTP/1.0 server, on loopback."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic


@dataclass
class Raw:
    """A reply other than 200 with JSON."""

    code: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Call:
    path: str
    headers: object
    text: bytes
    json: dict
    at: float
    peer: dict | None

    @property
    def parent(self):
        return self.json.get("object") or self.json["parent"]

    @property
    def children(self):
        return self.json["attachments" if "object" in self.json else "children"]


class Hooks:
    """Answers /NAME with `self.replies[NAME]`: a value, or a function of the `Call`."""

    def __init__(self, tls=None, port=0):
        self.replies, self._calls = {}, []
        hooks = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                text = self.rfile.read(int(self.headers["Content-Length"]))
                peer = self.connection.getpeercert() if tls else None
                call = Call(self.path, self.headers, text, json.loads(text), monotonic(), peer)
                reply = hooks.replies.get(_name(self.path), {})
                hooks._calls.append(call)
                reply = reply(call) if callable(reply) else reply
                if not isinstance(reply, Raw):
                    reply = Raw(body=json.dumps(reply).encode())
                with suppress(OSError):
                    self.send_response(reply.code)
                    for header in reply.headers.items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(reply.body)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        self._server = Server(("127.0.0.1", port), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def hook(self, name, reply=None, version=None, **webhook):
        """Set the reply, and return the hook as a controller object spells it."""
        if reply is not None:
            self.replies[name] = reply
        spec = {"webhook": {"url": f"{self.address}/{name}", **webhook}}
        return {**spec, "version": version} if version else spec

    def calls(self, name=None, parent=None):
        return [
            call
            for call in list(self._calls)
            if name in (None, _name(call.path))
            if parent in (None, call.parent["metadata"]["name"])
        ]

    def last(self, name="sync", parent=None):
        calls = self.calls(name, parent)
        assert calls, f"the {name} hook has not been called"
        return calls[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def _name(path):
    return path.partition("?")[0].lstrip("/")
