"""`finis uninstall`: the plan, the question, the work and the report."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from finis._base.errors import Refused
from finis._base.text import count
from finis._client.client import Client
from finis._uninstall.helm import HookTimedOut, open_helm
from finis._uninstall.plan import Objects, plan_uninstall
from finis._uninstall.uninstalling import Uninstall
from finis.cli import errors
from finis.cli.cost import check_refused, show_cost
from finis.cli.deleting import report_json, say_remaining, warn_of_trouble
from finis.cli.output import complain, confirm, note, print_json, say, warn, warn_unseen
from finis.cli.progress import with_progress
from finis.cli.removals import listing, show_failures


class Settings(NamedTuple):
    objects: Objects | None
    before_hooks: bool
    timeout: float | None
    dry_run: bool
    refuse: frozenset[str]
    yes: bool
    as_json: bool


async def uninstall(kube: Client, name: str, settings: Settings) -> int:
    """Returns the exit code."""
    async with open_helm(kube._api, name, kube.namespace) as helm:
        plan = await plan_uninstall(kube._api, await helm.release(), settings.objects)
        work = Uninstall(kube, helm, plan)
        for warning in plan.cost.warnings:
            warn(warning)
        warn_unseen(plan.cost.unseen)
        if settings.dry_run:
            await work.foresee()
            _show_dry_run(work, settings)
            check_refused(plan.cost, settings.refuse)
            return 0
        if plan.undecided:
            raise Refused(f"nothing was changed: {plan.undecided}")
        check_refused(plan.cost, settings.refuse)
        _show_steps(work, settings, note)
        confirm(f"Uninstall {name}?", yes=settings.yes)
        try:
            watched = partial(with_progress, kube._api)
            await work.run(settings.timeout, watched, before_hooks=settings.before_hooks)
        except HookTimedOut as error:
            complain("error", str(error))
            return errors.STILL_THERE
        finally:
            # Also when interrupted, or when helm fails: say what was done and what is left.
            _report(work, settings)
    if work.swept.failed or (work.teardown and work.teardown.failed):
        return errors.FAILED
    if not work.uninstalled:
        complain("error", f"timed out before all of release {name} had gone")
    return 0 if work.uninstalled else errors.STILL_THERE


def _show_steps(work: Uninstall, settings: Settings, write: Callable[..., None]) -> None:
    plan, release = work.plan, work.plan.release
    helms = plan.cost.reach.named - {obj.uid for obj in (*plan.ahead, *plan.webhooks, *plan.last)}
    rest = [obj for obj in plan.own if obj.uid in helms]
    hooks = [f"{hook.kind.kind} {hook.name}" for hook in release.pre_delete_hooks]
    steps: list[tuple[str, list[Any]]] = [
        ("helm runs the pre-delete hooks", [] if release.uninstalled else hooks),
        ("finis deletes these while their controllers still run", list(plan.ahead)),
    ]
    if settings.before_hooks:
        steps.reverse()
    steps += [
        ("finis deletes these ahead of their servers", plan.webhooks),
        ("finis waits for these" if release.uninstalled else "helm deletes these", rest),
        ("finis takes finalizers off", list(plan.stranded) if plan.objects == "release" else []),
        ("finis deletes these, and what is in them", list(plan.last)),
    ]
    write((f"Release {release.name} in namespace {release.namespace}", "bold"))
    for number, (title, items) in enumerate((step for step in steps if step[1]), 1):
        write((f"{number}. {title}:", "bold"))
        for parts in listing([[str(item)] for item in items], whole=settings.dry_run):
            write(*parts)
    show_cost(plan.cost, write)


def _show_dry_run(work: Uninstall, settings: Settings) -> None:
    plan = work.plan
    if settings.as_json:
        ahead = [obj.ref.to_json() for obj in plan.ahead]
        print_json({**plan.cost.as_data().to_json(), "ahead": ahead, **_common_json(work)})
    else:
        _show_steps(work, settings, say)
        _say_left(work, "Would stay:")
        note("This was a dry run: nothing was changed.")
    if plan.undecided:
        warn(plan.undecided)


def _common_json(work: Uninstall) -> dict[str, Any]:
    plan = work.plan
    return {
        "impact": [entry.to_json() for entry in plan.cost.impact],
        "objects": [obj.ref.to_json() for obj in plan.foreign],
        "absent": [ref.to_json() for ref in plan.absent],
        "left": [obj.ref.to_json() for obj in work.left],
        "unseen": [entry.to_json() for entry in plan.cost.unseen],
    }


def _report(work: Uninstall, settings: Settings) -> None:
    teardown, swept = work.teardown, work.swept
    if teardown:
        warn_of_trouble(teardown)
    show_failures(swept.failed)
    if swept.journal:
        released = count(len(swept.changed), "object")
        note(f"Took finalizers off {released}; the journal is {swept.journal}")
    if settings.as_json:
        last = report_json(teardown, work.remaining) if teardown else {}
        failed = [{"object": ref.to_json(), "reason": why} for ref, why in swept.failed.items()]
        print_json(
            {
                "uninstalled": work.uninstalled,
                "deleted": [obj.ref.to_json() for obj in work.deleted.values()],
                "remaining": last.get("remaining", []),
                "failed": [*last.get("failed", []), *failed],
                "released": [ref.to_json() for ref in swept.changed],
                "journal": swept.journal and str(swept.journal),
                **_common_json(work),
            }
        )
        return
    for obj in work.deleted.values():
        say(f"{obj} ", ("deleted", "green"))
    if teardown:
        say_remaining(teardown, work.remaining)
    if work.uninstalled:
        say((f"Release {work.plan.release.name} is uninstalled.", "bold"))
        _say_left(work, "These stay:")
    else:
        note(f"Release {work.plan.release.name} has not gone yet: run this again to go on.")


def _say_left(work: Uninstall, title: str) -> None:
    if work.left:
        say((title, "bold"))
        for obj in work.left:
            say("  ", str(obj))
