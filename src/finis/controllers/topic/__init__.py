"""The Topic controller: a Google Pub/Sub topic, and a publisher for it, for each Topic object."""

from finis.controllers.topic._controller import controller
from finis.controllers.topic._google import Endpoints
from finis.controllers.topic._resource import Topic
from finis.controllers.topic._settings import Settings

__all__ = ["Endpoints", "Settings", "Topic", "controller"]
