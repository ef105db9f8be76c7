"""The fields of DecoratorController and CompositeController. The CRDs are generated from these."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta, field

import finis

GROUP = "metacontroller.k8s.io"
DECORATOR: finis.Kind = finis.Kind(f"{GROUP}/v1alpha1", "DecoratorController")
COMPOSITE: finis.Kind = finis.Kind(f"{GROUP}/v1alpha1", "CompositeController")
REVISION: finis.Kind = finis.Kind(f"{GROUP}/v1alpha1", "ControllerRevision")

Method: TypeAlias = Literal["OnDelete", "Recreate", "InPlace", "RollingRecreate", "RollingInPlace"]
Version: TypeAlias = Literal["v1", "v2"]


class Fields(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    pass


class Requirement(Fields, frozen=True):
    key: str
    operator: Annotated[str, Meta(description="In, NotIn, Exists or DoesNotExist.")]
    values: tuple[str, ...] = ()


class LabelSelector(Fields, frozen=True):
    """All of its terms must hold. An empty one matches everything."""

    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def compiled(self) -> finis.Selector:
        return finis.Selector(msgspec.to_builtins(self))


class AnnotationSelector(Fields, frozen=True):
    """A label selector for annotations, whose values may be any text."""

    match_annotations: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def compiled(self) -> finis.Selector:
        return LabelSelector(self.match_annotations, self.match_expressions).compiled()


class ObjectRef(Fields, frozen=True):
    name: str
    namespace: str


class KeyRef(ObjectRef, frozen=True):
    key: str


class BundleRef(ObjectRef, frozen=True):
    key: str = "ca.crt"


class CaBundle(Fields, frozen=True):
    """Certificates to trust in place of the system's, as PEM, from exactly one source."""

    inline: str | None = None
    secret_ref: BundleRef | None = None
    config_map_ref: BundleRef | None = None


class ClientTls(Fields, frozen=True):
    """The client certificate to present."""

    secret_ref: ObjectRef
    cert_key: str = "tls.crt"
    private_key_key: str = "tls.key"


class Authorization(Fields, frozen=True):
    """Sends the header `Authorization: TYPE VALUE`."""

    secret_ref: KeyRef
    type: str = "Bearer"


class BasicAuth(Fields, frozen=True):
    """Sends a user name and a password. It excludes `authorization`."""

    secret_ref: ObjectRef
    username_key: str = "username"
    password_key: str = "password"


class Access(Fields, frozen=True, kw_only=True):
    ca_bundle: CaBundle | None = None
    client_tls: ClientTls | None = field(default=None, name="clientTLS")
    authorization: Authorization | None = None
    basic_auth: BasicAuth | None = None

    def is_set(self) -> bool:
        return any((self.ca_bundle, self.client_tls, self.authorization, self.basic_auth))


class EndpointConfig(Access, frozen=True):
    """TLS and credentials for the webhooks at one host that set none of their own."""

    host: str


class Service(ObjectRef, frozen=True):
    """With `path`, the address PROTOCOL://NAME.NAMESPACE:PORT/PATH; by default http and 80."""

    port: int | None = None
    protocol: str | None = None


class Etag(Fields, frozen=True):
    """Send If-None-Match, and act on the last reply again when the answer is 304 or 412."""

    enabled: bool = False
    cache_timeout_seconds: int = 0
    cache_cleanup_seconds: int = 0


class Webhook(Access, frozen=True):
    """Where to POST: `url`, or else `service` and `path`."""

    url: str | None = None
    service: Service | None = None
    path: str | None = None
    timeout: Annotated[str, Meta(description="As 500ms or 1m30s; by default 10s.")] | None = None
    response_un_marshall_mode: Literal["loose", "strict"] | None = None
    etag: Etag = Etag()


class Hook(Fields, frozen=True):
    version: Version = "v1"
    webhook: Webhook | None = None


class Hooks(Fields, frozen=True):
    """`sync` says what should exist, `finalize` cleans up, `customize` names related objects."""

    sync: Hook | None = None
    finalize: Hook | None = None
    customize: Hook | None = None


class CompositeHooks(Hooks, frozen=True):
    """As a decorator's hooks. `preUpdateChild` and `postUpdateChild` are never called."""

    pre_update_child: Hook | None = None
    post_update_child: Hook | None = None


