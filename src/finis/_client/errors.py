"""The errors of the client that are not the API server's."""

from finis._base.errors import Error


class ExecFailed(Error):
    """A command in a container ended with an exit code other than 0.

    It has `returncode`, `stdout` and `stderr`. The message quotes neither the output nor the
    arguments, which may hold passwords, since a handler's error ends up in an Event.
    """

    def __init__(self, message: str, returncode: int, stdout: bytes, stderr: bytes) -> None:
        super().__init__(message)
        self.returncode, self.stdout, self.stderr = returncode, stdout, stderr
