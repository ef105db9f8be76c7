"""Pub/Sub for tests: a local server with a token endpoint and faults, and Google's emulator."""

import base64
import contextlib
import dataclasses
import functools
import json
import os
import re
import secrets
import shutil
import socket
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.support import eventually
from tests.support.command import Background

PROJECT = "test-project"
EMAIL = f"tenant@{PROJECT}.iam.example"
STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ALREADY_EXISTS",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}
ADMIN_TOKEN = "the-tests-own"


@functools.cache
def private_key(name):
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def pem(key):
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*formats, serialization.NoEncryption()).decode()


def http(method, url, body=None, headers=()):
    """The status and the body, as JSON where it is that."""
    request = urllib.request.Request(url, body, dict(headers), method=method)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, None, 90
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
        return response.status, json.loads(text) if text.startswith("{") else text


class Service:
    """What tests do to either server, without the client that they test."""

    host: str
    is_emulator = False

    @property
    def url(self):
        return f"http://{self.host}"

    def call(self, method, path, body=None, project=PROJECT):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_TOKEN}"}
        url = f"{self.url}/v1/projects/{project}/{urllib.parse.quote(path, safe='/:')}"
        return http(method, url, None if body is None else json.dumps(body).encode(), headers)

    def has(self, topic, project=PROJECT):
        code, _ = self.call("GET", f"topics/{topic}", project=project)
        assert code in (200, 404)
        return code == 200

    def add(self, topic, project=PROJECT):
        assert self.call("PUT", f"topics/{topic}", {}, project)[0] == 200

    def remove(self, topic):
        assert self.call("DELETE", f"topics/{topic}")[0] == 200

    def subscribe(self, topic):
        """Returns a function that pulls the new messages, each as (data, attributes)."""
        path = f"subscriptions/sub-{secrets.token_hex(4)}"
        body = {"topic": f"projects/{PROJECT}/topics/{topic}", "ackDeadlineSeconds": 600}
        assert self.call("PUT", path, body)[0] == 200

        def pull():
            _, reply = self.call(
                "POST", f"{path}:pull", {"maxMessages": 999, "returnImmediately": True}
            )
            messages = [received["message"] for received in reply.get("receivedMessages", [])]
            return [(base64.b64decode(m.get("data", "")), m["attributes"]) for m in messages]

        return pull


@dataclasses.dataclass
class Fault:
    matches: object
    code: int | None
    body: object = None
    times: int | None = None
    hits: int = 0
    released: threading.Event = dataclasses.field(default_factory=threading.Event)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.released.set()


