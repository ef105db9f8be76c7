"""`finis topic op` and `finis topic publish`, as the processes that Pods run."""

import asyncio
import contextlib
import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from finis.controllers.topic import _connections, _programs
from finis.controllers.topic._pubsub import TopicName
from tests.support import eventually, run_finis, start_finis
from tests.topic.pubsub import PROJECT, http

HEADERS = {"ce-specversion": "1.0", "ce-source": "/shop", "ce-type": "sold"}
HEADERS["Content-Type"] = "text/plain"


@pytest.fixture
def env(google, tmp_path):
    (key := tmp_path / "key.json").write_text(google.key())
    names = {"PROJECT_ID": PROJECT, "PUBSUB_TOPIC_ID": "orders"}
    return {**google.environment(), **names, "GOOGLE_APPLICATION_CREDENTIALS": key}


@contextlib.contextmanager
def publishing(env):
    with start_finis("topic", "publish", "--host", "127.0.0.1", env={**env, "PORT": 0}) as server:
        server.wait_for("from port")
        port = re.search(r"from port (\d+)", server.output)[1]
        yield server, f"http://127.0.0.1:{port}"


def test_op_exits_with_the_outcome(google, env):
    def op(action):
        done = run_finis("topic", "op", env={**env, "ACTION": action})
        return done.returncode, done.stderr

    assert op("exists") == (1, f"error: projects/{PROJECT}/topics/orders does not exist\n")
    assert op("create") == (0, "")
    with google.fail(403):
        code, said = op("delete")
    assert code == 1 and "403 PERMISSION_DENIED" in said
    assert op("purge")[0] == 2
    assert google.has("orders")


@pytest.mark.parametrize(
    ("arguments", "changes", "code", "why"),
    [
        ("op create", {"GOOGLE_APPLICATION_CREDENTIALS": ""}, 1, "there are no credentials"),
        ("publish --host 127.0.0.1 --key absent", {}, 1, "cannot read absent: No such file"),
        ("op create", {"PUBSUB_EMULATOR_HOST": "http://127.0.0.1:1"}, 2, "write it as host:port"),
        ("publish --host a..b", {}, 2, "is no address"),
        ("op create --topic a/b", {}, 2, "is no topic id"),
        ("--project other op create", {}, 2, "--project before 'op' would have no effect"),
        ("", {}, 2, "set PUBSUB_PUBLISHER_IMAGE"),
        ("--publisher-image i --ops jobs", {}, 2, "set PUBSUB_TOPIC_IMAGE"),
    ],
)
def test_bad_input_is_named_and_nothing_is_sent(google, env, arguments, changes, code, why):
    done = run_finis("topic", *arguments.split(), env={**env, **changes})
    assert done.returncode == code and why in done.stderr
    assert google.requests == []


def test_the_publisher_tells_senders_whether_to_try_again(google, env):
    google.add("orders")
    pull = google.subscribe("orders")
    with publishing(env) as (server, url):

        def send(body=b"hi", **headers):
            return http("POST", url, body, {**HEADERS, **headers})

        assert http("GET", f"{url}/healthz") == (200, "ok\n")
        for fault, status in {429: 429, 503: 503, 500: 503, 403: 503, 404: 503, 0: 503}.items():
            with google.fail(fault):
                assert send()[0] == status
        with google.fail(400):
            assert send()[0] == 400
        for error, status in [
            ({"status": "FAILED_PRECONDITION", "message": "The KMS key is disabled."}, 503),
            ({"status": "INVALID_ARGUMENT", "message": "Payload size exceeds the limit."}, 413),
        ]:
            with google.fail(400, body={"error": error}):
                assert send()[0] == status
        with google.fail(200, body="<html>a proxy's page</html>"):
            assert send()[0] == 503
        assert send(**{"ce-type": ""}) == (400, "the event has no type\n")
        for size in (10_000_000, 14_000_000):
            status, said = send(b"x" * size)
            assert status == 413 and "Pub/Sub takes 10000000" in said
        assert pull() == []

        # A revoked key is no fault of the event, and its replacement needs no restart.
        key = env["GOOGLE_APPLICATION_CREDENTIALS"]
        key.write_text(google.key(signer="revoked"))
        assert send()[0] == 503
        key.write_text(google.key())
        google.tokens.clear()
        assert send(gzip.compress(b"zipped"), **{"Content-Encoding": "gzip"})[0] == 202
        assert send(large := b"x" * 9_999_000)[0] == 202
        assert [data for data, _ in pull()] == [b"zipped", large]
        # Knative would retry after any other body, and deliver an event that came back.
        status, reply = send(Prefer="wait=5, reply")
        assert (status, bool(reply), len(pull())) == (202, False, 1)
        assert send(Authorization="Bearer token-" + "x" * 9000)[0] == 400
        assert send(b"not zipped", **{"Content-Encoding": "gzip"})[0] == 400
        assert server.terminate() == 0
        assert "LineTooLong" in server.output
        assert "Traceback" not in server.output and "token-" not in server.output


async def test_stalled_senders_are_dropped_and_one_that_waits_for_pubsub_is_not(monkeypatch):
    dropped = asyncio.Event()

    class Slow:
        async def publish(self, *_):
            await dropped.wait()
            return "1"

    async def send(data):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(data)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            return await reader.readline()

    monkeypatch.setattr(_connections, "_SILENCE_SECONDS", 1)
    runner = web.AppRunner(_programs.publisher(TopicName(PROJECT, "orders"), Slow))
    await runner.setup()
    server = await _programs.listen(runner, "127.0.0.1", 0)
    head = "POST / HTTP/1.1\r\nHost: a\r\n" + "".join(f"{k}: {v}\r\n" for k, v in HEADERS.items())
    whole = f"{head}Content-Length: 2\r\n\r\nhi".encode()
    async with asyncio.timeout(60):
        waiting = asyncio.create_task(send(whole))
        assert not any(await asyncio.gather(send(b""), send(head.encode()), send(whole[:-1])))
        dropped.set()
        assert b" 202 " in await waiting
    server.close()
    await runner.cleanup()


def test_202_comes_only_once_pubsub_has_the_message_even_during_shutdown(google, env):
    google.add("orders")
    pull = google.subscribe("orders")
    event = {"specversion": "1.0", "id": "7", "source": "/shop", "type": "sold", "data": {"n": 1}}
    headers = {"Content-Type": "application/cloudevents+json"}

    def refuses(url):
        try:
            http("GET", f"{url}/healthz")
        except OSError:
            return True

    with publishing(env) as (server, url), ThreadPoolExecutor() as threads:
        with google.fail(None, path=":publish") as held:
            answer = threads.submit(http, "POST", url, json.dumps(event).encode(), headers)
            eventually(lambda: held.hits)
            server.process.terminate()
            eventually(lambda: refuses(url))
            assert not answer.done()
        status, reply = answer.result()
        assert (status, reply["id"], server.wait()) == (202, "7", 0)
    [(data, attributes)] = pull()
    assert (data, attributes["ce-id"]) == (b'{"n": 1}', "7")
