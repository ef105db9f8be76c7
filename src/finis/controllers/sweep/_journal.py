"""The record of a sweep: JSON Lines, each on disk before its change is made.

This is stored data. docs/sweep.md describes the format, and every version stays readable.
"""

from __future__ import annotations

import asyncio
import os
import re
import secrets
import stat
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec

import finis
from finis.controllers.sweep._batch import Batched
from finis.controllers.sweep._cluster import Cluster

Location: TypeAlias = str | os.PathLike[str]

VERSION = 1
_FORMAT = "finis-journal"
_START = f'{{"format":"{_FORMAT}"'
# A line holds one object, and the API server takes none over 3 MiB.
_LONGEST_LINE = 32 << 20
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')


class _Header(msgspec.Struct):
    format: str
    version: int


class _Ref(msgspec.Struct, rename="camel"):
    api_version: str
    kind: str
    namespace: str | None
    name: str
    uid: str


class _Entry(msgspec.Struct):
    object: _Ref
    finalizers: list[str]
    cluster: Cluster | None = None


class Taken(NamedTuple):
    """The finalizers taken from one object. The first release recorded no `cluster`."""

    finalizers: list[str]
    cluster: Cluster | None


class Journal(AbstractContextManager["Journal"]):
    """Appends to `path`, or to a new file under $XDG_STATE_HOME/finis."""

    def __init__(self, path: Location | None, cluster: Cluster) -> None:
        self._cluster = cluster
        self.path = _new_path() if path is None else Path(path).absolute()
        self._default = path is None
        self._sync = Batched(self._flush)
        self._lost: OSError | None = None
        self._torn = False
        try:
            if path is None:
                _make_directory(self.path.parent)
            flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
            self._file = os.open(self.path, flags, 0o600)
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            self._take_over()
        except BaseException:
            os.close(self._file)
            raise

    def __exit__(self, *_: object) -> None:
        # Or each restart of a watch would leave an empty file behind.
        empty = not os.fstat(self._file).st_size
        os.close(self._file)
        if self._default and empty:
            self.path.unlink(missing_ok=True)

    async def record(self, obj: finis.Object, finalizers: Sequence[str]) -> None:
        """Return once the coming removal, and the object as it is, would survive a power cut."""
        entry = {
            "format": _FORMAT,
            "version": VERSION,
            "time": datetime.now(UTC),
            "cluster": self._cluster,
            "object": obj.ref.to_json(),
            "finalizers": finalizers,
            "before": _state(obj),
        }
        # A line that was cut short must not swallow the next one.
        line = b"\n" * self._torn + msgspec.json.encode(entry) + b"\n"
        try:
            self._torn = True
            while line:
                line = line[os.write(self._file, line) :]
            self._torn = False
            await self._sync()
        except OSError as error:
            raise self._unwritable(error) from None

    async def _flush(self) -> None:
        # The kernel reports lost pages once: a second fsync would succeed without them.
        if self._lost:
            raise self._lost
        try:
            await asyncio.to_thread(os.fsync, self._file)
        except OSError as error:
            self._lost = error
            raise

    def _take_over(self) -> None:
        try:
            status = os.fstat(self._file)
            if not stat.S_ISREG(status.st_mode):
                raise finis.InputError(f"the journal {self.path} must be a regular file")
            if status.st_size:
                read(self.path)  # Refuses another kind of file, and a newer format.
                os.lseek(self._file, -1, os.SEEK_END)
                self._torn = os.read(self._file, 1) != b"\n"
            if status.st_mode & 0o077:
                self.path.chmod(0o600)
            _sync_directory(self.path.parent)
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> finis.Error:
        return finis.Error(
            f"cannot write the journal {self.path}: {error.strerror}; "
            "nothing is removed without one, and --journal names another file"
        )


def read(path: Location) -> tuple[dict[finis.Ref, Taken], list[int]]:
    """The finalizers taken from each object, and the numbers of the lines that were cut short."""
    removed: dict[finis.Ref, Taken] = {}
    torn: list[int] = []
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as lines:
            for number, line in enumerate(iter(lambda: lines.readline(_LONGEST_LINE), ""), 1):
                if len(line) == _LONGEST_LINE:
                    raise finis.InputError(
                        f"{path}, line {number} is not from a journal of finis: it is over 32 MiB"
                    )
                # A power cut can leave zeros where the end of a file should be.
                if not (line := line.strip(" \t\r\n\0")):
                    continue
                where = f"{path}, line {number}"
                if not (entry := _parse(line, where)):
                    torn.append(number)
                    # `cat` joins the next journal's first entry to a line that was cut short.
                    if (joined := line.rfind(_START)) > 0:
                        entry = _parse(line[joined:], where)
                if entry:
                    ref = finis.Ref(*msgspec.structs.astuple(entry.object))
                    names = removed.setdefault(ref, Taken([], entry.cluster)).finalizers
                    names += [name for name in entry.finalizers if name not in names]
    except OSError as error:
        raise finis.InputError(f"cannot read the journal {path}: {error.strerror}") from None
    return removed, torn


def _parse(line: str, where: str) -> _Entry | None:
    """The entry, or None if the line is the start of one."""
    header = None
    try:
        header = msgspec.json.decode(line, type=_Header)
    except (msgspec.DecodeError, RecursionError) as error:
        if line.startswith(_START[: len(line)]):
            # Any other fault may hide a change that was made, and must not pass with a warning.
            outside_strings = _STRING.sub("", line)
            if outside_strings.count("{") > outside_strings.count("}"):
                return None
            raise finis.InputError(f"{where} is damaged: {error}") from None
    if header is None or header.format != _FORMAT:
        raise finis.InputError(
            f"{where} is not from a journal of finis, which is UTF-8 with one JSON entry a line"
        )
    if not 1 <= header.version <= VERSION:
        raise finis.InputError(
            f"{where} is in journal format version {header.version}, and finis "
            f"{finis.__version__} reads up to version {VERSION}: use a newer finis"
        )
    try:
        return msgspec.json.decode(line, type=_Entry)
    except msgspec.ValidationError as error:
        raise finis.InputError(f"{where} is damaged: {error}") from None


def is_secret(kind: finis.Kind) -> bool:
    return (kind.group, kind.kind) == ("", "Secret")


def _state(obj: finis.Object) -> dict[str, Any]:
    if not is_secret(obj.kind):
        return obj.to_dict()
    # Not even annotations: `kubectl apply` copies the data into one.
    metadata = {"name": obj.name, "namespace": obj.namespace, "uid": obj.uid}
    return {
        "apiVersion": obj.kind.api_version,
        "kind": obj.kind.kind,
        "metadata": {**metadata, "labels": dict(obj.labels), "finalizers": obj.finalizers},
    }


def _new_path() -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not home.is_absolute():
        home = Path.home() / ".local" / "state"
    return home / "finis" / f"sweep-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}.jsonl"


def _make_directory(directory: Path) -> None:
    if not directory.is_dir():
        _make_directory(directory.parent)
        directory.mkdir(0o700, exist_ok=True)
        _sync_directory(directory.parent)


def _sync_directory(directory: Path) -> None:
    """A new file's lines are only as durable as its name."""
    if not hasattr(os, "O_DIRECTORY"):  # Windows cannot open one.
        return
    handle = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
