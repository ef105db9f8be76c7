"""Random clusters: a model that knows the truth, and copies of it on a real control plane."""

import random
from dataclasses import dataclass, field

from finis import ApiError
from tests.deletion.scene import deployment, manifest, reference
from tests.support import get, path_of, rule, unique

GROUP = "worlds.finis.test"
CUSTOM = ("Cog", "Profile", "Rollout")
RBAC = "rbac.authorization.k8s.io/v1"
FINALIZER = f"{GROUP}/cleanup"
CLAIM, VOLUME = "PersistentVolumeClaim", "PersistentVolume"


@dataclass(eq=False)
class Thing:
    """`operator` releases its finalizer, if it has one, as long as all that it `uses` is there."""

    kind: str
    name: str
    home: "Thing | None" = None
    uses: list = field(default_factory=list)
    owner: "Thing | None" = None
    operator: "Thing | None" = None
    prunes: list = field(default_factory=list)
    volume: "Thing | None" = None
    by_label: bool = False
    controlled: bool = False
    stuck: bool = False
    kept: bool = False
    retained: bool = False

    def __repr__(self):
        return f"{self.kind} {self.name}"


class World:
    """`custom_owners` needs a garbage collector that knows the custom kinds."""

    def __init__(self, seed, *, custom_owners=False):
        self.seed, self.things = seed, []
        chance = self._chance = random.Random(seed)
        spaces = [self._add("Namespace") for _ in range(chance.randint(2, 3))]
        # Without RBAC, nothing in the cluster shows who releases a finalizer.
        self.evident = chance.random() < 0.7
        operators = [self._operator(chance.choice(spaces), spaces) for _ in range(2)]
        may_stick, owners = chance.random() < 0.35, []
        for _ in range(chance.randint(6, 12)):
            home = chance.choice(spaces)
            thing = chance.choice([self._cog, self._cog, self._map, self._app, self._rollout])(home)
            if thing.kind != "Deployment" and (thing.prunes or chance.random() < 0.6):
                thing.operator = chance.choice(operators)
                thing.stuck = may_stick and chance.random() < 0.3
            if custom_owners or thing.kind not in CUSTOM:
                if (near := [o for o in owners if o.home is home]) and chance.random() < 0.5:
                    thing.owner, thing.controlled = chance.choice(near), chance.random() < 0.5
                owners.append(thing)
        rate = chance.choice([0.15, 0.5, 0.9])
        self.named = [t for t in self.things if chance.random() < rate and t.kind != VOLUME]
        for thing in self.named:
            thing.kept = thing.kind in ("ConfigMap", CLAIM) and chance.random() < 0.1

    def _add(self, kind, home=None, **traits):
        self.things.append(Thing(kind, f"{kind.lower()}-{len(self.things)}", home, **traits))
        return self.things[-1]

    def _operator(self, home, spaces):
        account = self._add("ServiceAccount", home)
        operator = self._add("Deployment", home, uses=[account, self._add("Secret", home)])
        for space in spaces if self.evident else ():
            role = self._add("Role", space)
            operator.uses.append(self._add("RoleBinding", space, uses=[role]))
        return operator

    def _cog(self, home):
        secrets = [t for t in self.things if t.kind == "Secret" and t.home is home]
        profile = self._add("Profile", home, uses=secrets[-1:] or [self._add("Secret", home)])
        return self._add("Cog", home, uses=[profile])

    def _map(self, home):
        return self._add("ConfigMap", home)

    def _app(self, home):
        volume = self._add(VOLUME, retained=self._chance.random() < 0.4)
        return self._add("Deployment", home, uses=[self._add(CLAIM, home, volume=volume)])

    def _rollout(self, home):
        target = self._chance.choice([t for t in self.things if t.kind == "Namespace"])
        applied, by_label = self._add("ConfigMap", target), self._chance.random() < 0.5
        return self._add("Rollout", home, prunes=[applied], by_label=by_label)

    def going(self, *, cleanups):
        """What the input takes with it; without `cleanups`, only contents and dependents."""
        found = [thing for thing in self.named if not thing.kept]
        for thing in found:
            more = [t for t in self.things if thing in (t.home, t.owner)]
            more += [thing.volume] if thing.volume and not thing.volume.retained else []
            found += (t for t in more + thing.prunes * cleanups if t not in found)
        return set(found)

    def needs_consent(self):
        going = self.going(cleanups=True)
        return going != self.going(cleanups=False) or any(thing.kept for thing in going)

    def held_back(self):
        """What a stuck object needs, what would take that with it, and what those need in turn."""
        going = self.going(cleanups=True)
        stuck = [thing for thing in self.things if thing.stuck and thing in going]
        found = list(stuck)
        for thing in found:
            more = [*thing.uses, *thing.prunes, thing.operator, thing.volume]
            more += [t for t in self.things if t.owner is thing]
            if thing not in stuck:
                more += [thing.home, thing.owner, *(t for t in self.things if thing in t.prunes)]
            if thing.operator and not self.evident:
                more += [t for t in going if t.kind in ("Deployment", "Secret", "ServiceAccount")]
            found += (t for t in dict.fromkeys(more) if t and t not in found)
        return set(found)