class LocalPubSub(Service):
    """The REST calls that finis and the tests make. It checks tokens, unless `is_emulator`.

    Its token endpoint accepts assertions signed with `private_key("good")`. `requests` holds
    (method, path) for each request but the tests' own, which also pass every fault.
    """

    def __init__(self, *, is_emulator=False):
        self.is_emulator = is_emulator
        self.topics, self.subscriptions, self.tokens = set(), {}, set()
        self.requests, self.claims, self.faults = [], [], []
        self.token_seconds = 3600
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.answer = self._answer
        self.host = f"127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for fault in self.faults:
            fault.released.set()
        self._server.shutdown()
        self._server.server_close()

    def key(self, signer="good", **fields):
        info = {
            "type": "service_account",
            "project_id": PROJECT,
            "private_key_id": "1",
            "private_key": pem(private_key(signer)),
            "client_email": EMAIL,
            "token_uri": f"{self.url}/token",
        }
        return json.dumps({**info, **fields})

    def environment(self):
        endpoints = {"PUBSUB_ENDPOINT": self.url, "PUBSUB_TOKEN_ENDPOINT": f"{self.url}/token"}
        return {**endpoints, "PUBSUB_EMULATOR_HOST": self.host} if self.is_emulator else endpoints

    def fail(self, code, method=None, path="/v1/", *, times=None, body=None):
        """Answer so until the `with` block ends. 0 hangs up; None holds requests until then."""
        fault = Fault(lambda m, p: method in (None, m) and path in p, code, body, times)
        self.faults.append(fault)
        return fault

    def count(self, method=None, path=""):
        return sum(method in (None, m) and path in p for m, p in list(self.requests))

    def _answer(self, method, path, authorization, body):
        token = authorization.removeprefix("Bearer ")
        if token != ADMIN_TOKEN:
            self.requests.append((method, path))
            for fault in self.faults:
                if fault.released.is_set() or fault.hits == fault.times:
                    continue
                if fault.matches(method, path):
                    fault.hits += 1
                    if fault.code is not None:
                        return fault.code, fault.body or _error(fault.code)[1]
                    fault.released.wait()
            if path == "/token":
                return self._token(urllib.parse.parse_qs(body.decode()))
            if not self.is_emulator and token not in self.tokens:
                return _error(401)
        found = re.fullmatch(r"/v1/(projects/[^/]+/(topics|subscriptions)/)([^/:]+)(:\w+)?", path)
        if not found:
            return 404, "Not Found"
        parent, collection, name, verb = found.groups("")
        name = urllib.parse.unquote(name)
        if not re.fullmatch(r"(?!goog)[A-Za-z][\w.~+%-]{2,254}", name):
            return _error(400)
        serve = self._topic if collection == "topics" else self._subscription
        with self._lock:
            return serve(method + verb, parent + name, json.loads(body or "{}"))

    def _token(self, form):
        signed, _, signature = form["assertion"][0].rpartition(".")
        try:
            private_key("good").public_key().verify(
                _unpadded(signature), signed.encode(), padding.PKCS1v15(), hashes.SHA256()
            )
        except InvalidSignature:
            return 400, {"error": "invalid_grant", "error_description": "Invalid JWT Signature."}
        claims = json.loads(_unpadded(signed.split(".")[1]))
        assert form["grant_type"] == ["urn:ietf:params:oauth:grant-type:jwt-bearer"]
        assert claims["iat"] <= time.time() < claims["exp"]
        self.claims.append(claims)
        self.tokens.add(token := f"token-{secrets.token_hex(8)}")
        return 200, {"access_token": token, "expires_in": self.token_seconds}

    def _topic(self, call, name, body):
        if call == "PUT":
            if name in self.topics:
                return _error(409)
            self.topics.add(name)
        if name not in self.topics:
            return _error(404)
        subscriptions = [s for s in self.subscriptions.values() if s["topic"] == name]
        if call == "DELETE":
            self.topics.remove(name)
            for subscription in subscriptions:
                subscription["topic"] = "_deleted-topic_"
            return 200, {}
        if call == "POST:publish":
            sent = [{k: v for k, v in m.items() if v} for m in body["messages"]]
            if not sent or not all(sent):
                return _error(400)
            messages = [{**message, "messageId": str(time.time_ns())} for message in sent]
            for subscription in subscriptions:
                subscription["waiting"] += messages
            return 200, {"messageIds": [message["messageId"] for message in messages]}
        return 200, {"name": name}

    def _subscription(self, call, name, body):
        if call == "PUT" and body["topic"] in self.topics:
            self.subscriptions[name] = {"topic": body["topic"], "waiting": []}
        if not (subscription := self.subscriptions.get(name)):
            return _error(404)
        if call == "POST:pull":
            messages, subscription["waiting"] = subscription["waiting"], []
            return 200, {"receivedMessages": [{"message": m} for m in messages]} if messages else {}
        return 200, {"name": name, "topic": subscription["topic"]}


def _error(code):
    return code, {"error": {"code": code, "message": "Made up.", "status": STATUSES.get(code)}}


def _unpadded(text):
    return base64.urlsafe_b64decode(text + "==")


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        authorization = self.headers.get("Authorization", "")
        code, reply = self.server.answer(self.command, self.path, authorization, body)
        if code:
            content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            with contextlib.suppress(ConnectionError):  # The client may have been killed.
                self.send_response(code)
                self.send_header("Content-Length", len(content))
                self.end_headers()
                self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = do_CONNECT = respond

    def log_message(self, *_):
        pass


def find_emulator():
    """Google's emulator, if a Cloud SDK with it and Java are installed."""
    program = "platform/pubsub-emulator/bin/cloud-pubsub-emulator"
    sdks = [Path("/usr/lib/google-cloud-sdk")]
    if gcloud := shutil.which("gcloud"):
        sdks.append(Path(gcloud).resolve().parents[1])
    found = (sdk / program for sdk in sdks if os.access(sdk / program, os.X_OK))
    return next(found, None) if shutil.which("java") else None


class Emulator(Service, Background):
    is_emulator = True

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.host = f"127.0.0.1:{port}"
        command = [find_emulator(), "--host=127.0.0.1", f"--port={port}"]
        super().__init__(command, env={"JAVA_OPTS": "-XX:TieredStopAtLevel=1 -Xmx256m"})
        self.wait_for("Server started")
        eventually(lambda: not self.has("probe"))

    def environment(self):
        # Were the emulator's address ever ignored, requests would still stay on this machine.
        endpoints = {"PUBSUB_ENDPOINT": self.url, "PUBSUB_TOKEN_ENDPOINT": f"{self.url}/token"}
        return {**endpoints, "PUBSUB_EMULATOR_HOST": self.host}
