"""Set up and inspect a cluster without finis's own client, so that it is not its own witness."""

import contextlib
import functools
import secrets

from finis._base.errors import ApiError
from finis._base.kind import Kind
from finis.testing import PlaneError, eventually

RBAC = "rbac.authorization.k8s.io"


def unique(prefix):
    return f"{prefix}-{secrets.token_hex(4)}"


def get(plane, path):
    """The object at `path` as a dict, or None."""
    try:
        return plane.request("GET", path)
    except ApiError as error:
        if error.code == 404:
            return None
        raise


def create(plane, manifest, namespace=None):
    """Create the object and return it as a dict."""
    return plane.request("POST", _collection(plane, manifest, namespace), manifest)


def path_of(plane, manifest, namespace=None):
    return f"{_collection(plane, manifest, namespace)}/{manifest['metadata']['name']}"


def new_namespace(plane, prefix="test"):
    """A namespace that accepts Pods. It is never deleted: that costs seconds of CPU."""
    name = unique(prefix)
    plane.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    eventually(lambda: get(plane, f"/api/v1/namespaces/{name}/serviceaccounts/default"))
    eventually(lambda: get(plane, f"/api/v1/namespaces/{name}/configmaps/kube-root-ca.crt"))
    return name


def install_crd(
    plane, api_version, kind, *, namespaced=True, status=True, schema=None, collected=False, **names
):
    """Apply a CRD, wait until it is served, and return its `Kind`.

    With `collected`, also wait until the garbage collector knows it, which takes a restart of the
    controller manager. Install all of a module's CRDs first, and ask for that on the last.
    """
    group, version = api_version.split("/")
    names = {"kind": kind, "plural": f"{kind.lower()}s", **names}
    schema = schema or {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
    }
    if status:
        served["subresources"] = {"status": {}}
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced" if namespaced else "Cluster",
            "names": names,
            "versions": [served],
        },
    }
    if group.endswith(".k8s.io"):
        crd["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved, for a test"}
    plane.request(
        "PATCH",
        f"{path_of(plane, crd)}?fieldManager=tests&force=true",
        crd,
        content_type="application/apply-patch+yaml",
    )
    eventually(lambda: _discovered(plane, group, version, names["plural"]), f"{kind} to be served")
    eventually(lambda: get(plane, f"/apis/{api_version}/{names['plural']}?limit=1"))
    if collected:
        _await_collector(plane, api_version, kind)
    return Kind(api_version, kind)


def rule(verbs, resources, group=""):
    """An RBAC rule: `rule("get list watch", "configmaps secrets")`."""
    return {"verbs": verbs.split(), "resources": resources.split(), "apiGroups": [group]}


def grant(plane, user, rules, namespace=None):
    """Bind a Role, or a ClusterRole without a namespace, and wait until it is in force."""
    kind = "Role" if namespace else "ClusterRole"
    head = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": (name := unique("role"))}}
    create(plane, {**head, "kind": kind, "rules": rules}, namespace)
    binding = {
        "roleRef": {"kind": kind, "name": name},
        "subjects": [{"kind": "User", "name": user}],
    }
    create(plane, {**head, "kind": f"{kind}Binding", **binding}, namespace)
    for first in rules[:1]:
        resource, _, subresource = first["resources"][0].partition("/")
        attributes = {
            "verb": first["verbs"][0],
            "group": first["apiGroups"][0],
            "resource": resource,
            "subresource": subresource,
            "name": first.get("resourceNames", [""])[0],
            "namespace": namespace or "",
        }
        review = {"spec": {"user": user, "resourceAttributes": attributes}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        eventually(lambda: plane.request("POST", path, review)["status"]["allowed"])  # noqa: B023


def user_with_role(plane, namespace, *rules):
    """The kubeconfig of a new user who has only these rules; everywhere if `namespace` is None."""
    user = unique("user")
    grant(plane, user, list(rules), namespace)
    return plane.user_kubeconfig(user, namespace=namespace or "default")


def aggregated_discovery(plane):
    accept = "application/json;g=apidiscovery.k8s.io;v={};as=APIGroupDiscoveryList"
    accept = ",".join(accept.format(version) for version in ("v2", "v2beta1"))
    return plane.request("GET", "/apis", accept=accept)["items"]


def _discovered(plane, group, version, plural):
    return any(
        resource["resource"] == plural
        for found in aggregated_discovery(plane)
        if found["metadata"]["name"] == group
        for served in found["versions"]
        if served["version"] == version
        for resource in served.get("resources", [])
    )


@functools.cache
def _await_collector(plane, api_version, kind):
    # An object whose owner does not exist is deleted as soon as the collector watches its kind.
    owner = {"apiVersion": "v1", "kind": "Namespace", "name": "absent", "uid": unique("absent")}
    metadata = {"name": unique("probe"), "ownerReferences": [owner]}
    probe = {"apiVersion": api_version, "kind": kind, "metadata": metadata}
    create(plane, probe, "default")
    path = path_of(plane, probe, "default")
    # A plane of another process cannot be restarted, which only means a longer wait.
    with contextlib.suppress(PlaneError):
        plane.restart_controller_manager()
    eventually(lambda: get(plane, path) is None, f"the collector to notice {kind}", timeout=150)


def _collection(plane, manifest, namespace):
    api_version = manifest["apiVersion"]
    prefix = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    resource = next(
        resource
        for resource in plane.request("GET", prefix)["resources"]
        if resource["kind"] == manifest["kind"] and "/" not in resource["name"]
    )
    if not resource["namespaced"]:
        return f"{prefix}/{resource['name']}"
    namespace = manifest["metadata"].get("namespace") or namespace
    assert namespace, f"a {manifest['kind']} needs a namespace"
    return f"{prefix}/namespaces/{namespace}/{resource['name']}"


def drop_version(plane, kind):
    """Have a CRD from `install_crd` serve v2 in place of its one version."""
    path = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{crd_name(kind)}"
    (old,) = get(plane, path)["spec"]["versions"]
    versions = [{**old, "served": False}, {**old, "name": "v2", "storage": False}]
    plane.request(
        "PATCH", path, {"spec": {"versions": versions}}, content_type="application/merge-patch+json"
    )
    eventually(lambda: _discovered(plane, kind.group, "v2", f"{kind.kind.lower()}s"))


def crd_name(kind):
    return f"{kind.kind.lower()}s.{kind.group}"
