"""A Topic's life: record the topic, create it and publish to it; at the end, delete it."""

from __future__ import annotations

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from weakref import WeakValueDictionary

import finis
from finis.controllers.topic._credentials import google
from finis.controllers.topic._directory import Directory
from finis.controllers.topic._google import Access, Google
from finis.controllers.topic._manifests import Workloads
from finis.controllers.topic._neighbours import other_user, wait_for_creation
from finis.controllers.topic._publisher import KnativeService, reconcile_publisher
from finis.controllers.topic._pubsub import TIMED_OUT, Action, PubSubError, TopicName, new_session
from finis.controllers.topic._resource import SecretKey, Topic, TopicObject
from finis.controllers.topic._settings import Settings
from finis.controllers.topic._status import TOPIC_EXISTS, conditions, find, mark, report, truth
from finis.kinds import Deployment, Job, Pod, Secret, Service

# How long after its time ran out a create is taken to be still under way at Google.
_LATE_CREATE_SECONDS = 60


def controller(settings: Settings) -> finis.Controller:
    """The Topic controller, for `finis.run` or `finis.serve`.

    Its start raises `ConfigError` if it needs google-auth and that is not installed.

        finis.run(controller(Settings(publisher_image="registry.example/finis:1")))
    """
    topics = _Topics(settings)
    return finis.Controller(
        "topic",
        Topic,
        reconcile=topics.reconcile,
        owns=[Job, Deployment, Service, KnativeService],
        reads=[Secret],
        finalizers=[
            finis.Finalizer("pubsub.cloud.run/topic-cleanup", topics.cleanup, needed=_creates)
        ],
        replaces=["cloud-run-events-pubsub-topic-controller"],
        lifespan=topics.lifespan,
        after_pass=report,
        rules=[{"kind": Pod, "verbs": ["list"]}],
    )


def _creates(topic: TopicObject) -> bool:
    return topic.spec.propagation_policy != "NoCreateNoDelete"


def _deletes(topic: TopicObject) -> bool:
    return topic.spec.propagation_policy == "CreateDelete"


