"""The finalizers that outlive a release's controllers, in a file until the uninstall is over.

Once a controller has gone, nothing in the cluster shows that they were its own. A second run would
then neither sweep them nor spare their objects' CRD.
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import msgspec

from finis._base.errors import Error
from finis._base.objects import Ref
from finis._uninstall.helm import Release

Held = dict[Ref, tuple[str, ...]]


class Pending:
    def __init__(self, release: Release) -> None:
        home = Path(os.environ.get("XDG_STATE_HOME", ""))
        if not home.is_absolute():
            home = Path(os.path.expanduser("~/.local/state"))  # noqa: PTH111
        # Objects are named by UID, so a file of another cluster finds none.
        key = f"{release.namespace}/{release.name}/{release.deployed}".encode()
        self._path = home / "finis" / f"uninstall-{hashlib.sha256(key).hexdigest()[:16]}.json"

    def load(self) -> Held:
        if not os.path.exists(self._path):  # noqa: PTH110
            return {}
        try:
            data = self._path.read_bytes()
            return dict(msgspec.json.decode(data, type=list[tuple[Ref, tuple[str, ...]]]))
        except ValueError:
            raise Error(f"{self._path}, from an earlier run, is damaged; remove it") from None

    def save(self, held: Held) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(list(held.items())))
            draft.replace(self._path)
        except OSError as error:
            raise Error(
                f"nothing was changed: cannot write in {self._path.parent} ({error.strerror}); "
                "set XDG_STATE_HOME to a folder that you can write to"
            ) from None

    def clear(self) -> None:
        if os.path.exists(self._path):  # noqa: PTH110
            self._path.unlink()
