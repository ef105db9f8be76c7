"""What the tests share. CONTRIBUTING.md describes it."""

from finis.testing import eventually, until
from tests.support.cluster import (
    crd_name,
    create,
    drop_version,
    get,
    grant,
    install_crd,
    new_namespace,
    path_of,
    rule,
    unique,
    user_with_role,
)
from tests.support.command import ROOT, Background, run_finis, start_finis, start_python

__all__ = [
    "ROOT",
    "Background",
    "crd_name",
    "create",
    "drop_version",
    "eventually",
    "get",
    "grant",
    "install_crd",
    "new_namespace",
    "path_of",
    "rule",
    "run_finis",
    "start_finis",
    "start_python",
    "unique",
    "until",
    "user_with_role",
]
