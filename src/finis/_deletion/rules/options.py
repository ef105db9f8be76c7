"""How a delete is to be carried out."""

from __future__ import annotations

from typing import NamedTuple

from finis._deletion.rules.cascade import Cascade


class Options(NamedTuple):
    """`cascade` and `grace_period` apply to the named objects.

    Without `wait`, only cleanups are waited for, and only where a later delete would break them.
    `explain` looks up the controller of each finalizer even where the order does not depend on it.
    """

    cascade: Cascade = "auto"
    grace_period: int | None = None
    wait: bool = True
    explain: bool = False
