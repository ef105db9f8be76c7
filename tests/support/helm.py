"""helm, installed from conda-forge on first use."""

from tests.support.conda import installed


def helm_binary(major=3):
    """The path of a helm of that major version. Its folder holds nothing else, so it suits PATH."""
    return installed(f"kubernetes-helm {major}.*", "bin/helm", f"helm-{major}/helm")