class ResourceRule(Fields, frozen=True):
    api_version: str
    resource: Annotated[str, Meta(description="The lower-case plural, such as pods.")]

    @property
    def type_name(self) -> str:
        """The same in every version: `deployments.apps`, `pods`."""
        return f"{self.resource}.{self.api_version.rpartition('/')[0]}".removesuffix(".")


class ConditionCheck(Fields, frozen=True):
    type: str
    status: str | None = None
    reason: str | None = None


class StatusChecks(Fields, frozen=True):
    """Conditions that each updated child must have before the next one is updated."""

    conditions: tuple[ConditionCheck, ...] = ()


class AttachmentStrategy(Fields, frozen=True):
    """What happens to an existing object that differs; by default nothing (OnDelete)."""

    method: Method | None = None

    @property
    def rolls(self) -> bool:
        return self.method in ("RollingRecreate", "RollingInPlace")

    @property
    def in_place(self) -> bool:
        return self.method in ("InPlace", "RollingInPlace")


class ChildStrategy(AttachmentStrategy, frozen=True):
    """What happens to an existing child that differs; by default nothing (OnDelete)."""

    status_checks: StatusChecks = StatusChecks()


class AttachmentRule(ResourceRule, frozen=True):
    update_strategy: AttachmentStrategy = AttachmentStrategy()


class ChildRule(ResourceRule, frozen=True):
    update_strategy: ChildStrategy = ChildStrategy()


class ParentRule(ResourceRule, frozen=True):
    label_selector: LabelSelector = field(default_factory=LabelSelector)
    ignore_status_changes: bool = False


class DecoratedRule(ParentRule, frozen=True):
    """A type of object to decorate. An object must satisfy both selectors."""

    annotation_selector: AnnotationSelector = field(default_factory=AnnotationSelector)


class RevisionHistory(Fields, frozen=True):
    """Dotted paths in the parent whose changes roll out gradually; by default `spec`."""

    field_paths: tuple[str, ...] = ()


class CompositeRule(ParentRule, frozen=True):
    """The parents' type: a custom resource with the status subresource."""

    revision_history: RevisionHistory = RevisionHistory()


class DecoratorSpec(Fields, frozen=True):
    """Adds attachments, labels, annotations and status to objects, as its hooks say."""

    resources: tuple[DecoratedRule, ...]
    attachments: tuple[AttachmentRule, ...] = ()
    hooks: Hooks | None = None
    endpoint_configs: tuple[EndpointConfig, ...] = ()
    resync_period_seconds: int | None = None

    @property
    def parent_rules(self) -> tuple[ParentRule, ...]:
        return self.resources

    @property
    def child_rules(self) -> tuple[ChildRule, ...]:
        # A decorator has no revisions: its rolling methods update everything at once.
        return tuple(
            ChildRule(rule.api_version, rule.resource, ChildStrategy(rule.update_strategy.method))
            for rule in self.attachments
        )


class CompositeSpec(Fields, frozen=True):
    """Keeps the children and the status of each parent as its hooks say."""

    parent_resource: CompositeRule
    child_resources: tuple[ChildRule, ...] = ()
    generate_selector: Annotated[
        bool, Meta(description="Select children by the parent's UID, not by its spec.selector.")
    ] = False
    hooks: CompositeHooks | None = None
    endpoint_configs: tuple[EndpointConfig, ...] = ()
    resync_period_seconds: int | None = None

    @property
    def parent_rules(self) -> tuple[ParentRule, ...]:
        return (self.parent_resource,)

    @property
    def child_rules(self) -> tuple[ChildRule, ...]:
        return self.child_resources


Spec: TypeAlias = DecoratorSpec | CompositeSpec


def spec_of(controller: finis.Object) -> Spec:
    try:
        if controller.kind == DECORATOR:
            return msgspec.convert(controller.spec, DecoratorSpec)
        return msgspec.convert(controller.spec, CompositeSpec)
    except msgspec.ValidationError as misfit:
        raise finis.InputError(str(misfit).replace("`$", "`spec")) from None


def finalizes(spec: Spec) -> bool:
    return bool(spec.hooks and spec.hooks.finalize and spec.hooks.finalize.webhook)


def is_closing(controller: finis.Object, spec: Spec) -> bool:
    """Whether it is being deleted, and has a cleanup to run for its parents first."""
    return controller.deleting is not None and finalizes(spec)


def finalizer_of(controller: finis.Object) -> str:
    """The finalizer that this controller puts on its parents."""
    return f"metacontroller.io/{controller.kind.kind.lower()}-{controller.name}"
