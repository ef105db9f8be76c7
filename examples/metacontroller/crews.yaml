apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: crews.example.com
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Crew, plural: crews}
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [size, image]
              properties:
                size: {type: integer, minimum: 0}
                image: {type: string}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
---
apiVersion: metacontroller.k8s.io/v1alpha1
kind: CompositeController
metadata:
  name: crews
  labels:
    example.com/example: crews
spec:
  generateSelector: true
  parentResource:
    apiVersion: example.com/v1
    resource: crews
    revisionHistory:
      fieldPaths: [spec.image]
  childResources:
    - apiVersion: v1
      resource: pods
      updateStrategy:
        method: RollingRecreate
        statusChecks:
          conditions:
            - {type: Ready, status: "True"}
  hooks:
    sync:
      webhook:
        url: http://127.0.0.1:8002/sync
