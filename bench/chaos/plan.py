"""Everything that a seed decides: each object's life, and each fault."""

import itertools
import random
from dataclasses import dataclass

# For each target, its percentage of the lives and of the faults.
SHARES = {
    "buckets": (38, 20),
    "sharded": (25, 16),
    "sweep": (10, 10),
    "release": (10, 10),
    "composite": (5, 10),
    "decorator": (5, 9),
    "rolling": (2, 8),
    "topic": (4, 10),
    "jobs": (1, 7),
}
FAULTS = {
    "kill": 3,
    "terminate": 2,
    "pause": 3,
    "partition": 2,
    "cut-watches": 2,
    "stall-watches": 2,
    "delay-watches": 2,
    "expire-watches": 3,
    "lose-replies": 3,
    "delay-requests": 2,
    "throttle": 2,
    "fail": 1,
    "compact": 1,
}
_WITHOUT_A_SERVICE = ("sweep", "release")
# A restart costs seconds of CPU and strikes every target at once.
_FAULTS_A_RESTART = 100
_LIVES_A_NAMESPACE = 400
BURST_SECONDS = 0.6
# The finalizer of another controller, which only the workload may remove.
FOREIGN = "other.example.com/keep"
# The finalizer that `finis release` takes off children.
DRAIN = "example.com/drain"
OUTAGE = "the outside service is down"


@dataclass(frozen=True)
class Life:
    """`steps` come between the create and the DELETE, each after a pause in seconds."""

    id: str
    steps: tuple[tuple[float, str], ...]
    cascade: str
    foreign: bool
    # How long another controller keeps its finalizer after the DELETE.
    linger: float


@dataclass(frozen=True)
class Chain:
    """Objects of one name, each created as soon as the last is gone."""

    name: str
    delay: float
    lives: tuple[Life, ...]


@dataclass(frozen=True)
class Fault:
    name: str
    delay: float = 0
    # As a share of the longest that such a fault lasts.
    length: float = 1
    # Which replica it strikes. Most are aimed at one that holds a Lease.
    pick: int = 0
    at_leader: bool = True


@dataclass(frozen=True)
class Burst:
    """Lives begin in bursts, so that a fault meets work that is under way."""

    chains: tuple[Chain, ...]
    fault: Fault | None
    deletes_namespace: bool


@dataclass(frozen=True)
class Part:
    """One target's share of a campaign. `plant` names a bug to put into its replicas."""

    target: str
    lives: int
    faults: int
    plant: str = ""
    restarts: int = 0
    # In place of the campaign's.
    patience: float | None = None

    @property
    def name(self) -> str:
        return self.plant or self.target

    def bursts(self, seed: int) -> list[Burst]:
        rng = random.Random(f"{seed}/{self.name}")
        count = max(self.faults, self.lives // 40, 1)
        chains = self._chains(rng)
        faults = self._faults(rng) + [None] * (count - self.faults)
        rng.shuffle(faults)
        doomed = rng.sample(range(count), min(count, 1 + self.lives // _LIVES_A_NAMESPACE))
        return [
            Burst(tuple(chains[n::count]), faults[n], n in doomed and self.faults > 0)
            for n in range(count)
        ]

    def _chains(self, rng: random.Random) -> list[Chain]:
        chains, left = [], self.lives
        while left:
            name, length = f"o{len(chains)}", min(left, rng.choice([1, 1, 2, 3, 4]))
            lives = tuple(_life(rng, f"{name}-{n}") for n in range(length))
            chains.append(Chain(name, rng.uniform(0, BURST_SECONDS), lives))
            left -= length
        return chains

    def _faults(self, rng: random.Random) -> list[Fault]:
        weights = FAULTS | ({"reshard": 3} if self.target == "sharded" else {})
        if self.target not in _WITHOUT_A_SERVICE:
            weights["outside-fails"] = 3
        deck = [name for name, weight in weights.items() for _ in range(weight)]
        rng.shuffle(deck)
        names = itertools.chain(["restart-api-server"] * self.restarts, itertools.cycle(deck))
        return [
            Fault(
                name,
                rng.uniform(0, BURST_SECONDS),
                rng.uniform(0.1, 1),
                rng.randrange(6),
                rng.random() < 0.8,
            )
            for name in itertools.islice(names, self.faults)
        ]


def divide(lives: int, faults: int, targets: list[str]) -> list[Part]:
    def shares(total: int, column: int) -> list[int]:
        weights = [SHARES[target][column] for target in targets]
        found = [total * weight // sum(weights) for weight in weights]
        return [total - sum(found[1:]), *found[1:]]

    restarts = [faults // _FAULTS_A_RESTART] + [0] * (len(targets) - 1)
    columns = zip(targets, shares(lives, 0), shares(faults, 1), restarts, strict=True)
    return [Part(target, own, struck, restarts=many) for target, own, struck, many in columns]


def _life(rng: random.Random, id: str) -> Life:
    style = rng.random()
    if style < 0.15:
        # The DELETE is sent as the controller's first write passes the proxy.
        steps = [(0.0, "race")]
    elif style < 0.25:
        steps = [(rng.uniform(0, 0.1), "wait")]
    else:
        choices = ["edit", "edit", "settle", "settle", "relabel", "foreign", "drop-child"]
        names = [*rng.choices(choices, k=rng.randrange(4)), rng.choice(["settle", "wait"])]
        steps = [(rng.choice([0, 0.02, 0.3, 1.5]) * rng.random(), name) for name in names]
    [cascade] = rng.choices(["Background", "Foreground", "Orphan"], [75, 15, 10])
    return Life(
        id, tuple(steps), cascade, rng.random() < 0.15, rng.choice([0, 0, 1]) * rng.random()
    )
