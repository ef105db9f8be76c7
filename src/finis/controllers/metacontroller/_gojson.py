"""JSON as Go's Kubernetes libraries read and write it.

The Go program compares records as text and hashes revisions, so one byte of difference would make
it re-create children after a hand-back.
"""

from __future__ import annotations

import hashlib
import json
import math
from decimal import Decimal
from typing import Any, TypeAlias

import msgspec

Json: TypeAlias = dict[str, Any]

_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}
_INT64 = range(-(2**63), 2**63)
_quote = json.JSONEncoder(ensure_ascii=False).encode


def encode(value: Any) -> str:
    """The text that Go's `json.Marshal` gives."""
    return _encode(value).translate(_ESCAPES)


def number(text: str) -> float:
    """A JSON number with a fraction or an exponent. The API server refuses 1.0 for an integer."""
    value = float(text)
    if not math.isfinite(value):
        raise ValueError("the number is out of range")
    negative_zero = value == 0 and math.copysign(1, value) < 0
    return int(value) if value.is_integer() and abs(value) <= 2**53 and not negative_zero else value


def same(one: Any, other: Any) -> bool:
    """Equal as JSON values: 1 is 1.0, but unlike in Python it is not true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(v, other[k]) for k, v in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def fingerprint(*values: Any) -> bytes:
    """A short stand-in for values that would be too large to remember. It is never stored."""
    return hashlib.blake2b(msgspec.json.encode(values, order="sorted"), digest_size=16).digest()


def _encode(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_quote(k)}:{_encode(value[k])}" for k in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_encode, value)) + "]"
    if isinstance(value, float) or (isinstance(value, int) and value not in _INT64):
        return _float(float(value))
    return _quote(value)


def _float(value: float) -> str:
    shortest = Decimal(repr(value)).normalize()
    return format(shortest, "f" if value == 0 or 1e-6 <= abs(value) < 1e21 else "e")
