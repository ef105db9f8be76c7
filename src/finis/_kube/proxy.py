"""Which proxy, if any, leads to the server. The rules are Go's, as kubectl's are."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping

from yarl import URL

from finis._base.errors import ConfigError


def proxy_for(server: URL, proxy_url: str, environment: Mapping[str, str]) -> URL | None:
    if proxy_url:
        return _parse(proxy_url, "the kubeconfig's proxy-url")

    def variable(name: str) -> str:
        return environment.get(name.upper()) or environment.get(name.lower()) or ""

    name = f"{server.scheme.upper()}_PROXY"
    if not variable(name) or _is_exempt(server, variable("NO_PROXY")):
        return None
    return _parse(variable(name), name)


def _parse(text: str, whose: str) -> URL:
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https", "socks5", "socks5h") and url.host:
            return url
    except ValueError:
        pass
    # Not quoted: it may hold a password.
    raise ConfigError(f"{whose} is not an http://, https:// or socks5:// URL")


def _is_exempt(server: URL, no_proxy: str) -> bool:
    host = (server.raw_host or "").lower()
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        address = None
    if host == "localhost" or (address and address.is_loopback):
        return True
    for entry in (entry.strip().lower() for entry in no_proxy.split(",")):
        if entry == "*":
            return True
        name, colon, port = entry.rpartition(":")
        if colon and (name.endswith("]") or ":" not in name):
            if port != str(server.port):
                continue
        else:
            name = entry
        if address:
            try:
                if address in ipaddress.ip_network(name.strip("[]"), strict=False):
                    return True
            except ValueError:
                continue
        elif name.startswith((".", "*.")):
            if host.endswith(name.removeprefix("*")):
                return True
        elif name and (host == name or host.endswith(f".{name}")):
            return True
    return False
