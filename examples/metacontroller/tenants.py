"""The hooks of a DecoratorController: a quota for each namespace that names a size.

    kubectl apply -f tenants.yaml
    python tenants.py 8001
    kubectl label namespace shop example.com/size=small

Take the label off, and the finalize hook removes the quota and the annotation again.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PODS = {"small": "10", "large": "100"}


def sync(request):
    namespace = request["object"]["metadata"]
    pods = PODS.get(namespace["labels"]["example.com/size"], PODS["small"])
    quota = {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": "tenant", "namespace": namespace["name"]},
        "spec": {"hard": {"pods": pods}},
    }
    return {"attachments": [quota], "annotations": {"example.com/pods": pods}}


def finalize(request):
    # Ask for no attachments, and let go only once a request shows that none is left.
    left = request["attachments"]["ResourceQuota.v1"]
    return {"attachments": [], "annotations": {"example.com/pods": None}, "finalized": not left}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = finalize(request) if request["finalizing"] else sync(request)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    print(f"listening on port {server.server_port}", flush=True)
    server.serve_forever()
