"""One short campaign: every target as it is, and beside them the example with each planted bug."""

import pytest

from bench.chaos.campaign import Settings, campaign
from bench.chaos.plan import SHARES, Part

PLANTS = ["leak", "stuck", "duplicate", "foreign", "no-lease"]
LIVES, FAULTS = 30, 4

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    parts = [Part(target, LIVES, FAULTS) for target in SHARES]
    parts += [
        Part("buckets", 16, 0, bug, patience=15 if bug == "stuck" else None) for bug in PLANTS
    ]
    settings = Settings(seed=1, seconds=8, lease_seconds=10)
    found = campaign(parts, settings, tmp_path_factory.mktemp("chaos"))
    return {result.part: result for result in found}


@pytest.mark.parametrize("target", SHARES)
def test_a_target_comes_through_its_faults(results, target):
    result = results[target]
    assert result.findings == []
    assert (result.lives, sum(result.faults.values()), result.namespaces) == (LIVES, FAULTS, 1)
    assert result.passes > 0


@pytest.mark.parametrize("bug", PLANTS)
def test_the_checker_catches_a_planted_bug(results, bug):
    assert bug in {finding.sort for finding in results[bug].findings}
