"""A kind of object, as a program names it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic

from finis._base.errors import InputError

if TYPE_CHECKING:
    # A default lets `Kind` and `Object` stand bare; typing has that only from Python 3.13.
    from typing_extensions import TypeVar

    Spec = TypeVar("Spec", default=Any)
else:
    from typing import TypeVar

    Spec = TypeVar("Spec")

_API_VERSION = re.compile(r"([a-z0-9][a-z0-9.-]*/)?[a-z0-9][a-z0-9-]*")
_KIND = re.compile(r"[A-Za-z][A-Za-z0-9-]*")


@dataclass(frozen=True, slots=True)
class Crd:
    """What a generated CustomResourceDefinition says beyond the schema of its spec.

    `own=True` says that this operator defines the kind, so that `finis manifests` prints its CRD.
    Leave it out for another product's kind: applying a CRD replaces the one that is installed.
    `status` is a dataclass or Struct for the status; without one, any status is kept.
    `columns` are additionalPrinterColumns, as the CRD spells them.
    """

    _: KW_ONLY
    own: bool = False
    plural: str | None = None
    namespaced: bool = True
    short_names: Sequence[str] = ()
    categories: Sequence[str] = ()
    columns: Sequence[Mapping[str, Any]] = ()
    status: type | None = None


@dataclass(frozen=True)
class Kind(Generic[Spec]):
    """An API version and a kind. Two are equal when those are.

    With `spec`, a dataclass or a msgspec Struct, `obj.spec` has that type and the kind's CRD can
    be generated; `crd` adds names, scope and columns to it.
    """

    api_version: str
    kind: str
    _: KW_ONLY
    spec: type[Spec] | None = field(default=None, compare=False, repr=False)
    crd: Crd | None = field(default=None, compare=False, repr=False)
    _optional: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.api_version, str) and _API_VERSION.fullmatch(self.api_version)):
            raise InputError(f"{self.api_version!r} is no apiVersion, such as 'v1' or 'apps/v1'")
        if not (isinstance(self.kind, str) and _KIND.fullmatch(self.kind)):
            raise InputError(f"{self.kind!r} is no kind, such as 'ConfigMap'")

    def __hash__(self) -> int:
        # Every lookup of a key comes here, and a string remembers its hash.
        return hash(self.kind)

    @property
    def group(self) -> str:
        """The API group; empty for the core group."""
        return self.api_version.rpartition("/")[0]

    @property
    def version(self) -> str:
        """The API version without its group, such as `v1`."""
        return self.api_version.rpartition("/")[2]

    def __str__(self) -> str:
        return f"{self.kind} ({self.api_version})"


def optional(kind: Kind[Spec]) -> Kind[Spec]:
    """Mark a kind that a cluster may lack: it reads as empty until it is served."""
    return replace(kind, _optional=True)


def kind_of(manifest: Mapping[str, Any]) -> Kind:
    """The kind that a manifest declares."""
    for required in ("apiVersion", "kind"):
        if required not in manifest:
            raise InputError(f"the manifest has no {required}")
    return Kind(manifest["apiVersion"], manifest["kind"])
