"""The related objects that a customize hook names, and the watches behind them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

import finis
from finis.controllers.metacontroller._definition import look_up
from finis.controllers.metacontroller._gojson import fingerprint
from finis.controllers.metacontroller._index import Index
from finis.controllers.metacontroller._messages import CustomizeReply, RelatedRule, RelatedSelector
from finis.controllers.metacontroller._record import without_server_fields
from finis.kinds import Namespace

_REMEMBERED_SECONDS = 20 * 60
_LISTING_SECONDS = 2


class Rule(NamedTuple):
    kind: finis.Kind
    labels: finis.Selector
    namespaces: finis.Selector
    namespace: str | None
    names: frozenset[str]

    def admits(self, obj: finis.Object) -> bool:
        """Every filter but the one on the namespace's labels."""
        return (
            self.namespace in (None, obj.namespace)
            and (not self.names or obj.name in self.names)
            and self.labels.matches(obj.labels)
        )


class _Answer(NamedTuple):
    parent: bytes
    expires: float
    rules: frozenset[Rule]


def rule_from(stated: RelatedRule, resource: finis.Resource, confined_to: str | None) -> Rule:
    """`confined_to` is the parent's namespace, where a v1 hook may not look beyond it."""
    selects = stated.label_selector is not None or stated.namespace_selector is not None
    by_namespace_labels = stated.namespace_selector is not None
    elsewhere = by_namespace_labels or stated.namespace not in (None, "", confined_to)
    problem = None
    if stated.names and selects:
        problem = "names cannot be combined with labelSelector or namespaceSelector"
    elif by_namespace_labels and stated.namespace:
        problem = "namespace cannot be combined with namespaceSelector"
    elif by_namespace_labels and not resource.namespaced:
        problem = "namespaceSelector does not apply to a cluster-scoped type"
    elif confined_to and resource.namespaced and elsewhere:
        problem = f"a v1 hook is confined to the namespace {confined_to}; use version v2"
    if problem:
        raise finis.InputError(f"the customize hook's rule for {resource.name}: {problem}")
    return Rule(
        resource.kind,
        _compiled(stated.label_selector),
        _compiled(stated.namespace_selector),
        (confined_to or stated.namespace or None) if resource.namespaced else None,
        frozenset(stated.names or ()),
    )


