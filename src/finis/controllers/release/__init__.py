"""Releasing the finalizers of an object's children when that object is deleted."""

from finis.controllers.release._arangodb import ARANGODB
from finis.controllers.release._loop import loop
from finis.controllers.release._rule import Release

__all__ = ["ARANGODB", "Release", "loop"]
