"""What proxies and balancers may send, byte for byte. The API server itself never does."""

import asyncio
import contextlib
import gzip

import pytest

import finis
from tests.kube.common import b64
from tests.kube.forwarders import tunnel
from tests.support import until

OK = b"HTTP/1.1 200 OK\r\n"
ZIPPED = gzip.compress(b"body")


@pytest.fixture
def answering(tmp_path):
    """A connection to a server that gives these replies on each connection, and then hangs up."""

    @contextlib.asynccontextmanager
    async def answering(*replies, cluster='"server": "http://127.0.0.1:{port}"'):
        heads = []

        async def serve(reader, writer):
            for reply in replies:
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(reply)
                await writer.drain()

        async with tunnel(None, serve) as server:
            (tmp_path / "config").write_text(
                f"clusters: [{{name: c, cluster: {{{cluster.format(port=server.port)}}}}}]\n"
                "contexts: [{name: c, context: {cluster: c}}]\ncurrent-context: c\n"
            )
            async with finis.connect(tmp_path / "config") as kube:
                yield kube._api.transport, server, heads

    return answering


def ask(wire, path="/version"):
    return wire.request("GET", path, what="ask", repeatable=False)


@pytest.mark.parametrize(
    "reply",
    [
        OK + b"Content-Length: 4\r\n\r\nbody",
        OK + b"transfer-encoding: chunked\r\n\r\n1\r\nb\r\n3\r\nody\r\n0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nbody",
        OK + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(ZIPPED), ZIPPED),
        b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK + b"Content-Length: 4\r\n\r\nbody",
    ],
    ids=["sized", "chunked", "until-the-end", "zipped", "after-hints"],
)
async def test_each_framing_gives_the_body(answering, reply):
    async with answering(reply) as (wire, _, _):
        assert await ask(wire) == b"body"


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (OK + b"Content-Length: 9\r\n\r\nbody", "connection was lost"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n", "connection was lost"),
        (OK + b"Content-Encoding: gzip\r\nContent-Length: 4\r\n\r\nbody", "not HTTP"),
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
    ],
)
async def test_half_a_reply_is_none(answering, reply, why):
    async with answering(reply) as (wire, _, _):
        with pytest.raises(finis.Unreachable, match=why):
            await ask(wire)


async def test_a_reply_that_nobody_asked_for_answers_no_later_request(answering):
    stray = b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n"
    async with answering(OK + b"Content-Length: 1\r\n\r\na" + stray, stray) as (wire, server, _):
        assert [await ask(wire), await ask(wire)] == [b"a", b"a"]
        assert len(server.writers) == 2


async def test_a_slow_reader_holds_the_server_up_and_loses_nothing(answering):
    size = 64 << 20
    async with (
        answering(OK + b"Content-Length: %d\r\n\r\n" % size + bytes(size)) as (wire, _, _),
        wire.stream("/a", what="watch", params={}, accept="*/*") as read,
    ):
        (connection,) = wire._watches._busy
        await until(lambda: not connection.transport.is_reading())
        sizes = []
        while piece := await read():
            sizes.append(len(piece))
            await asyncio.sleep(0)
    assert sum(sizes) == size
    assert max(sizes) < 1 << 20


async def test_a_proxy_is_given_the_whole_url_of_a_plain_server(answering):
    cluster = "server: 'http://api.finis.test:8080/a', proxy-url: 'http://me:pw@127.0.0.1:{port}'"
    async with answering(OK + b"Content-Length: 0\r\n\r\n", cluster=cluster) as (wire, _, heads):
        await ask(wire)
    assert heads[0].startswith(b"GET http://api.finis.test:8080/a/version HTTP/1.1\r\n")
    assert f"Proxy-Authorization: Basic {b64(b'me:pw')}\r\n".encode() in heads[0]


async def test_a_path_cannot_add_a_header(answering):
    async with answering(OK + b"\r\n") as (wire, _, heads):
        with pytest.raises(finis.InputError, match="is no path"):
            await ask(wire, "/a\r\nImpersonate-User:admin")
    assert not heads
