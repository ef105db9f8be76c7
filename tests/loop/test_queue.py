"""When passes happen, on a clock that jumps to the next timer. No request is sent."""

import asyncio
import selectors
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest

import finis
from finis.kinds import ConfigMap

A, B, C = (finis.Key(ConfigMap, "default", name) for name in "abc")


class VirtualLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def __init__(loop):
        class Jumping(selectors.DefaultSelector):
            def select(self, timeout=None):
                loop.now += timeout or 0
                return super().select(0)

        super().__init__(Jumping())

    def time(self):
        return self.now


def now():
    return asyncio.get_running_loop().time()


@pytest.fixture
def play(kubeconfig):
    """Run `handle` for that long, with `asked` as (time, key[, delay]). Returns (time, key)s."""

    def play(handle, *asked, seconds=1000, workers=16, **options):
        passes = []

        async def noted(key, ctx):
            passes.append((round(now(), 3), key))
            return await handle(key, ctx)

        @asynccontextmanager
        async def lifespan(ctx):
            for when, *arguments in asked:
                asyncio.get_running_loop().call_at(when, ctx.enqueue, *arguments)
            yield

        async def main():
            loop = finis.Loop("virtual", [], noted, lifespan=lifespan, **options)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(seconds):
                    await finis.serve(loop, kubeconfig=kubeconfig, workers=workers, lease=False)
            play.ended = now()

        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(main())
        return passes

    return play


def taking(seconds):
    async def handle(key, ctx):
        await asyncio.sleep(seconds)

    return handle


def doing(*outcomes):
    """Returns or raises these in turn, and then returns None."""
    left = list(outcomes)

    async def handle(key, ctx):
        outcome = left.pop(0) if left else None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    return handle


def gaps(passes):
    return [later - earlier for (earlier, _), (later, _) in pairwise(passes)]


def within_jitter(pauses, expected):
    return all(0.79 * e <= pause <= 1.01 * e for pause, e in zip(pauses, expected, strict=True))


def test_requests_during_a_pass_become_one_pass_after_it(play):
    assert play(taking(10), (0, A), (1, A), (2, A), (3, B)) == [(0, A), (3, B), (10, A)]


def test_keys_take_turns_when_workers_are_few(play):
    passes = play(taking(10), (0, A), (1, A), (2, B), (3, C), (4, B), workers=1)
    assert passes == [(0, A), (10, B), (20, C), (30, A)]


def test_the_shortest_delay_counts_and_any_pass_satisfies_it(play):
    assert play(doing(), (0, A, 50), (1, A, 9), (2, A, 30)) == [(10, A)]
    assert play(doing(), (0, A, 50), (5, A)) == [(5, A)]


def test_a_pass_says_when_to_run_again(play):
    passes = play(doing(30, finis.Wait("not yet", seconds=7)), (0, A))
    assert passes == [(0, A), (30, A), (37, A)]


def test_failures_back_off_to_a_limit_and_success_starts_afresh(play):
    passes = play(doing(*[OSError()] * 14, 5, OSError()), (0, A))
    assert within_jitter(gaps(passes), [*(min(0.1 * 2**n, 120) for n in range(14)), 5, 0.1])


def test_a_loop_may_choose_its_back_off(play):
    passes = play(doing(*[OSError()] * 4), (0, A), backoff=(5, 12))
    assert within_jitter(gaps(passes), [5, 10, 12, 12])


def test_a_change_does_not_wait_for_the_back_off(play):
    assert play(doing(OSError()), (0, A), (1, A), backoff=(60, 60)) == [(0, A), (1, A)]


@pytest.mark.parametrize("mishap", [asyncio.CancelledError(), "soon", True, float("nan")])
def test_a_stray_cancellation_or_a_wrong_result_fails_only_that_pass(play, mishap, caplog):
    assert within_jitter(gaps(play(doing(mishap), (0, A), workers=1)), [0.1])
    assert "ConfigMap default/a: " in caplog.text


def test_a_hanging_key_and_a_failing_one_delay_no_other(play, caplog):
    async def handle(key, ctx):
        if key == A:
            await asyncio.Event().wait()
        if key == B:
            raise OSError
        return 10

    passes = play(handle, (0, A), (0, B), (0, C), seconds=95, workers=2, timeout=60)
    assert [time for time, key in passes if key == C] == list(range(0, 100, 10))
    assert [round(time) for time, key in passes if key == A] == [0, 60]
    assert "ConfigMap default/a: the pass took longer than 60s" in caplog.text


@pytest.mark.parametrize(("takes", "ends", "finished"), [(8, 8, True), (100, 15, False)])
def test_stopping_starts_no_pass_and_gives_running_ones_ten_seconds(play, takes, ends, finished):
    done = []

    async def handle(key, ctx):
        await asyncio.sleep(takes)
        done.append(key)

    assert play(handle, (0, A), (1, B), seconds=5, workers=1) == [(0, A)]
    assert (round(play.ended), bool(done)) == (ends, finished)
