"""`why` names exactly the root causes, and its remedies let the deletion finish."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from finis._base.errors import ApiError
from tests.diagnosis import admission_situations, further_situations  # noqa: F401 (they add to WAVES)
from tests.diagnosis.scene import Scene, blockers_of
from tests.diagnosis.situations import WAVES
from tests.support import eventually

SITUATIONS = [build for wave in sorted(WAVES) for build in WAVES[wave]]


def play(plane, build, earlier):
    wait(earlier)
    with Scene(plane) as scene:
        expected = build(scene)
        diagnosis = scene.why(expected.target)
        assert diagnosis["exists"] is expected.exists
        if expected.exists:
            assert diagnosis["deleting"]
            assert diagnosis["object"]["uid"] == expected.target["metadata"]["uid"]
        assert sorted(blockers_of(diagnosis), key=str) == sorted(expected.blockers, key=str)
        if expected.check:
            expected.check(diagnosis)

        tried = set()

        def finished():
            nonlocal diagnosis
            blockers = diagnosis["blockers"][: expected.at_once]
            # One that is only overdue, after a fix, has the single remedy of trying again.
            offered = (
                found["remedies"][0 if found["cause"] == "unexplained" else expected.remedy]
                for found in blockers
            )
            for command in dict.fromkeys(remedy["command"] for remedy in offered):
                if command not in tried:
                    tried.add(command)
                    scene.paste(command)
            # One blocker may have hidden another, but each question costs a scan.
            again = time.monotonic() + 4
            eventually(lambda: is_gone(scene, expected.target) or time.monotonic() > again)
            if is_gone(scene, expected.target):
                return True
            diagnosis = scene.diagnose(expected.target)
            return False

        eventually(finished, "the remedies to let it go", timeout=200)


def is_gone(scene, obj):
    try:
        return scene.read(obj) is None
    except ApiError:
        return False  # A kind whose CRD has just changed is not served for a moment.


@pytest.fixture(scope="module")
def outcomes(request, own_plane):
    """Start every selected situation, so that their waits overlap."""
    selected = {
        item.callspec.params["build"]
        for item in request.session.items
        if item.module is request.module
    }
    futures = {}
    with ThreadPoolExecutor(12) as pool:
        for wave in sorted(WAVES):
            earlier = list(futures.values())
            for build in (build for build in WAVES[wave] if build in selected):
                futures[build] = pool.submit(play, own_plane, build, earlier)
        yield futures
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("build", SITUATIONS, ids=lambda build: build.__name__)
def test_exact_blockers_and_working_remedies(outcomes, build):
    outcomes[build].result()
