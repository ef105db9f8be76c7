"""kubectl's flags that override the kubeconfig. `--help` imports this, so it stays cheap."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

_SPELLINGS = {"as_user": "as", "as_groups": "as-group"}
_SECRET = ("token", "password")


class Overrides(NamedTuple):
    """Each field means what the flag of its name means to kubectl. An empty one is not given."""

    cluster: str = ""
    user: str = ""
    server: str = ""
    tls_server_name: str = ""
    certificate_authority: str = ""
    insecure_skip_tls_verify: bool = False
    disable_compression: bool = False
    token: str = ""
    client_certificate: str = ""
    client_key: str = ""
    username: str = ""
    password: str = ""
    as_user: str = ""
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: tuple[str, ...] = ()
    kuberc: str = ""

    def flags(self) -> Iterator[str]:
        """The flags again, for a suggested command, with a placeholder for each secret."""
        for field, given in self._asdict().items():
            flag = "--" + _SPELLINGS.get(field, field.replace("_", "-"))
            for value in given if isinstance(given, tuple) else filter(None, [given]):
                shown = field.upper() if field in _SECRET else value
                yield flag if value is True else f"{flag}={shown}"

    def __repr__(self) -> str:
        return "<Overrides>"
