from tests.release.life import a_databases_life
from tests.support import ROOT, install_crd, start_finis


def test_a_database_takes_its_held_members_along(control_plane, namespace, kubeconfig):
    install_crd(control_plane, "example.com/v1", "Database")
    with start_finis("run", ROOT / "examples/release.py", "-n", namespace, kubeconfig=kubeconfig):
        a_databases_life(control_plane, namespace)
