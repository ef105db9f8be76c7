import enum
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
import pytest

import finis
from finis._manifests.crd import crd_for, plural_of
from tests.controller.rig import API, controller
from tests.support import until


class Tier(enum.Enum):
    GOLD = "gold"
    TIN = "tin"


class Disk(msgspec.Struct, rename="camel", frozen=True, forbid_unknown_fields=True):
    size_gb: Annotated[int, msgspec.Meta(gt=0, description="Gigabytes.")] = 1


@dataclass
class Tree:
    children: "list[Tree]" = field(default_factory=list)


@dataclass
class CellarSpec:
    engine: Literal["postgres", "mysql"]
    tier: Tier = Tier.TIN
    disk: Disk = Disk()  # noqa: RUF009
    backup: Disk | None = None
    mode: Literal["a", "b"] | None = None
    port: int | str = 5432
    tags: set[str] = field(default_factory=set)
    limits: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    either: list[str] | str = ""
    pair: tuple[int, str] | None = None
    since: datetime | None = None
    key: bytes | None = None
    tree: Tree | None = None


Cellar = finis.Kind(API, "Cellar", spec=CellarSpec, crd=finis.Crd(short_names=["cdb"]))


async def test_the_generated_crd_validates_defaults_and_round_trips(rig):
    await rig.kube.apply(crd_for(Cellar))

    async def served():
        resources, _ = await rig.kube.resources()
        return any(resource.kind == Cellar for resource in resources)

    await until(served)
    spec = {
        "engine": "mysql",
        "backup": {"sizeGb": 3},
        "port": "sql",
        "limits": {"cpu": 0.5},
        "extra": {"deep": {"er": [1]}},
        "either": ["x"],
        "pair": [1, "x"],
        "key": "YQ==",
        "tree": {"children": [{"children": [{"children": []}]}]},
    }
    stored = await rig.make("full", Cellar, spec={**spec, "mode": None})
    assert stored["spec"].items() >= {**spec, "tier": "tin", "disk": {"sizeGb": 1}}.items()
    typed = (await rig.kube.get(Cellar, "full")).spec
    assert (typed.tier, typed.backup, typed.key) == (Tier.TIN, Disk(3), b"a")
    for wrong in ({}, {"engine": "oracle"}, {"engine": "mysql", "disk": {"sizeGb": 0}}):
        with pytest.raises(finis.Invalid):
            await rig.make("wrong", Cellar, spec=wrong)


async def test_a_spec_that_does_not_fit_is_named_and_can_be_deleted(rig):
    typed, sizes = finis.Kind(API, "Widget", spec=Disk), []

    async def reconcile(obj, ctx):
        sizes.append(obj.spec.size_gb)

    async with rig.running(controller(reconcile, kind=typed)):
        never = await rig.says(
            await rig.make("a", spec={"sizeGb": "x"}), "InvalidSpec", "spec.sizeGb"
        )
        assert not never.finalizers
        broken = await rig.held(await rig.make("b", spec={"sizeGb": 2}))
        await rig.settled()
        await rig.kube.patch(broken, {"spec": {"sizeGb": -1}})
        await rig.says(broken, "InvalidSpec", "spec.sizeGb")
        await rig.kube.delete(broken)
        await rig.gone(broken)
    assert set(sizes) == {2}


@pytest.mark.parametrize(
    ("kind", "plural"),
    [
        ("Bucket", "buckets"),
        ("Policy", "policies"),
        ("Gateway", "gateways"),
        ("Box", "boxes"),
        ("Redis", "redises"),
        ("Settings", "settings"),
    ],
)
def test_plurals(kind, plural):
    assert plural_of(finis.Kind(API, kind)) == plural


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: finis.Finalizer("storage", print), "use a domain of yours"),
        (lambda: finis.Finalizer("kubernetes.io/pvc-protection", print), "use a domain of yours"),
        (lambda: controller(name="my operator"), "no name for a controller"),
        (lambda: controller(owns=finis.kinds.Pod), "owns= takes a list of Kind"),
        (lambda: controller(replaces="old"), "replaces= takes a list of str"),
        (lambda: controller(replaces=["example.com/cleanup"]), "named twice"),
        (lambda: controller(replaces=["orphan"]), "Kubernetes' own"),
        (lambda: controller(when="a b"), "label selector"),
        (lambda: finis.Kind("example.com/v1/x", "A"), "no apiVersion"),
        (lambda: crd_for(finis.kinds.Pod), "Kubernetes' own"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(make, message):
    with pytest.raises(finis.InputError, match=message):
        make()