class _Topics:
    _google: Google
    _directory: Directory

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._in_jobs = settings.ops == "jobs"
        # Several Topics may name one topic: none may find it while another is about to delete it.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._creating_until: dict[TopicName, float] = {}

    @asynccontextmanager
    async def lifespan(self, kube: finis.Client) -> AsyncIterator[None]:
        settings = self._settings
        calls_google = not self._in_jobs or settings.allow_delete_in_process
        if calls_google and not settings.endpoints.emulator_host:
            google()  # A missing extra fails the start, rather than every Topic.
        async with new_session() as session, aclosing(Directory(kube)) as self._directory:
            self._google = Google(session, settings.endpoints)
            yield

    async def reconcile(self, topic: TopicObject, ctx: finis.Context) -> None:
        self._directory.note(topic)
        with conditions(ctx):
            with _failing_as("CreateFailed" if _creates(topic) else "VerifyFailed", ctx):
                workloads = await self._ensure_topic(topic, ctx)
            mark(ctx, TOPIC_EXISTS, True)
            reconcile_publisher(workloads, ctx)

    async def cleanup(self, topic: TopicObject, ctx: finis.Context) -> finis.Done:
        # With no id recorded, nothing was created.
        if _deletes(topic) and ctx.status.get("topicId"):
            with conditions(ctx), _failing_as("DeleteFailed", ctx, _way_out(topic)):
                await self._delete_topic(topic, ctx)
        return finis.DONE

    async def _ensure_topic(self, topic: TopicObject, ctx: finis.Context) -> Workloads:
        action: Action = "create" if _creates(topic) else "exists"
        # Only at first: a routine check must not make a ready Topic unready while it runs.
        if truth(find(ctx.status, TOPIC_EXISTS)) is None:
            mark(ctx, TOPIC_EXISTS, None, "Creating" if _creates(topic) else "Verifying")

        secret = self._secret(topic, ctx, metadata_only=self._in_jobs)
        if secret and _deletes(topic):
            # Deleting the namespace would take the key before cleanup could use it.
            ctx.hold(Secret, secret.name)
            # The hold is a new version of it, which would make a Job that has just begun outdated.
            secret = self._secret(topic, ctx, metadata_only=self._in_jobs)
        access = None if self._in_jobs else self._access(topic, secret)

        # Stored before the topic can exist, so that cleanup knows of it whenever we are killed.
        name = self._name(topic, access)
        ctx.status.update(topicId=name.id, projectId=name.project)
        ctx.save_status()

        workloads = Workloads(self._settings, topic, name, secret)
        if access:
            ctx.recheck(self._settings.verify_every)
            async with self._turn(name):
                with self._noting_timeout(name):
                    await access.pubsub.perform(action, name)
        else:
            ctx.job("topic", workloads.job(action), every=self._settings.verify_every)
        return workloads

    async def _delete_topic(self, topic: TopicObject, ctx: finis.Context) -> None:
        # Never the key's project: the key may have been replaced since the topic was made.
        name = self._name(topic, None)
        if find(ctx.status, TOPIC_EXISTS).get("reason") != "DeleteFailed":
            mark(ctx, TOPIC_EXISTS, None, "Deleting")
        await wait_for_creation(topic, ctx.kube)
        async with self._turn(name):
            namers = [t for t in await self._directory.naming(name.id, topic) if t.uid != topic.uid]
            if other := other_user(name, namers, self._settings.project, _way_out(topic)):
                ctx.event("DeleteSkipped", f"{name} is left in place, since {other} names it")
                return
            if not (self._in_jobs and self._deleted_by_job(topic, name, ctx)):
                secret = self._secret(topic, ctx, metadata_only=False)
                await self._access(topic, secret).pubsub.perform("delete", name)
        if (left := self._creating_until.get(name, 0) - time.monotonic()) > 0:
            raise finis.Wait(f"a request to create {name} timed out, and may still land", left)
        self._creating_until.pop(name, None)
        mark(ctx, TOPIC_EXISTS, False, "Deleted", f"{name} is deleted")
        del ctx.status["topicId"]

    def _deleted_by_job(self, topic: TopicObject, name: TopicName, ctx: finis.Context) -> bool:
        """False where no Job can run, and the controller may step in."""
        secret = self._secret(topic, ctx, metadata_only=True)
        try:
            ctx.job("delete", Workloads(self._settings, topic, name, secret).job("delete"))
        except finis.NamespaceTerminating:
            if self._settings.allow_delete_in_process:
                return False
            raise finis.Blocked(
                f"namespace {topic.namespace} is terminating and takes no Job to delete {name}: "
                "run the controller with --allow-delete-in-process"
            ) from None
        return True

    def _name(self, topic: TopicObject, access: Access | None) -> TopicName:
        """The topic as recorded. Until then, as the spec, the settings or the key have it."""
        spec, recorded = topic.spec, topic.status
        project = recorded.get("projectId") or spec.project or self._settings.project
        if not (project := project or (access and access.project)):
            raise finis.Blocked(
                "the topic's project is unknown: run the controller with --project, "
                "or make the Topic anew with spec.project"
            )
        return TopicName(project, recorded.get("topicId") or spec.topic)

    def _secret(
        self, topic: TopicObject, ctx: finis.Context, *, metadata_only: bool
    ) -> finis.Object | None:
        """The key's Secret, or None where the Topic goes without a key."""
        if self._settings.endpoints.emulator_host:
            return None
        wanted = topic.spec.secret
        secret = ctx.get(Secret, wanted.name, metadata_only=metadata_only)
        # A Topic that names a Secret of its own never falls back: that would hide a typo.
        if secret or (self._settings.allow_own_identity and wanted == SecretKey()):
            return secret
        raise finis.Blocked(
            f"Secret {topic.namespace}/{wanted.name} does not exist: create it with a "
            f"service-account key under {wanted.key}, or name another in spec.secret"
        )

    def _access(self, topic: TopicObject, secret: finis.Object | None) -> Access:
        if secret is None:
            return self._google.without_key()
        wanted = topic.spec.secret
        source = f"{wanted.key} in {secret}"
        if not (content := secret.get("data", {}).get(wanted.key)):
            raise finis.Blocked(f"there is no {source}: put a service-account key there")
        return self._google.with_key(base64.b64decode(content), source)

    def _turn(self, name: TopicName) -> asyncio.Lock:
        # By id alone, since a project has two names.
        return self._turns.setdefault(name.id, asyncio.Lock())

    @contextmanager
    def _noting_timeout(self, name: TopicName) -> Iterator[None]:
        """Pub/Sub cannot cancel a request, so the topic is deleted once more after it."""
        try:
            yield
        except PubSubError as error:
            if error.status == TIMED_OUT:
                self._creating_until[name] = time.monotonic() + _LATE_CREATE_SECONDS
            raise


@contextmanager
def _failing_as(reason: str, ctx: finis.Context, advice: str = "") -> Iterator[None]:
    """Show a failure in TopicExists, and tell one that passes from one that needs a person."""
    try:
        yield
    except finis.Wait:
        raise
    except finis.Error as error:
        message = f"{str(error).rstrip('.')}{advice}"
        mark(ctx, TOPIC_EXISTS, False, reason, message)
        refused = isinstance(error, PubSubError) and not error.passing
        if refused or isinstance(error, finis.Blocked | finis.ConfigError | finis.InputError):
            raise finis.Blocked(message) from error
        raise


def _way_out(topic: TopicObject) -> str:
    patch = '{"spec":{"propagationPolicy":"CreateNoDelete"}}'
    return (
        ". To let the Topic go and leave the Pub/Sub topic behind, switch to CreateNoDelete: "
        f"kubectl -n {topic.namespace} patch topics.pubsub.cloud.run {topic.name} "
        f"--type merge -p '{patch}'"
    )