class Copy:
    """A world's objects under names of their own, and its operators and provisioner."""

    def __init__(self, plane, world):
        self.plane, self.world, self.prefix = plane, world, unique("w")
        self.stored = {}
        for thing in world.things:
            body = self._manifest(thing)
            path = path_of(plane, body).rpartition("/")[0]
            manager = self._name(thing.operator) if thing.operator and world.evident else "kubectl"
            self.stored[thing] = plane.request("POST", f"{path}?fieldManager={manager}", body)
        for thing in world.things:
            self._track(thing)

    def now(self, thing):
        return get(self.plane, path_of(self.plane, self.stored[thing]))

    def is_intact(self, thing):
        found = self.now(thing)
        return bool(found) and "deletionTimestamp" not in found["metadata"]

    def reconcile(self, deleting, there):
        """One pass of the operators, given the UIDs that are terminating, and that exist."""
        for thing, stored in self.stored.items():
            uid = stored["metadata"]["uid"]
            if thing.operator and uid in deleting and not thing.stuck and self._can_clean(thing):
                for applied in thing.prunes:
                    self._request("DELETE", applied)
                self._request("PATCH", thing, {"metadata": {"finalizers": None}})
            volume = thing.volume
            released = volume and not volume.retained and uid not in there
            if released and self.stored[volume]["metadata"]["uid"] in there:
                self._request("DELETE", volume)

    def release(self):
        """A namespace that stays stuck would keep its controller busy for the rest of the run."""
        for thing in self.stored:
            if thing.operator:
                self._request("PATCH", thing, {"metadata": {"finalizers": None}})

    def _can_clean(self, thing):
        needed = [thing.operator, *thing.uses]
        for other in needed:
            needed += other.uses
        # An operator's rights in one namespace are no use to it in another.
        needed = [t for t in needed if t.home is thing.home or not t.kind.startswith("Role")]
        return all(map(self.is_intact, needed))

    def _request(self, method, thing, body=None):
        try:
            self.plane.request(method, path_of(self.plane, self.stored[thing]), body)
        except ApiError as error:
            if error.code != 404:
                raise

    def _name(self, thing):
        return f"{self.prefix}-{thing.name}"

    def _track(self, thing):
        for applied in thing.prunes:
            place, name = self._name(applied.home), self._name(applied)
            if thing.by_label:
                labels = {"name": self._name(thing), "namespace": self._name(thing.home)}
                labels = {f"{GROUP}/{key}": value for key, value in labels.items()}
                self._request("PATCH", applied, {"metadata": {"labels": labels}})
            else:
                status = {"inventory": {"entries": [{"id": f"{place}_{name}__ConfigMap"}]}}
                path = path_of(self.plane, self.stored[thing])
                self.plane.request("PATCH", f"{path}/status", {"status": status})

    def _manifest(self, thing):
        name, uses = self._name(thing), [self._name(used) for used in thing.uses]
        metadata = {"labels": {GROUP: ""}}
        if thing.home:
            metadata["namespace"] = self._name(thing.home)
        if thing.operator:
            metadata["finalizers"] = [FINALIZER]
        if thing.kept:
            metadata["annotations"] = {"helm.sh/resource-policy": "keep"}
        if thing.owner:
            owner = reference(self.stored[thing.owner])
            metadata["ownerReferences"] = [{**owner, "controller": thing.controlled}]
        version, rest = f"{GROUP}/v1" if thing.kind in CUSTOM else "v1", {}
        size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
        match thing.kind:
            case "Deployment" if thing.uses[0].kind == CLAIM:
                body = deployment(name, metadata=metadata)
                volume = {"persistentVolumeClaim": {"claimName": uses[0]}}
            case "Deployment":
                body = deployment(name, account=uses[0], metadata=metadata)
                volume = {"secret": {"secretName": uses[1]}}
            case "Role":
                rules = [rule("update", "cogs rollouts", GROUP), rule("update", "configmaps")]
                version, rest = RBAC, {"rules": rules}
            case "RoleBinding":
                account = next(t for t in self.world.things if thing in t.uses).uses[0]
                subject = {"name": self._name(account), "namespace": self._name(account.home)}
                rest = {"subjects": [{"kind": "ServiceAccount", **subject}]}
                version, rest["roleRef"] = RBAC, {"kind": "Role", "name": uses[0]}
            case "Cog":
                rest = {"spec": {"profileRef": {"name": uses[0]}}}
            case "Profile":
                rest = {"spec": {"login": {"secretName": uses[0]}}}
            case "PersistentVolumeClaim":
                spec = {"volumeName": self._name(thing.volume), **size}
                rest = {"spec": {**spec, "resources": {"requests": {"storage": "1"}}}}
            case "PersistentVolume":
                claim = next(t for t in self.world.things if t.volume is thing)
                metadata["annotations"] = {"pv.kubernetes.io/provisioned-by": GROUP}
                rest["spec"] = {
                    **size,
                    "capacity": {"storage": "1"},
                    "csi": {"driver": GROUP, "volumeHandle": name},
                    "claimRef": {"namespace": self._name(claim.home), "name": self._name(claim)},
                    "persistentVolumeReclaimPolicy": "Retain" if thing.retained else "Delete",
                }
        if thing.kind != "Deployment":
            return manifest(version, thing.kind, name, metadata=metadata, **rest)
        template = body["spec"]["template"]
        template["spec"] = {**template["spec"], "volumes": [{"name": "v", **volume}]}
        return body
