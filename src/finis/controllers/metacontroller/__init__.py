"""Metacontroller's API: controllers written as webhooks, in any language."""

from finis.controllers.metacontroller._crds import crds
from finis.controllers.metacontroller._supervisor import metacontroller

__all__ = ["crds", "metacontroller"]
