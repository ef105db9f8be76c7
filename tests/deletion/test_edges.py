"""Reading references, inventories and marks from objects, as pure rules."""

import pytest

from finis import Kind, Object
from finis._graph.inventory import Item, inventory, keep_mark, spares, tags
from finis._graph.references import references

SECRET, CONFIG = Kind("v1", "Secret"), Kind("v1", "ConfigMap")
FLUX = Kind("kustomize.toolkit.fluxcd.io/v1", "Kustomization")
RELEASE = Kind("helm.toolkit.fluxcd.io/v2", "HelmRelease")
ARGO = Kind("argoproj.io/v1alpha1", "Application")
BUCKET = Kind("s3.aws.upbound.io/v1", "Bucket")
KNOWN = [
    *(SECRET, CONFIG, BUCKET, Kind("v1", "PersistentVolumeClaim"), Kind("v1", "Namespace")),
    *(Kind("aws.upbound.io/v1", "ProviderConfig"), Kind("rds.aws.upbound.io/v1", "DBInstance")),
]


def make(kind, *, labels=None, annotations=None, finalizers=("x.test/y",), **body):
    metadata = {"name": "app", "namespace": "ops", "uid": "u", "finalizers": finalizers}
    metadata |= {"labels": labels, "annotations": annotations}
    return Object.from_dict({"metadata": metadata, **body}, kind)


@pytest.mark.parametrize(
    ("spec", "meant"),
    [
        ({"providerConfigRef": {"name": "a"}}, ["ProviderConfig ops/a"]),
        ({"auth": {"secretRef": {"name": "a", "namespace": "b"}}}, ["Secret b/a"]),
        ({"env": [{"name": "X", "valueFrom": {"secretKeyRef": {"name": "a"}}}]}, ["Secret ops/a"]),
        ({"tls": [{"caSecretName": "a", "caSecretNamespace": "b"}]}, ["Secret b/a"]),
        ({"existingSecret": "b/a"}, ["Secret b/a"]),
        ({"imagePullSecrets": [{"name": "a"}]}, ["Secret ops/a"]),
        ({"volumes": [{"name": "v", "configMap": {"name": "a"}}]}, ["ConfigMap ops/a"]),
        ({"persistentVolumeClaim": {"claimName": "a"}}, ["PersistentVolumeClaim ops/a"]),
        ({"valuesFrom": [{"kind": "ConfigMap", "name": "a"}]}, ["ConfigMap ops/a"]),
        ({"instanceRef": {"name": "a"}}, ["DBInstance ops/a"]),
        ({"dependsOn": [{"name": "a"}]}, ["Bucket ops/a"]),
        ({"sourceRef": {"kind": "Secret", "apiVersion": "other.test/v1", "name": "a"}}, []),
        ({"displayName": "a", "namespaceName": "a", "containers": [{"name": "a"}]}, []),
        ({"labels": {"secretName": "a"}, "secretRef": {"name": 7}, "secretName": [[None]]}, []),
    ],
)
def test_what_a_spec_refers_to(spec, meant):
    found = references(make(BUCKET, spec=spec, status={"secretName": "reported"}))
    assert meant == [
        f"{kind.kind} {ref.namespace}/{ref.name}"
        for ref in found
        for kind in KNOWN
        if ref.fit(kind, BUCKET) == 2
    ]


def test_a_reference_that_names_no_kind_may_mean_a_secret_or_the_products_own():
    (ref,) = references(make(BUCKET, spec={"credentialsRef": {"name": "a"}}))
    assert [kind.kind for kind in KNOWN if ref.fit(kind, BUCKET)] == [
        *("Secret", "ConfigMap", "Bucket", "ProviderConfig", "DBInstance")
    ]


@pytest.mark.parametrize(
    ("source", "spec", "target"),
    [
        (ARGO, {"project": "a"}, Kind(ARGO.api_version, "AppProject")),
        (Kind("pg.test/v1", "Database"), {"cluster": {"name": "a"}}, Kind("pg.test/v1", "Cluster")),
        (Kind("db.test/v1", "Backup"), {"sqlCluster": "a"}, Kind("db.test/v1", "XtraCluster")),
    ],
)
def test_a_bare_project_or_cluster_is_a_reference(source, spec, target):
    (ref,) = references(make(source, spec=spec))
    assert [kind for kind in (target, *KNOWN) if ref.fit(kind, source)] == [target]


def test_inventories_in_both_forms():
    status = {
        "inventory": {"entries": [{"id": "_a__b_rbac.authorization.k8s.io_ClusterRole"}, {}]},
        "resources": [{"version": "v1", "kind": "Secret", "namespace": "shop", "name": "k"}, 7],
    }
    assert inventory(make(FLUX, status=status)).items == (
        Item("rbac.authorization.k8s.io", "v1", "ClusterRole", None, "a:b"),
        Item("", "v1", "Secret", "shop", "k"),
    )
    assert inventory(make(FLUX, status=status, finalizers=())) is None


@pytest.mark.parametrize(
    ("spec", "prunes"),
    [
        ({"prune": True}, True),
        ({"prune": False}, False),
        ({"prune": False, "deletionPolicy": "Delete"}, True),
        ({"prune": True, "deletionPolicy": "Orphan"}, False),
        ({"prune": True, "suspend": True}, False),
    ],
)
def test_whether_flux_prunes(spec, prunes):
    assert inventory(make(FLUX, spec=spec)).prunes is prunes


def test_each_deployer_knows_only_what_carries_its_own_tags():
    flux = {f"{FLUX.group}/name": "app", f"{FLUX.group}/namespace": "ops"}
    helm = {"meta.helm.sh/release-name": "shop-app", "meta.helm.sh/release-namespace": "shop"}
    applied = {
        "flux": make(SECRET, labels=flux),
        "namesake": make(SECRET, labels={**flux, f"{FLUX.group}/namespace": "other"}),
        "helm": make(SECRET, annotations=helm),
        "argo": make(SECRET, annotations={"argocd.argoproj.io/tracking-id": "app:/Secret:ops/app"}),
        "copy": make(SECRET, annotations={"argocd.argoproj.io/tracking-id": "app:/Secret:ops/b"}),
    }
    for kind, expected in ((FLUX, "flux"), (RELEASE, "helm"), (ARGO, "argo")):
        own = set(inventory(make(kind, spec={"targetNamespace": "shop"})).tags)
        assert [name for name, obj in applied.items() if own & set(tags(obj))] == [expected]


def test_a_release_takes_only_the_crds_among_its_templates():
    crd = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition")
    templated = make(crd, annotations={"meta.helm.sh/release-name": "app"})
    assert [spares(make(RELEASE), obj) for obj in (make(crd), templated)] == [True, False]


def test_marks_to_stay():
    kept = make(SECRET, annotations={"helm.sh/resource-policy": " Keep"})
    assert [spares(make(kind), kept) for kind in (FLUX, RELEASE, ARGO)] == [False, True, True]
    assert keep_mark({}, {"argocd.argoproj.io/sync-options": "Validate=false, Delete=false"})
    assert keep_mark({"kustomize.toolkit.fluxcd.io/prune": "disabled"}, {})
    assert not keep_mark({}, {"argocd.argoproj.io/sync-options": "Validate=false"})
