"""`finis.connect()`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from finis._base.errors import InputError
from finis._client.client import Client
from finis._kube.api import Api
from finis._kube.config import Config, KubeconfigPath, load
from finis._kube.discovery import Discovery
from finis._kube.overrides import Overrides
from finis._kube.throttle import Throttle
from finis._kube.transport import Transport


@asynccontextmanager
async def connect(
    kubeconfig: KubeconfigPath | Callable[[], Config] | None = None,
    *,
    context: str | None = None,
    namespace: str | None = None,
    as_user: str | None = None,
    as_groups: Sequence[str] = (),
    request_timeout: float | None = 30,
    watch_timeout: float = 60,
    field_manager: str = "finis",
    concurrency: int = 32,
    qps: float | None = None,
    burst: int = 10,
    on_warning: Callable[[str], None] | None = None,
) -> AsyncIterator[Client]:
    """A client for the cluster that kubectl would use. Nothing is sent before the first call.

    `request_timeout` bounds each request with its retries, in seconds; 0 or None lifts the limit.
    A watch that is silent for `watch_timeout` seconds is taken for dead, and resumed.
    `concurrency` bounds the requests in flight, watches aside. `qps`, if given, bounds their
    rate, once `burst` of them have gone at once.
    `on_warning` hears each of the server's warnings once; by default they are logged.

    Raises `ConfigError` if the kubeconfig cannot be used, and `InputError` for a senseless option.

        async with finis.connect(namespace="shop") as kube:
            pods = await kube.list(finis.kinds.Pod)
    """
    if concurrency < 1:
        raise InputError(f"concurrency must be 1 or more, not {concurrency}")
    if qps is not None and not (qps > 0 and burst >= 1):
        raise InputError(f"qps must be above 0 and burst 1 or more, not {qps} and {burst}")
    if not (request_timeout or 0) >= 0:
        raise InputError(f"request_timeout must be 0 seconds or more, not {request_timeout}")
    if not 2 <= watch_timeout <= 86400:
        raise InputError(f"watch_timeout must be from 2 seconds to a day, not {watch_timeout}")
    if callable(kubeconfig):  # The command line's, which has more flags to apply.
        config = kubeconfig()
    else:
        groups = (as_groups,) if isinstance(as_groups, str) else tuple(as_groups)
        config = load(kubeconfig, context, Overrides(as_user=as_user or "", as_groups=groups))
    transport = Transport(
        config,
        request_timeout=request_timeout,
        watch_timeout=watch_timeout,
        concurrency=concurrency,
        throttle=Throttle(qps, burst) if qps else None,
        on_warning=on_warning,
    )
    try:
        api = Api(transport, Discovery(transport), field_manager, flags=config.flags)
        yield Client(api, namespace or config.namespace)
    finally:
        await transport.close()
