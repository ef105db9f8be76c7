"""The commands. Each is `command` in the module of its name, imported only when it is run."""

HELP_FLAGS = ("-h", "--help")

_SECTIONS = {
    "Deleting": {
        "delete": "Delete objects in a safe order, and wait until they are gone",
        "uninstall": "Uninstall a Helm release, and let its cleanups finish first",
        "why": "Say what keeps an object from being deleted, and how to fix it",
        "stuck": "List the deletions that are stuck, grouped by root cause",
        "sweep": "Remove stale finalizers, with a plan and a journal",
        "restore": "Put back the finalizers that a sweep removed",
    },
    "Preventing trouble": {
        "audit": "Find what would hang or leak if it were deleted today",
        "protect": "Have the API server refuse to delete objects",
        "unprotect": "Let protected objects be deleted again",
    },
    "Controllers": {
        "run": "Run the controllers in a Python file or module",
        "release": "Release children's finalizers when their parent is deleted",
        "metacontroller": "Run Metacontroller's hooks",
        "topic": "Run the Pub/Sub Topic controller",
        "manifests": "Print a controller's CRDs, RBAC and Deployment",
        "orphans": "List, clean up or forget what went without its cleanup",
        "retire": "Take a controller's finalizers off before uninstalling it",
    },
    "Getting started": {
        "demo": "Watch a deletion wait, get stuck and finish, on a local control plane",
        "plane": "Start or stop a local control plane",
        "completion": "Print the completion script for bash, zsh or fish",
    },
}

COMMANDS = {name: text for section in _SECTIONS.values() for name, text in section.items()}


def overview() -> str:
    """The text of `finis --help`."""
    lines = [
        "Usage: finis COMMAND [ARGS]...",
        "",
        "  Kubernetes deletions that finish, and operators that clean up before they let go.",
    ]
    for title, section in _SECTIONS.items():
        lines += ["", f"{title}:", *(f"  {name:<16}{text}" for name, text in section.items())]
    lines += [
        "",
        "Options:",
        "  --version       Show the version and exit",
        "  -h, --help      Show this message and exit",
        "",
        "--kubeconfig, --context, -n and --as work as in kubectl, before or after COMMAND.",
        "'finis COMMAND --help' lists a command's own options.",
        "",
    ]
    return "\n".join(lines)
