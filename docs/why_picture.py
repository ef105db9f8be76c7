"""Draw docs/why.svg: what `finis why` prints for a stuck namespace on a local control plane."""

import io
import os
import re
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console

import finis.sync
from finis._diagnosis.layout import Span, explain
from finis.cli.report import draw
from finis.kinds import Namespace
from finis.testing import ControlPlane

CRD = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: buckets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Bucket, plural: buckets}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
BUCKET = """---
apiVersion: example.com/v1
kind: Bucket
metadata: {name: backups-%02d, namespace: shop, finalizers: [example.com/empty-bucket]}
spec: {}
status: {conditions: [{type: Ready, status: "False", reason: Emptying, message: files remain}]}
"""
LEASE = """---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: leader, namespace: default}
spec: {holderIdentity: bucket-operator-0_1, leaseDurationSeconds: 1, renewTime: "%s"}
"""


def picture(plane: ControlPlane) -> str:
    plane.kubectl("create", "namespace", "shop")
    plane.kubectl("create", "-f", "-", input=CRD)
    plane.kubectl("wait", "--for=condition=Established", "crd/buckets.example.com")
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    traces = "".join(BUCKET % number for number in range(1, 13)) + LEASE % now
    plane.kubectl("create", "--field-manager=bucket-operator", "-f", "-", input=traces)
    plane.kubectl("delete", "namespace", "shop", "--wait=false")
    plane.kubectl("wait", "--for=condition=NamespaceFinalizersRemaining", "--timeout=5m", "ns/shop")
    # Found as a user's would be: a kubeconfig that is named would show in the remedies.
    os.environ["KUBECONFIG"] = str(plane.kubeconfig)
    with finis.sync.connect(on_warning=lambda text: None) as kube:
        diagnosis = kube.why(Namespace, "shop")
    console = Console(file=io.StringIO(), record=True, width=96, force_terminal=True)
    draw(console, [[Span("$ finis why namespace/shop")], *explain(diagnosis)])
    # Without its web fonts, the picture fetches nothing when it is shown.
    return re.sub(r"\s*@font-face \{.*?\}", "", console.export_svg(title=""), flags=re.DOTALL)


if __name__ == "__main__":
    with ControlPlane() as plane:
        Path(__file__).with_name("why.svg").write_text(picture(plane), encoding="utf-8")
