"""Dry runs of the writes that a deletion needs. Admission sees them; storage does not."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from finis._base.errors import ApiError, NotServed, Unauthorized, Unreachable
from finis._base.objects import Object
from finis._base.resource import Unseen
from finis._diagnosis.rules.admission import is_forbidden, is_invalid, refused_by
from finis._graph.fields import trim
from finis._graph.inquiry import Answer, DryRun
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.delete import delete_object

# Of objects that are alike, this many are tried. The rest share the outcome if it is unanimous.
_SAMPLE = 20


class Rehearsals:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._tried: dict[Hashable, list[Answer]] = {}

    @staticmethod
    def likeness(run: DryRun) -> Hashable:
        return run.obj.kind, run.write, run.finalizer, run.gates

    async def outcomes(self, alike: Sequence[DryRun]) -> list[Answer]:
        tried = self._tried.setdefault(self.likeness(alike[0]), [])
        answers = [] if tried else [await self._rehearse(alike[0])]
        tried += answers
        # Each call to a webhook that is down may wait out its whole time limit.
        down = alike[0].uniform and (refused_by(tried[0].failure) or ("", False))[1]
        room = 0 if down else _SAMPLE - len(tried)
        sampled = await each(alike[len(answers) :][:room], self._rehearse)
        answers += sampled
        tried += sampled
        shared = tried[0]
        if (
            len(
                {
                    (refused_by(a.failure), is_forbidden(a.failure), is_invalid(a.failure))
                    for a in tried
                }
            )
            > 1
        ):
            shared = _failed("there are too many objects to try each")
        return answers + [shared] * (len(alike) - len(answers))

    async def _rehearse(self, run: DryRun) -> Answer:
        try:
            reply = await self._write(run)
        except NotServed:
            return Answer()
        except Unauthorized:
            raise
        except ApiError as error:
            moved_on = error.code in (404, 409) and not refused_by(error.message)
            return Answer() if moved_on else _failed(error.message or str(error))
        except Unreachable as error:
            return _failed(str(error))
        return Answer((trim(reply),) if reply else ())

    async def _write(self, run: DryRun) -> Object | None:
        api, obj = self._api, run.obj
        if run.write == "delete":
            # For a Pod that is already deleting, this is the DELETE that its kubelet ends with.
            await delete_object(api, obj, grace_period=0 if obj.deleting else None, dry_run=True)
            return None
        resource = await api.resource(obj.kind)
        if run.write == "finalize":
            body = obj.to_dict()
            del body["metadata"]["resourceVersion"]
            body["spec"]["finalizers"].remove(run.finalizer)
            await api.replace(resource, None, obj.name, body, subresource="finalize", dry_run=True)
            return None
        change: dict[str, object] = {"ownerReferences": None}
        if run.write == "release":
            change = {"finalizers": [name for name in obj.finalizers if name != run.finalizer]}
        patch = {"metadata": {"uid": obj.uid, **change}}
        return await api.patch(resource, obj.namespace, obj.name, patch, dry_run=True)


def _failed(reason: str) -> Answer:
    return Answer(unseen=(Unseen("dry run", reason),))
