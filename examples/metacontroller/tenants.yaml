apiVersion: metacontroller.k8s.io/v1alpha1
kind: DecoratorController
metadata:
  name: tenants
  labels:
    example.com/example: tenants
spec:
  resources:
    - apiVersion: v1
      resource: namespaces
      labelSelector:
        matchExpressions:
          - {key: example.com/size, operator: Exists}
  attachments:
    - apiVersion: v1
      resource: resourcequotas
      updateStrategy:
        method: InPlace
  hooks:
    sync:
      webhook:
        url: http://127.0.0.1:8001/sync
    finalize:
      webhook:
        url: http://127.0.0.1:8001/finalize
