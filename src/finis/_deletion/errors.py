"""The error of a delete that ran out of time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from finis._base.errors import Error

if TYPE_CHECKING:  # `finis --help` comes through here.
    from finis._base.objects import Object
    from finis._diagnosis.result import Diagnosis


class Stuck(Error):
    """A delete timed out with something still there.

    `diagnoses` has an entry for each object that remains. `diagnosis` is the first of them, and
    `last` the final state seen of that object.
    """

    def __init__(self, message: str, diagnoses: Sequence[Diagnosis], last: Object) -> None:
        super().__init__(message)
        self.diagnoses = tuple(diagnoses)
        self.diagnosis = self.diagnoses[0]
        self.last = last
