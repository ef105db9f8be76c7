"""A Metacontroller with a namespace, hooks and controller objects of one test's own."""

import asyncio
import threading
import time
from contextlib import suppress

import finis
from finis.controllers.metacontroller import metacontroller
from tests.support import eventually, get, unique

API = "metacontroller.k8s.io/v1alpha1"
GROUP = "meta.test"
RECORD = "metacontroller.k8s.io/last-applied-configuration"
DECORATED_BY = "metacontroller.k8s.io/decorator-controller"

# Kind: its apiVersion, its plural, and whether it is namespaced.
TYPES = {
    "ConfigMap": ("v1", "configmaps", True),
    "Secret": ("v1", "secrets", True),
    "Service": ("v1", "services", True),
    "Pod": ("v1", "pods", True),
    "PodTemplate": ("v1", "podtemplates", True),
    "ServiceAccount": ("v1", "serviceaccounts", True),
    "StatefulSet": ("apps/v1", "statefulsets", True),
    "Namespace": ("v1", "namespaces", False),
    "Widget": (f"{GROUP}/v1", "widgets", True),
    "Part": (f"{GROUP}/v1", "parts", True),
    "Plain": (f"{GROUP}/v1", "plains", True),
    "Typed": (f"{GROUP}/v1", "typeds", True),
    "Globe": (f"{GROUP}/v1", "globes", False),
    "ControllerRevision": (API, "controllerrevisions", True),
    "DecoratorController": (API, "decoratorcontrollers", False),
    "CompositeController": (API, "compositecontrollers", False),
}


def rule(kind, method=None, **fields):
    api_version, plural, _ = TYPES[kind]
    strategy = {"updateStrategy": {"method": method}} if method else {}
    return {"apiVersion": api_version, "resource": plural, **strategy, **fields}


def manifest(kind, name, metadata=None, **fields):
    head = {"apiVersion": TYPES[kind][0], "kind": kind}
    return {**head, "metadata": {"name": name, **(metadata or {})}, **fields}


def config_map(name, metadata=None, **data):
    return manifest("ConfigMap", name, metadata, data=data)


def reference(parent):
    return {
        "apiVersion": parent["apiVersion"],
        "kind": parent["kind"],
        "name": parent["metadata"]["name"],
        "uid": uid(parent),
        "controller": True,
        "blockOwnerDeletion": True,
    }


def uid(obj):
    return obj and obj["metadata"]["uid"]


def finalizer(controller):
    return f"metacontroller.io/{controller['kind'].lower()}-{controller['metadata']['name']}"


def _is_change(request):
    body = request.json if request.verb == "create" and request.resource == "secrets" else {}
    name = request.name or body.get("metadata", {}).get("name") or ""
    ours = request.resource in ("events", "leases") or name.startswith("finis-")
    return not ours and "dryRun" not in request.query


