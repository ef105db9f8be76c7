import contextlib
import json
import uuid
from datetime import UTC, datetime
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finis.controllers.topic._cloudevents import BadEvent, to_message

EVENT = {"specversion": "1.0", "id": "1", "source": "/shop", "type": "sold"}
EVENT["time"] = "2030-01-31T12:00:00Z"
STRUCTURED = [("Content-Type", "Application/CloudEvents+JSON; charset=utf-8")]


def binary(body=b"", content_type=None, **fields):
    headers = [(f"Ce-{k}", v) for k, v in {**EVENT, **fields}.items() if v is not None]
    return to_message(headers + ([("Content-Type", content_type)] if content_type else []), body)


def structured(**fields):
    return to_message(STRUCTURED, json.dumps({**EVENT, **fields}).encode())


@given(st.text(min_size=1, max_size=50), st.dictionaries(st.text(), st.integers() | st.text()))
def test_both_modes_yield_the_same_message(text, data):
    message = structured(subject=text, region=text, data=data)
    body = json.dumps(data).encode()
    assert message == binary(body, "application/json", subject=quote(text), region=quote(text))
    assert message.attributes == {
        **{f"ce-{name}": value for name, value in EVENT.items()},
        "ce-datacontenttype": "application/json",
        "ce-subject": text,
        "ce-region": text,
    }


@pytest.mark.parametrize(
    ("fields", "data"),
    [
        ({}, b""),
        ({"data": None}, b"null"),
        ({"data": None, "datacontenttype": "text/plain"}, b""),
        ({"data": None, "data_base64": "AP8="}, b"\x00\xff"),
        ({"data": "hi"}, b'"hi"'),
        ({"data": "hi", "datacontenttype": "application/ld+json; v=1"}, b'"hi"'),
        ({"data": "hé", "datacontenttype": "text/plain"}, "hé".encode()),
        ({"data_base64": "AP8="}, b"\x00\xff"),
        ({"specversion": "0.3", "data": "AP8=", "datacontentencoding": "base64"}, b"AP8="),
    ],
)
def test_the_data_is_the_payload(fields, data):
    assert structured(**fields).data == data


def test_only_json_data_implies_a_type():
    untyped = binary(b"\xff"), structured(data_base64="AP8="), structured()
    assert not any("ce-datacontenttype" in message.attributes for message in untyped)
    assert structured(data=None).attributes["ce-datacontenttype"] == "application/json"


def test_numbers_arrive_digit_for_digit_behind_a_byte_order_mark():
    body = json.dumps(EVENT)[:-1] + ', "data": [1.10, 1e400]}\r\n'
    assert to_message(STRUCTURED, body.encode("utf-8-sig")).data == b"[1.10, 1e400]"


def test_attributes():
    attributes = structured(n=5, ok=True, o={"a": 1}, no=None, dataschema="urn:s").attributes
    assert [attributes[f"ce-{name}"] for name in ("n", "ok", "o")] == ["5", "true", '{"a": 1}']
    assert attributes["ce-dataschema"] == "urn:s"
    assert "ce-no" not in attributes
    assert binary(specversion="0.3", schemaurl="urn:s").attributes["ce-schemaurl"] == "urn:s"
    assert binary(subject=r'"a \"b\" 100%"').attributes["ce-subject"] == 'a "b" 100%'
    assert binary(content_type="text/xml").attributes["ce-datacontenttype"] == "text/xml"
    assert binary(time="2016-12-31t23:59:60.123456789+01:00")


def test_a_missing_id_and_time_are_filled_in():
    before = datetime.now(UTC)
    attributes = binary(id=None, time=None).attributes
    assert uuid.UUID(attributes["ce-id"]).version == 4
    assert before <= datetime.fromisoformat(attributes["ce-time"]) <= datetime.now(UTC)


@pytest.mark.parametrize(
    ("send", "status", "why"),
    [
        (lambda: to_message([("Content-Type", "application/json")], b"{}"), 400, "no CloudEvent"),
        (lambda: to_message([("ce-id", "1"), ("CE-ID", "2")], b""), 400, "given twice"),
        (lambda: to_message(STRUCTURED, b"{"), 400, "no JSON object"),
        (lambda: to_message(STRUCTURED, b"[]"), 400, "no JSON object"),
        (lambda: to_message(STRUCTURED, b'{"a":"\xff"}'), 400, "no JSON object"),
        (lambda: to_message(STRUCTURED, b'{"a":' + b"[" * 10**5), 400, "no JSON object"),
        (lambda: structured(subject="\ud800"), 400, "no JSON object"),
        (lambda: binary(source=None), 400, "has no source"),
        (lambda: binary(type=""), 400, "has no type"),
        (lambda: binary(specversion="2.0"), 400, "use 1.0 or 0.3"),
        (lambda: binary(time="2030-02-31T12:00:00Z"), 400, "RFC 3339"),
        (lambda: binary(time="2030-01-31"), 400, "RFC 3339"),
        (lambda: binary(subject="%C0%A0"), 400, "UTF-8"),
        (lambda: binary(subject="\udcff"), 400, "UTF-8"),
        (lambda: structured(id=5), 400, "'id' must be a string"),
        (lambda: structured(myField="x"), 400, "no attribute name"),
        (lambda: structured(data=1, data_base64=""), 400, "both"),
        (lambda: structured(data_base64="é!"), 400, "not base64"),
        (lambda: structured(data_base64=5), 400, "not base64"),
        (lambda: binary(content_type="application/cloudevents-batch+json"), 415, "one event"),
        (lambda: binary(b"x" * 10**7), 413, "Pub/Sub takes 10000000"),
        (lambda: structured(subject="é" * 513), 413, "1026 bytes"),
        (lambda: binary(**{"k" * 254: "v"}), 413, "256 bytes"),
        (lambda: binary(**{f"k{n}": "v" for n in range(96)}), 413, "101 attributes"),
    ],
)
def test_a_bad_event_is_told_why(send, status, why):
    with pytest.raises(BadEvent, match=why) as bad:
        send()
    assert bad.value.status == status


def test_an_event_at_the_limits_passes():
    fields = {"k" * 253: "v" * 1024, **{f"k{n}": "v" for n in range(94)}}
    assert len(binary(**fields).attributes) == 100


@given(
    st.dictionaries(
        st.sampled_from([*EVENT, "data", "data_base64", "datacontenttype", "x"]),
        st.none() | st.integers() | st.text(st.characters()) | st.lists(st.text(), max_size=2),
    )
)
def test_any_event_is_taken_or_refused_but_never_crashes(fields):
    with contextlib.suppress(BadEvent):
        assert all(isinstance(value, str) for value in structured(**fields).attributes.values())
