"""Hold every ConfigMap of a namespace with the official client, listed in pages of 500."""

import os
import signal

from kubernetes import client, config

config.load_kube_config(os.environ["KUBECONFIG"])
api, cache, more = client.CoreV1Api(), {}, None
while True:
    page = api.list_namespaced_config_map(os.environ["NAMESPACE"], limit=500, _continue=more)
    cache.update((item.metadata.name, item) for item in page.items)
    if not (more := page.metadata._continue):
        break
print("cached", len(cache), flush=True)
signal.pause()