class Related:
    """For one controller. A kind is watched for as long as some parent has a rule for it."""

    def __init__(self, ctx: finis.LoopContext, *, confined: bool, all_namespaces: bool) -> None:
        self._ctx = ctx
        self._confined = confined
        self._all_namespaces = all_namespaces
        self._answers: dict[finis.Key, _Answer] = {}
        self._users: dict[Rule, set[finis.Key]] = {}
        self._index: Index[Rule] = Index()
        self._watches: dict[finis.Kind, finis.Watch] = {}
        self._rule_counts: dict[finis.Watch, int] = {}
        self._namespaces = finis.Watch(Namespace, self._namespace_changed, metadata_only=True)

    async def collect(
        self, parent: finis.Object, ask: Callable[[], Awaitable[CustomizeReply]]
    ) -> dict[finis.Kind, list[finis.Object]]:
        key = finis.Key.of(parent)
        state = fingerprint(parent.uid, parent.deleting, without_server_fields(parent.to_dict()))
        answer = self._answers.get(key)
        if answer is None or answer.parent != state or answer.expires < time.monotonic():
            rules = await self._rules(await ask(), parent)
            answer = _Answer(state, time.monotonic() + _REMEMBERED_SECONDS, rules)
            self._register(key, answer)
        for watch in {watch for rule in answer.rules for watch in self._needed_by(rule)}:
            await self._filled(watch)
        found: dict[finis.Kind, dict[str, finis.Object]] = {}
        for rule in answer.rules:
            found.setdefault(rule.kind, {}).update((obj.uid, obj) for obj in self._select(rule))
        return {kind: list(objects.values()) for kind, objects in found.items()}

    def forget(self, key: finis.Key) -> None:
        self._register(key, None)

    async def _rules(self, reply: CustomizeReply, parent: finis.Object) -> frozenset[Rule]:
        confined_to = parent.namespace if self._confined else None
        rules = []
        for stated in reply.related_resources or ():
            resource = await look_up(self._ctx.kube, stated.api_version, stated.resource)
            rules.append(rule_from(stated, resource, confined_to))
        return frozenset(rules)

    def _register(self, key: finis.Key, answer: _Answer | None) -> None:
        previous = self._answers.pop(key, None)
        old, new = (a.rules if a else frozenset() for a in (previous, answer))
        if answer:
            self._answers[key] = answer
        # New rules first, so that a watch which both need is not restarted.
        for rule in new - old:
            self._users.setdefault(rule, set()).add(key)
            if rule.names:
                self._index.by_name(rule, ((rule.namespace, name) for name in rule.names))
            else:
                self._index.by_labels(rule, rule.namespace, rule.labels)
            for watch in self._needed_by(rule):
                self._rule_counts[watch] = self._rule_counts.get(watch, 0) + 1
                self._ctx.watch(watch)
        for rule in old - new:
            self._users[rule].remove(key)
            if not self._users[rule]:
                del self._users[rule]
                self._index.remove(rule)
            for watch in self._needed_by(rule):
                self._rule_counts[watch] -= 1
                if not self._rule_counts[watch]:
                    self._ctx.unwatch(watch)

    def _needed_by(self, rule: Rule) -> list[finis.Watch]:
        if rule.kind not in self._watches:
            everywhere = self._all_namespaces
            self._watches[rule.kind] = finis.Watch(
                rule.kind, self._object_changed, all_namespaces=everywhere
            )
        return [self._watches[rule.kind], *([self._namespaces] if rule.namespaces else [])]

    async def _filled(self, watch: finis.Watch) -> None:
        """A hook that is shown nothing asks for deletions, so it must not be called before."""
        cache = self._ctx.cache(watch)
        if not cache.ready:
            with suppress(TimeoutError):
                await asyncio.wait_for(cache.wait(), _LISTING_SECONDS)
        if cache.resource is None:
            if cache.trouble:
                raise finis.Error(f"cannot read related objects: {cache.trouble}")
            raise finis.Wait(f"{watch.kind} has not been listed yet", seconds=0.1)

    def _select(self, rule: Rule) -> Iterator[finis.Object]:
        cache = self._ctx.cache(self._watches[rule.kind])
        if rule.names and rule.namespace:
            named = (cache.get(name, namespace=rule.namespace) for name in rule.names)
            return filter(None, named)
        listed = cache.list(namespace=rule.namespace, selector=rule.labels)
        return (obj for obj in listed if rule.admits(obj) and self._in_namespaces(rule, obj))

    def _in_namespaces(self, rule: Rule, obj: finis.Object) -> bool:
        if not rule.namespaces:
            return True
        namespaces = self._ctx.cache(self._namespaces)
        # Until they are listed no pass uses this rule, and each one's arrival wakes its parents.
        namespace = namespaces.get(obj.namespace or "") if namespaces.ready else None
        return namespace is not None and rule.namespaces.matches(namespace.labels)

    def _object_changed(self, change: finis.Change, ctx: finis.LoopContext) -> set[finis.Key]:
        states = [change.object, *filter(None, [change.old])]
        return {
            key
            for rule in set().union(*map(self._index.candidates, states))
            if rule.kind == change.object.kind and any(map(rule.admits, states))
            if self._in_namespaces(rule, change.object)
            for key in self._users[rule]
        }

    def _namespace_changed(self, change: finis.Change, ctx: finis.LoopContext) -> set[finis.Key]:
        def flips(selector: finis.Selector) -> bool:
            before = change.old is not None and selector.matches(change.old.labels)
            return before != (change.type != "DELETED" and selector.matches(change.object.labels))

        users = self._users.items()
        return {key for r, keys in users if r.namespaces and flips(r.namespaces) for key in keys}


def _compiled(selector: RelatedSelector | None) -> finis.Selector:
    return finis.Selector(msgspec.to_builtins(selector))
