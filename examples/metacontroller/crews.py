"""The hook of a CompositeController: a Crew is a set of numbered Pods.

    kubectl apply -f crews.yaml
    python crews.py 8002

A new image replaces the Pods one at a time, each once the last is Ready. The hook knows nothing of
that: it is asked about the old Crew and the new one, and only says what each should have.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def sync(request):
    crew = request["parent"]
    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": f"{crew['metadata']['name']}-{number}"},
            "spec": {"containers": [{"name": "main", "image": crew["spec"]["image"]}]},
        }
        for number in range(crew["spec"]["size"])
    ]
    ready = sum(map(is_ready, request["children"]["Pod.v1"].values()))
    return {"children": pods, "status": {"ready": ready}}


def is_ready(pod):
    conditions = pod["status"].get("conditions", [])
    return any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        reply = sync(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    print(f"listening on port {server.server_port}", flush=True)
    server.serve_forever()
