"""The operator that release 0.1 ran to write cluster.json, whose rules it printed too."""

import secrets

import finis
from finis.kinds import ConfigMap, Job, Secret

Vault = finis.Kind("upgrade.example.com/v1", "Vault")


def admin(*args):
    container = {"name": "job", "image": "example.com/admin", "args": args}
    return {"spec": {"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}}}


def create(vault, ctx):
    ctx.hold(Secret, "admin")
    name = ctx.pin("name", f"vault_{secrets.token_hex(4)}")
    login = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": vault.name}}
    ctx.child(login | {"stringData": {"password": secrets.token_hex(4)}}, once=True)
    far = {"name": vault.name, "namespace": vault.spec["edge"]}
    ctx.child({"apiVersion": "v1", "kind": "ConfigMap", "metadata": far, "data": {"name": name}})
    ctx.job("create", admin("create", name))
    ctx.condition("Ready", True, "Created")


def drop(vault, ctx):
    ctx.drain(Job)
    if name := ctx.pinned("name"):
        ctx.job("drop", admin("drop", name))
    return finis.DONE


vaults = finis.Controller(
    "vaults",
    Vault,
    reconcile=create,
    owns=[Secret, ConfigMap, Job],
    reads=[Secret],
    finalizers=[finis.Finalizer("example.com/vault", drop)],
)
