"""Certificates, checked as kubectl checks them."""

from __future__ import annotations

import base64
import ssl
import tempfile
from pathlib import Path

from finis._base.errors import ConfigError
from finis._kube.kubeconfig import MOST_BYTES, Cluster


def read(field: str, path: str, inline: str = "") -> bytes:
    """What a kubeconfig gives as base64 in `<field>-data`, or else as a file in `<field>`."""
    # What `kubectl config view` prints in its place happens to be valid base64.
    if inline in ("DATA+OMITTED", "REDACTED"):
        raise ConfigError(
            f"the kubeconfig's {field}-data is left out; export with `kubectl config view --raw`"
        )
    try:
        if inline:
            return base64.b64decode("".join(inline.split()), validate=True)
        if not path:
            return b""
        with Path(path).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the {field} {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"the kubeconfig's {field}-data is not base64") from None
    if len(data) > MOST_BYTES:
        raise ConfigError(f"cannot read the {field} {path}: it is over {MOST_BYTES >> 20} MiB")
    return data


def authority(cluster: Cluster) -> bytes:
    return read(
        "certificate-authority", cluster.certificate_authority, cluster.certificate_authority_data
    )


def context(trusted: bytes, *, verify: bool, certificate: bytes, key: bytes) -> ssl.SSLContext:
    """A client's TLS settings. Without `trusted` certificates the system's are used."""
    # Not create_default_context(): from Python 3.13 it sets VERIFY_X509_STRICT, which rejects
    # the CAs of many clusters.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Go trusts whatever the bundle holds, be it an intermediate or the server's own certificate.
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    tls.hostname_checks_common_name = False
    if not verify:
        if trusted:
            raise ConfigError(
                "the cluster has both a certificate-authority and insecure-skip-tls-verify; "
                "remove one of them"
            )
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    elif trusted:
        try:
            # Bundles carry comments in any language, and OpenSSL takes only ASCII here.
            tls.load_verify_locations(cadata=trusted.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise ConfigError("the certificate-authority holds no PEM certificate") from None
    else:
        tls.load_default_certs()
    if certificate or key:
        _present(tls, certificate, key)
    return tls


def _present(tls: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    if not (certificate and key):
        raise ConfigError("a client certificate and its key go together, and one is missing")
    # The ssl module reads keys only from files. The folder is the user's alone, and short-lived.
    try:
        with tempfile.TemporaryDirectory(prefix="finis-") as folder:
            Path(folder, "certificate").write_bytes(certificate)
            Path(folder, "key").write_bytes(key)
            # With no password given, OpenSSL would prompt for that of an encrypted key.
            tls.load_cert_chain(Path(folder, "certificate"), Path(folder, "key"), password=b"")
    except ssl.SSLError as error:
        mismatch = "MISMATCH" in str(error.reason)
        why = "the key is not the certificate's" if mismatch else "both must be unencrypted PEM"
        raise ConfigError(f"cannot use the client certificate and key: {why}") from None
    except OSError as error:
        raise ConfigError(
            f"cannot load the client certificate without a temporary folder ({error}); set TMPDIR"
        ) from None
