"""What else has a say before a topic is deleted. All of it is read live, never from a cache."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

import finis
from finis.controllers.topic._manifests import TOPIC_LABEL, job_label
from finis.controllers.topic._pubsub import TopicName
from finis.controllers.topic._resource import Topic, TopicObject
from finis.controllers.topic._status import find, truth
from finis.kinds import Job, Pod

# After that, a Topic without a status is taken to be in a namespace that no controller serves.
_FIRST_PASS_WITHIN = timedelta(minutes=2)


async def wait_for_creation(topic: TopicObject, kube: finis.Client) -> None:
    """Raise `Wait` while a create Job could still bring the topic back after its deletion.

    By label, since the Job may be orphaned, or an earlier controller's; and its Pods too, which
    outlive a deleted Job. Jobs come first: one that is gone or has ended starts no more Pods.
    """
    selector = {TOPIC_LABEL: job_label(topic.name, "create")}
    for job in await kube.list(Job, namespace=topic.namespace, selector=selector):
        if not any(truth(find(job.status, end)) for end in ("Complete", "Failed")):
            raise finis.Wait(f"{job} could still create the topic; it must end first", seconds=2)
    for pod in await kube.list(Pod, namespace=topic.namespace, selector=selector):
        if pod.status.get("phase") not in ("Succeeded", "Failed"):
            raise finis.Wait(f"{pod} could still create the topic; it must end first", seconds=2)


async def other_user(
    topic: TopicObject, name: TopicName, default_project: str | None, kube: finis.Client
) -> TopicObject | None:
    """A live Topic that names the same Pub/Sub topic."""
    try:
        topics = await kube.list(Topic, all_namespaces=True)
    except finis.Forbidden:  # The controller is confined to one namespace.
        topics = await kube.list(Topic, namespace=topic.namespace)
    for other in topics:
        # Not `other.spec`: one malformed Topic must not hold up every deletion.
        spec, status = other.get("spec") or {}, other.status
        project = status.get("projectId") or spec.get("project") or default_project
        if other.deleting or (status.get("topicId") or spec.get("topic")) != name.id:
            continue
        if project in (None, name.project) and _awaits_first_pass(other):
            # Its key may name this project. And were it deleted before it has recorded the topic,
            # it would leave behind what we left to it.
            raise finis.Wait(f"{other} is new, and may name the same topic", seconds=1)
        if project == name.project:
            return other
    return None


def _awaits_first_pass(topic: TopicObject) -> bool:
    age = datetime.now(UTC) - topic.created if topic.created else _FIRST_PASS_WITHIN
    return not topic.status and age < _FIRST_PASS_WITHIN
