"""What applies to every controller of one process."""

from __future__ import annotations

from dataclasses import dataclass

# The field manager of our writes and the source of our Events, as the Go program's.
COMPONENT = "metacontroller"


@dataclass(frozen=True, kw_only=True)
class Settings:
    server_side_apply: bool
    apply_manager: str
    discovery_interval: float
    resync_interval: float