class Rig:
    def __init__(self, plane, namespace, proxy, hooks):
        self.plane, self.namespace, self.proxy, self.hooks = plane, namespace, proxy, hooks
        self.hook = hooks.hook
        # Other tests leave objects on the same plane.
        self.mine = {"case": namespace}
        self.selector = f"case={namespace}"
        self._stop = None

    def start(self, namespace=None, kubeconfig=None, **options):
        loop = metacontroller(**{"selector": self.selector, "discovery_interval": 1, **options})
        events = asyncio.new_event_loop()
        kubeconfig = kubeconfig or self.proxy.kubeconfig
        serving = finis.serve(loop, kubeconfig=kubeconfig, namespace=namespace, lease=False)
        task = events.create_task(serving)

        def run():
            with suppress(asyncio.CancelledError):
                events.run_until_complete(task)

        def stop():
            events.call_soon_threadsafe(task.cancel)
            thread.join()
            events.run_until_complete(events.shutdown_asyncgens())
            events.close()

        thread = threading.Thread(target=run)
        thread.start()
        self._stop = stop

    def stop(self):
        if self._stop:
            self._stop()
        self._stop = None

    def close(self):
        self.stop()
        for kind in ("DecoratorController", "CompositeController"):
            for left in self.list(kind, selector=self.selector):
                self.patch(left, {"metadata": {"finalizers": None}})
                if self.read(left):
                    self.delete(left)

    def parents(self, kind="Widget", labels=None, **fields):
        selector = {"matchLabels": {**self.mine, **(labels or {})}}
        return rule(kind, **{"labelSelector": selector, **fields})

    def decorator(self, *attachments, resources=None, name=None, **spec):
        spec = {"resources": resources or [self.parents()], "attachments": attachments, **spec}
        return self._controller("DecoratorController", name, spec)

    def composite(self, *children, parent=None, name=None, **spec):
        spec = {"parentResource": parent or self.parents(), "childResources": children, **spec}
        return self._controller("CompositeController", name, {"generateSelector": True, **spec})

    def parent(self, name="p", kind="Widget", metadata=None, **fields):
        metadata = metadata or {}
        labels = {**self.mine, **metadata.get("labels", {})}
        return self.create(manifest(kind, name, {**metadata, "labels": labels}, **fields))

    def create(self, obj):
        path = self._path(obj["kind"], obj["metadata"].get("namespace"))
        return self.plane.request("POST", path, obj)

    def get(self, kind, name, namespace=None):
        return get(self.plane, f"{self._path(kind, namespace)}/{name}")

    def wait(self, kind, name, namespace=None):
        return eventually(lambda: self.get(kind, name, namespace), f"{kind} {name}")

    def list(self, kind, selector=""):
        return self.plane.request("GET", f"{self._path(kind)}?labelSelector={selector}")["items"]

    def read(self, obj):
        return get(self.plane, self._path_of(obj))

    def field(self, obj, *steps):
        value = self.read(obj)
        for step in steps:
            value = (value or {}).get(step)
        return value

    def finalizers(self, obj):
        return self.field(obj, "metadata", "finalizers") or []

    def patch(self, obj, patch, subresource=""):
        return self.plane.request("PATCH", self._path_of(obj) + subresource, patch)

    def delete(self, obj, policy="Background"):
        self.plane.request("DELETE", f"{self._path_of(obj)}?propagationPolicy={policy}")

    def events(self, obj, reason=None):
        namespace = obj["metadata"].get("namespace", "default")
        path = f"/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.uid={uid(obj)}"
        events = self.plane.request("GET", path)["items"]
        return [event for event in events if reason in (None, event["reason"])]

    def event(self, obj, reason, text=""):
        def found():
            said = self.events(obj, reason)
            matching = [event for event in said if text in event["message"]]
            assert matching, [event["message"] for event in said]
            return matching[-1]

        return eventually(found, f"the Event {reason} with {text!r}")

    def writes(self, **match):
        """Our writes that could change something, Events and finis's own records aside."""
        requests = self.proxy.requests(verb="write", **match)
        return [r for r in requests if _is_change(r)]

    def poke(self, parent, hook="sync"):
        """Have a whole pass run over the parent as things are now. Returns its call."""

        def conflicts():
            writes = self.writes(name=parent["metadata"]["name"], resource=TYPES[parent["kind"]][1])
            return sum(request.status == 409 for request in writes)

        def undisturbed():
            before = conflicts()
            self._wake(parent, hook)
            # The second pass cannot start before the first has ended. But the patch that wakes it
            # can land under the first, which then loses its write to the parent and ends early.
            call = self._wake(parent, hook)
            return conflicts() == before and call

        return eventually(undisturbed, "a pass that loses no write")

    def rest(self, seconds=0.3):
        """Wait until no hook is called and nothing is written. A loop never gets there."""
        state = {}

        def quiet():
            counts = len(self.hooks.calls()), self.proxy.count(verb="write")
            since = state.setdefault(counts, time.monotonic())
            return time.monotonic() - since > seconds

        eventually(quiet, "the Metacontroller to come to rest", timeout=60)

    def _wake(self, parent, hook):
        token = unique("poke")
        self.patch(parent, {"metadata": {"annotations": {"poke": token}}})
        return eventually(
            lambda: [call for call in self.hooks.calls(hook) if token.encode() in call.text],
            "a pass",
        )[0]

    def _controller(self, kind, name, spec):
        hooks = {hook: spec.pop(hook) for hook in ("sync", "finalize", "customize") if hook in spec}
        for hook, given in hooks.items():
            is_spec = isinstance(given, dict) and "webhook" in given
            hooks[hook] = given if is_spec else self.hook(hook, given)
        spec = {"hooks": hooks, **spec} if hooks else spec
        return self.create(manifest(kind, name or unique("c"), {"labels": self.mine}, spec=spec))

    def _path(self, kind, namespace=None):
        api_version, plural, namespaced = TYPES[kind]
        prefix = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
        scope = f"/namespaces/{namespace or self.namespace}" if namespaced else ""
        return f"{prefix}{scope}/{plural}"

    def _path_of(self, obj):
        metadata = obj["metadata"]
        return f"{self._path(obj['kind'], metadata.get('namespace'))}/{metadata['name']}"
