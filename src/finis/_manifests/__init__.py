"""CRDs, RBAC and a workload, made without a cluster."""
