"""The Lease, the shard and the port that a process is told to use, read from text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from finis._base.errors import InputError
from finis._loop.shards import Shard

_LABEL = "[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"


def as_name(text: str) -> str:
    """A controller's name as a name for a Lease or a workload, with room for suffixes."""
    name = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    # A Service's name starts with a letter.
    return (name if name[:1].isalpha() else f"finis-{name}")[:40].rstrip("-")


def parse_lease(text: str) -> tuple[str | None, str]:
    """`[NS/]NAME`."""
    match = re.fullmatch(rf"(?:({_LABEL})/)?({_LABEL}(?:\.{_LABEL})*)", text)
    # A shard's Lease adds to the name, which may have 253 characters in all.
    if not match or len(match[1] or "") > 63 or len(match[2]) > 240:
        raise InputError(f"{text!r} is no Lease: write NAME or NAMESPACE/NAME in a-z, 0-9 and '-'")
    return match[1], match[2]


def parse_namespaces(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """In order and each once. Empty, which stands for all of them, only for None."""
    if given is None:
        return ()
    if not given and not isinstance(given, str):
        raise InputError("the list of namespaces is empty: name some, or pass None for all of them")
    return (given,) if isinstance(given, str) else tuple(sorted(set(given)))


def parse_shard(text: str) -> Shard:
    """`I/N`."""
    match = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"{text!r} is no shard: write I/N with I from 0 to N-1, such as 0/3")
    return Shard(int(match[1]), int(match[2]))


def parse_listen(text: str) -> tuple[str | None, int]:
    """`HOST:PORT`; an empty HOST is every interface."""
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([\w.-]*)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise InputError(
            f"{text!r} is no address: write HOST:PORT, or :8080 for every interface's port 8080"
        )
    return check_host(match[1] or match[2]) or None, int(match[3])


def check_host(host: str) -> str:
    try:
        host.encode("idna")
    except UnicodeError:
        raise InputError(f"{host!r} is no address: it is not a host's name or number") from None
    return host


def check_lease_duration(seconds: float) -> int:
    if not (2 <= seconds <= 3600 and seconds == int(seconds)):
        raise InputError(f"a Lease lasts whole seconds, from 2 to 3600, and not {seconds:g}")
    return int(seconds)
