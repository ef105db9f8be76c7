"""What else has a say before a topic is deleted."""

from __future__ import annotations

from collections.abc import Iterable

import finis
from finis.controllers.topic._manifests import TOPIC_LABEL, job_label
from finis.controllers.topic._pubsub import TopicName
from finis.controllers.topic._resource import TopicObject
from finis.controllers.topic._status import find, truth
from finis.kinds import Job, Pod


async def wait_for_creation(topic: TopicObject, kube: finis.Client) -> None:
    """Raise `Wait` while a create Job could still bring the topic back after its deletion.

    The runtime has waited for its own. This finds one that is orphaned or an earlier
    controller's, by label; and its Pods too, which outlive a deleted Job. Jobs come first: one
    that is gone or has ended starts no more Pods.
    """
    selector = {TOPIC_LABEL: job_label(topic.name, "create")}
    for job in await kube.list(Job, namespace=topic.namespace, selector=selector):
        if not any(truth(find(job.status, end)) for end in ("Complete", "Failed")):
            raise finis.Wait(f"{job} could still create the topic; it must end first", seconds=2)
    for pod in await kube.list(Pod, namespace=topic.namespace, selector=selector):
        if pod.status.get("phase") not in ("Succeeded", "Failed"):
            raise finis.Wait(f"{pod} could still create the topic; it must end first", seconds=2)


def other_user(
    name: TopicName, namers: Iterable[TopicObject], default_project: str | None, way_out: str
) -> TopicObject | None:
    """The live Topic, of those that name the same id, to which the topic can be left.

    Raises `Wait` while one may need the topic but cannot be relied on to delete it.
    """
    doubts = []
    for other in namers:
        # Not `other.spec`: one malformed Topic must not hold up every deletion.
        spec, status = other.get("spec") or {}, other.status
        project = status.get("projectId") or spec.get("project") or default_project
        if other.deleting or not _may_be_one(project, name.project):
            continue
        if not status:
            doubts.append(f"{other} is new, and may name the same topic")
        elif not (status.get("topicId") and project):
            # Its key may name this project. And were it deleted before it has recorded the topic,
            # it would leave behind what we left to it.
            doubts.append(f"{other} may name the same topic, and has yet to show its project")
        elif project != name.project:
            doubts.append(f"{other} names the same id in project {project}, which may be this one")
        else:
            return other
    if doubts:
        raise finis.Wait(f"{min(doubts)}{way_out}", seconds=3)
    return None


def _may_be_one(project: object, other: str) -> bool:
    """A project has an id and a number. Pub/Sub takes either, and does not say which are a pair."""
    return project in (None, other) or str(project).isdecimal() != other.isdecimal()
