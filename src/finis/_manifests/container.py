"""The environment, Secrets and resources of the operator's container, read from flags."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from finis._base.errors import InputError

_VARIABLE = r"[A-Za-z_][A-Za-z0-9_.-]*"
_SECRET = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_UNITS = {"m": 1e-3, "": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_UNITS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_RESOURCES = ("cpu", "memory", "ephemeral-storage")
# And no limits: memory grows with the objects, and a throttled leader loses its Lease.
_REQUESTS = {"cpu": "50m", "memory": "128Mi"}


class Container(NamedTuple):
    env: dict[str, str] = {}  # noqa: RUF012
    # Variables from one key of a Secret, as (variable, Secret, key); and Secrets taken whole.
    env_keys: Sequence[tuple[str, str, str]] = ()
    env_secrets: Sequence[str] = ()
    # As (Secret, path).
    mounted: Sequence[tuple[str, str]] = ()
    requests: dict[str, str] = {}  # noqa: RUF012
    limits: dict[str, str] = {}  # noqa: RUF012

    def variables(self) -> list[dict[str, Any]]:
        # The kubelet expands $(NAME) in values.
        plain = (
            {"name": name, "value": text.replace("$", "$$")} for name, text in self.env.items()
        )
        secret = (
            {"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}
            for variable, name, key in self.env_keys
        )
        return [*plain, *secret]

    def mounts(self) -> list[dict[str, Any]]:
        return [
            {"name": f"secret-{number}", "mountPath": path, "readOnly": True}
            for number, (_, path) in enumerate(self.mounted)
        ]

    def volumes(self) -> list[dict[str, Any]]:
        return [
            {"name": f"secret-{number}", "secret": {"secretName": name}}
            for number, (name, _) in enumerate(self.mounted)
        ]

    def resources(self) -> dict[str, dict[str, str]]:
        # The server refuses a request above its limit, so a default gives way.
        defaults = {
            name: min(quantity, self.limits.get(name, quantity), key=_amount)
            for name, quantity in _REQUESTS.items()
        }
        limits = {"limits": self.limits} if self.limits else {}
        return {"requests": defaults | self.requests, **limits}


def parse_container(
    env: Sequence[str],
    env_secret: Sequence[str],
    mount_secret: Sequence[str],
    requests: Sequence[str],
    limits: Sequence[str],
) -> Container:
    """Raises `InputError`, which never repeats a variable's value."""
    plain = [_parts(rf"({_VARIABLE})=(.*)", text, "--env: write NAME=VALUE") for text in env]
    wrong = "--env-secret: write SECRET, or NAME=SECRET/KEY"
    whole = [_parts(f"({_SECRET})", text, wrong)[0] for text in env_secret if "=" not in text]
    keyed = rf"({_VARIABLE})=({_SECRET})/([A-Za-z0-9_.-]+)"
    keys = [_parts(keyed, text, wrong) for text in env_secret if "=" in text]
    wrong = "--mount-secret: write SECRET:PATH, with an absolute path"
    mounts = [_parts(f"({_SECRET}):(/[^:]+)", text, wrong) for text in mount_secret]
    names = [parts[0] for parts in (*plain, *keys)]
    paths = ["/tmp", *(posixpath.normpath(path) for _, path in mounts)]
    for taken, said in ((names, "is set twice"), (paths, "is mounted twice")):
        if twice := next((each for each in taken if taken.count(each) > 1), None):
            raise InputError(f"{twice} {said}")
    asked, most = _quantities(requests), _quantities(limits)
    for name in asked.keys() & most.keys():
        if _amount(asked[name]) > _amount(most[name]):
            raise InputError(f"the request for {name} is above its limit")
    return Container(
        {parts[0]: parts[1] for parts in plain},
        [(variable, name, key) for variable, name, key in keys],
        whole,
        [(name, path) for name, path in mounts],
        asked,
        most,
    )


def _parts(pattern: str, text: str, wrong: str) -> tuple[str, ...]:
    if match := re.fullmatch(pattern, text, re.DOTALL):
        return match.groups()
    raise InputError(wrong)


def _quantities(given: Sequence[str]) -> dict[str, str]:
    found = {}
    for term in (term.strip() for text in given for term in text.split(",")):
        name, _, quantity = term.partition("=")
        if name not in _RESOURCES:
            raise InputError(f"{term!r} names no resource: use {', '.join(_RESOURCES)}")
        _amount(quantity)
        found[name] = quantity
    return found


def _amount(quantity: str) -> float:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)([A-Za-z]*)", quantity)
    if not match or match[2] not in _UNITS:
        raise InputError(f"{quantity!r} is no quantity, such as 500m, 2 or 256Mi")
    return float(match[1]) * _UNITS[match[2]]
