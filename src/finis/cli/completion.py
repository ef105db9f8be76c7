"""`finis completion`."""

import click

from finis.cli.root import COMPLETE_VARIABLE, root


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shell: str) -> None:
    """Print the completion script for a shell.

    It completes commands and options, and types, names and namespaces from the cluster.

    \b
    bash, in ~/.bashrc:   source <(finis completion bash)
    zsh, in ~/.zshrc:     source <(finis completion zsh)
    fish, in config.fish: finis completion fish | source
    """
    from click.shell_completion import shell_complete

    shell_complete(root, {}, "finis", COMPLETE_VARIABLE, f"{shell}_source")
