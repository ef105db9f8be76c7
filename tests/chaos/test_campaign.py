"""Two short campaigns: every target as it is, and the example with each planted bug."""

import pytest

from bench.chaos.campaign import Settings, campaign
from bench.chaos.plan import SHARES, Part

PLANTS = ["leak", "stuck", "duplicate", "foreign", "no-lease"]
PATIENCE = {"stuck": 10}
LIVES, FAULTS = 16, 2

pytestmark = [pytest.mark.timeout(900), pytest.mark.plane]


def run(parts, lease_seconds, folder):
    found = campaign(parts, Settings(seed=1, seconds=4, lease_seconds=lease_seconds), folder)
    return {result.part: result for result in found}


@pytest.fixture(scope="module")
def faulted(tmp_path_factory):
    # One process runs every replica's proxy. With all targets at once, beside the other tests, it
    # falls so far behind that replicas lose their Leases.
    results, targets = {}, list(SHARES)
    for batch in (targets[:5], targets[5:]):
        parts = [Part(target, LIVES, FAULTS) for target in batch]
        results |= run(parts, 30, tmp_path_factory.mktemp("faulted"))
    return results


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    parts = [Part("buckets", LIVES, 0, bug, patience=PATIENCE.get(bug)) for bug in PLANTS]
    parts.append(Part("buckets", LIVES, 0, "forced"))
    # With no fault nobody waits for a Lease, so it can be long enough for any load.
    return run(parts, 120, tmp_path_factory.mktemp("planted"))


@pytest.mark.parametrize("target", SHARES)
def test_a_target_comes_through_its_faults(faulted, target):
    result = faulted[target]
    assert result.findings == []
    assert (result.lives, sum(result.faults.values()), result.namespaces) == (LIVES, FAULTS, 1)
    assert result.passes > 0


@pytest.mark.parametrize("bug", PLANTS)
def test_the_checker_catches_a_planted_bug(planted, bug):
    assert bug in {finding.sort for finding in planted[bug].findings}


def test_orphans_are_counted_and_then_cleaned_up(planted):
    result = planted["forced"]
    assert result.findings == []
    assert result.orphans >= result.needed > 0
