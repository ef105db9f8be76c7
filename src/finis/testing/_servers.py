"""The command line of each server, tuned for tests: a quick start, no fsync, loopback only.

The servers run in the plane's folder, so the file names here are relative to it.
"""

from __future__ import annotations

# Nothing is inherited: a proxy variable or an ETCD_* setting of the user's would change a server.
ENVIRONMENT = {
    # Collect garbage less often: memory is cheaper than CPU here.
    "GOGC": "400",
}

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "users": ["system:apiserver", "system:kube-controller-manager"]},
        {"level": "Metadata"},
    ],
}
_AUDIT_FLAGS = (
    "--audit-policy-file=audit-policy.json",
    "--audit-log-path=audit.log",
    # In MB. By default the server starts a new file at 100, and `audit_events` would lose the old.
    "--audit-log-maxsize=1000000",
)


def etcd(port: int, peer_port: int, version: tuple[int, ...]) -> list[str]:
    client, peer = f"https://127.0.0.1:{port}", f"https://127.0.0.1:{peer_port}"
    # Loopback is open to every user of the machine, so etcd too asks for a certificate.
    tls = ["cert-file=server.crt", "key-file=server.key", "trusted-ca-file=ca.crt"]
    return [
        "--data-dir=etcd",
        f"--listen-client-urls={client}",
        f"--advertise-client-urls={client}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        *(f"--{side}{flag}" for side in ("", "peer-") for flag in [*tls, "client-cert-auth"]),
        # A lone member still waits out one election.
        "--election-timeout=500",
        "--unsafe-no-fsync",
        f"--{'experimental-' * (version < (3, 6))}watch-progress-notify-interval=5s",
        "--logger=zap",
        "--log-level=warn",
    ]


def api_server(port: int, etcd_port: int, *, audit: bool) -> list[str]:
    return [
        f"--etcd-servers=https://127.0.0.1:{etcd_port}",
        "--etcd-cafile=ca.crt",
        "--etcd-certfile=server.crt",
        "--etcd-keyfile=server.key",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        # Endpoints may not hold a loopback address.
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        "--tls-cert-file=server.crt",
        "--tls-private-key-file=server.key",
        "--client-ca-file=ca.crt",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--allow-privileged",
        # Resolve a Service to its endpoints: with none, a webhook or an APIService fails at once
        # instead of dialling a cluster IP on whatever network this machine is on.
        "--enable-aggregator-routing",
        "--enable-priority-and-fairness=false",
        "--profiling=false",
        *(_AUDIT_FLAGS if audit else []),
    ]


def controller_manager() -> list[str]:
    return [
        "--kubeconfig=controller-manager.kubeconfig",
        "--secure-port=0",
        "--leader-elect=false",
        "--service-account-private-key-file=accounts.key",
        "--root-ca-file=ca.crt",
        # The default of 20 a second would be what every test of the garbage collector waits for.
        "--kube-api-qps=1000",
        "--kube-api-burst=2000",
        # By default it creates a folder under /usr/libexec.
        "--flex-volume-plugin-dir=volume-plugins",
    ]
