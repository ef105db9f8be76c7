"""Hold every ConfigMap of a namespace with the official client: one list, or --paged by 500."""

import os
import signal
import sys

from kubernetes import client, config

config.load_kube_config(os.environ["KUBECONFIG"])
api, cache, more = client.CoreV1Api(), {}, None
limit = 500 if "--paged" in sys.argv else None
while True:
    page = api.list_namespaced_config_map(os.environ["NAMESPACE"], limit=limit, _continue=more)
    cache.update((item.metadata.name, item) for item in page.items)
    if not (more := page.metadata._continue):
        break
print("cached", len(cache), flush=True)
signal.pause()
