"""Objects to sweep, made and read without finis's client."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support import get

OLD = "old.example.com/cleanup"
OTHER = "other.example.com/hold"


class Scene:
    def __init__(self, plane, namespace):
        self.plane = plane
        self.namespace = namespace

    def path(self, name="", plural="configmaps", api="/api/v1"):
        return f"{api}/namespaces/{self.namespace}/{plural}/{name}".rstrip("/")

    def add(self, name, *finalizers, plural="configmaps", deleting=False, body=None, **metadata):
        manifest = {"metadata": {"name": name, "finalizers": finalizers, **metadata}}
        made = self.plane.request("POST", self.path("", plural), manifest | (body or {}))
        if deleting:
            self.delete(name, plural)
        return made

    def add_many(self, number, *finalizers):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda i: self.add(f"many-{i}", *finalizers), range(number)))

    def delete(self, name, plural="configmaps"):
        self.plane.request("DELETE", self.path(name, plural))

    def set(self, name, *finalizers, plural="configmaps"):
        self.plane.request(
            "PATCH", self.path(name, plural), {"metadata": {"finalizers": finalizers}}
        )

    def held(self, name, plural="configmaps"):
        """The object's finalizers, or None if it is gone."""
        return finalizers_at(self.plane, self.path(name, plural))

    def all_held(self):
        items = self.plane.request("GET", self.path())["items"]
        return {
            item["metadata"]["name"]: item["metadata"].get("finalizers", [])
            for item in items
            if item["metadata"]["name"] != "kube-root-ca.crt"
        }

    def events(self, reason):
        items = self.plane.request("GET", self.path("", "events"))["items"]
        return [(e["involvedObject"]["name"], e["message"]) for e in items if e["reason"] == reason]


def finalizers_at(plane, path):
    found = get(plane, path)
    return found and found["metadata"].get("finalizers", [])


def owned_by(owner, **flags):
    name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
    return [
        {
            "apiVersion": owner["apiVersion"],
            "kind": owner["kind"],
            "name": name,
            "uid": uid,
            **flags,
        }
    ]


def entries(journal):
    return [json.loads(line) for line in journal.read_text().splitlines()]


def names(refs):
    return sorted(ref.get("object", ref)["name"] for ref in refs)
