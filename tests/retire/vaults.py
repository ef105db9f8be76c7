"""An operator to retire. A labelled ConfigMap stands for a file, and holds the Secret it names."""

import contextlib
import os
from pathlib import Path

import finis
from finis.kinds import ConfigMap, Secret

ROOT = Path(os.environ["VAULTS"])


@contextlib.asynccontextmanager
async def lifespan(kube):
    if (ROOT / "down").exists():
        raise ConnectionError("the vault service is down")
    yield


def provision(vault, ctx):
    ctx.hold(Secret, vault["data"]["secret"])
    (ROOT / vault.name).touch()


def remove(vault, ctx):
    if vault["data"].get("stop") == "blocked":
        raise finis.Blocked("it is not empty")
    if vault["data"].get("stop") == "waiting":
        raise finis.Wait("it is being emptied")
    assert ctx.get(Secret, vault["data"]["secret"])
    (ROOT / vault.name).unlink(missing_ok=True)
    return finis.DONE


vaults = finis.Controller(
    os.environ["VAULTS_NAME"],
    ConfigMap,
    reconcile=provision,
    reads=[Secret],
    finalizers=[finis.Finalizer("vaults.example.com/remove", remove)],
    when=lambda obj: "secret" in obj.get("data", {}),
    replaces=["kopf.zalando.org/KopfFinalizerMarker"],
    lifespan=lifespan,
)
