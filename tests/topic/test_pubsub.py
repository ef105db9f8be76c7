"""The client, its credentials, and the local server that the other tests trust."""

import asyncio
import json
import sys

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

import finis
from finis.controllers.topic import Endpoints
from finis.controllers.topic._credentials import Key
from finis.controllers.topic._google import Google, environment
from finis.controllers.topic._pubsub import PubSubError, TopicName, new_session
from tests.support import unique
from tests.topic.pubsub import EMAIL, PROJECT, LocalPubSub, pem

ORDERS = TopicName(PROJECT, "orders")


@pytest.fixture
async def clients(google):
    async with new_session() as session:
        yield Google(session, Endpoints(pubsub=google.url, token=f"{google.url}/token"))


@pytest.fixture
def pubsub(google, clients):
    return clients.with_key(google.key().encode(), "the key").pubsub


def test_contract_the_local_server_and_the_emulator_give_the_same_answers(google, emulator):
    topic, odd, sub = f"topics/{unique('t')}", f"topics/{unique('a%41+~.')}", "subscriptions/sub"
    name = f"projects/{PROJECT}/{topic}"
    messages = [{"data": "aGk=", "attributes": {"a": "b"}}, {"data": "", "attributes": {"a": ""}}]
    pull = {"maxMessages": 9, "returnImmediately": True}
    contract = [
        ("GET", topic, None, 404, "NOT_FOUND"),
        ("POST", f"{topic}:publish", {"messages": messages}, 404, "NOT_FOUND"),
        ("PUT", sub, {"topic": name}, 404, "NOT_FOUND"),
        ("PUT", topic, {}, 200, {"name": name}),
        ("PUT", topic, {}, 409, "ALREADY_EXISTS"),
        ("GET", topic, None, 200, {"name": name}),
        ("PUT", odd, {}, 200, {"name": f"projects/{PROJECT}/{odd}"}),
        ("PUT", "topics/goog1", {}, 400, "INVALID_ARGUMENT"),
        ("GET", "topics/ab", None, 400, "INVALID_ARGUMENT"),
        ("PUT", sub, {"topic": name}, 200, name),
        ("POST", f"{topic}:publish", {"messages": []}, 400, "INVALID_ARGUMENT"),
        ("POST", f"{topic}:publish", {"messages": [{}]}, 400, "INVALID_ARGUMENT"),
        ("POST", f"{topic}:publish", {"messages": messages}, 200, 2),
        ("POST", f"{sub}:pull", pull, 200, [("aGk=", {"a": "b"}), (None, {"a": ""})]),
        ("POST", f"{sub}:pull", pull, 200, {}),
        ("DELETE", topic, None, 200, {}),
        ("DELETE", topic, None, 404, "NOT_FOUND"),
        ("GET", sub, None, 200, "_deleted-topic_"),
    ]

    def gist(reply):
        match reply:
            case {"error": {"code": int(), "message": str(), "status": status}}:
                return status
            case {"messageIds": ids}:
                return len(ids)
            case {"receivedMessages": received}:
                return [(r["message"].get("data"), r["message"]["attributes"]) for r in received]
        return reply.get("topic", reply)

    for server in (google, emulator):
        for method, path, body, *expected in contract:
            code, reply = server.call(method, path, body)
            assert [code, gist(reply)] == expected, (type(server).__name__, method, path)


async def test_each_operation_may_be_repeated_on_the_emulator(emulator):
    name = TopicName(PROJECT, unique("a%41+~."))
    endpoints = Endpoints(pubsub=emulator.url, token=emulator.url, emulator_host=emulator.host)
    async with new_session() as session:
        pubsub = Google(session, endpoints).without_key().pubsub
        with pytest.raises(PubSubError, match="does not exist"):
            await pubsub.perform("exists", name)
        for action, there in [("create", True), ("exists", True), ("delete", False)]:
            for _ in range(2):
                await pubsub.perform(action, name)
                assert emulator.has(name.id) == there


async def test_a_topic_made_between_the_look_and_the_create_is_adopted(google, pubsub):
    google.add("orders")
    with google.fail(404, "GET"):
        await pubsub.perform("create", ORDERS)
    assert google.count("PUT") == 1


