"""The children that every operator makes for a Thing, so that all of them do the same job."""

import os

REALISTIC = bool(os.environ.get("REALISTIC"))
COLLECTIONS = {
    "ConfigMap": "api/v1/namespaces/{}/configmaps",
    "Deployment": "apis/apps/v1/namespaces/{}/deployments",
    "Service": "api/v1/namespaces/{}/services",
    "Secret": "api/v1/namespaces/{}/secrets",
}
KINDS = ["Deployment", "Service", "Secret"] if REALISTIC else ["ConfigMap"]


def children(name, uid, spec):
    def child(api_version, kind, **body):
        return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **body}

    if not REALISTIC:
        return [child("v1", "ConfigMap", data={"file": uid})]
    labels = {"app": name}
    env = [{"name": key, "value": value} for key, value in spec["settings"].items()]
    pod = {"containers": [{"name": "app", "image": "example.com/app:1.0", "env": env}]}
    template = {"metadata": {"labels": labels}, "spec": pod}
    # No Pods and no address: the test's cluster has neither nodes nor that many addresses.
    deployment = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
    service = {"clusterIP": "None", "selector": labels, "ports": [{"port": 80}]}
    return [
        child("apps/v1", "Deployment", spec=deployment),
        child("v1", "Service", spec=service),
        child("v1", "Secret", data={"token": uid.replace("-", "")}),
    ]
