"""The client for code without `await`: `with finis.sync.connect() as kube: ...`."""

from finis._client.sync import SyncClient as Client
from finis._client.sync import connect

__all__ = ["Client", "connect"]