@pytest.mark.parametrize("action", ["create", "exists", "delete"])
@pytest.mark.parametrize(
    ("code", "body", "passing"),
    [
        (400, None, False),
        (403, None, False),
        (404, "<html>a proxy's page</html>", False),
        (302, "elsewhere", False),
        (409, {"error": {"status": "ABORTED"}}, True),
        (429, None, True),
        (503, None, True),
        (0, None, True),
    ],
)
async def test_no_failure_is_taken_for_absence(google, pubsub, action, code, body, passing):
    with google.fail(code, body=body), pytest.raises(PubSubError, match="cannot") as failure:
        await pubsub.perform(action, ORDERS)
    assert (failure.value.code, failure.value.passing) == (code, passing)
    assert google.count("PUT") == 0


async def test_one_token_serves_many_calls_and_is_renewed_once_when_rejected(google, pubsub):
    for renewals in (1, 2):
        await asyncio.gather(*(pubsub.perform("create", ORDERS) for _ in range(5)))
        assert google.count(path="/token") == renewals
        google.tokens.clear()
    claims = google.claims[0]
    assert (claims["iss"], claims["scope"]) == (EMAIL, "https://www.googleapis.com/auth/pubsub")
    with google.fail(401) as fault, pytest.raises(PubSubError, match="401 UNAUTHENTICATED"):
        await pubsub.perform("delete", ORDERS)
    assert fault.hits == 2


async def test_an_expired_token_is_not_sent(google, pubsub):
    google.token_seconds = 0
    await pubsub.perform("create", ORDERS)
    assert [path for _, path in google.requests][::2] == ["/token", "/token"]


async def test_a_key_with_anothers_email_does_not_get_their_token(google, clients, pubsub):
    await pubsub.perform("create", ORDERS)
    other = clients.with_key(google.key(signer="revoked").encode(), "the key").pubsub
    with pytest.raises(PubSubError, match="invalid_grant: Invalid JWT") as failure:
        await other.perform("delete", ORDERS)
    assert not failure.value.passing
    assert google.has("orders")


async def test_a_key_cannot_choose_an_address(google, clients):
    with LocalPubSub() as decoy:
        key = google.key(token_uri=f"{decoy.url}/token", universe_domain=decoy.host)
        await clients.with_key(key.encode(), "the key").pubsub.perform("create", ORDERS)
    assert google.has("orders")
    assert decoy.requests == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_reads_the_same_however_it_was_saved(google, encoding):
    text = json.dumps(json.loads(google.key()), indent=2).replace("\n", "\r\n")
    key = Key.parse(text.encode(encoding), "the key")
    assert (key.email, key.project) == (EMAIL, PROJECT)


def test_a_bad_key_is_named_and_never_quoted(google):
    elliptic = pem(ec.generate_private_key(ec.SECP256R1()))
    for content, problem in [
        ("hunter2", "is not JSON: it must be a key file"),
        ('["hunter2"]', 'is no key with "type": "service_account"'),
        (google.key(type="external_account"), 'is no key with "type": "service_account"'),
        (google.key(type="authorized_user"), 'is no key with "type": "service_account"'),
        (google.key(client_email=7), "has no client_email"),
        (google.key(private_key=""), "has no private_key"),
        (google.key(private_key="hunter2"), "has a private_key that is no RSA key"),
        (google.key(private_key="A" * 9999), "has a private_key of over 4096 bits"),
        (google.key(private_key=elliptic), "has a private_key that is no RSA key"),
    ]:
        with pytest.raises(finis.ConfigError) as failure:
            Key.parse(content.encode(), "the key")
        assert str(failure.value) == f"the key {problem}"


def test_without_google_auth_the_error_says_what_to_install(google, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth.crypt", None)
    with pytest.raises(finis.ConfigError, match=r"pip install 'finis\[topic\]'"):
        Key.parse(google.key().encode(), "the key")


@pytest.mark.parametrize(
    ("project", "topic"),
    [("a/topics/b#", "abc"), ("..", "abc"), ("p\n", "abc"), ("p", "a/b"), ("p", "google")],
)
def test_a_name_cannot_reach_another_path(project, topic):
    with pytest.raises(finis.InputError):
        TopicName(project, topic)


def test_the_default_endpoints_are_googles_and_are_not_passed_on():
    assert Endpoints().pubsub == "https://pubsub.googleapis.com"
    assert Endpoints().token == "https://oauth2.googleapis.com/token"
    assert environment(Endpoints()) == {}
    assert environment(Endpoints(emulator_host="[::1]:85")) == {"PUBSUB_EMULATOR_HOST": "[::1]:85"}
