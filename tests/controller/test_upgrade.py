"""Taking over from release 0.1, from the objects that it wrote and under the rules that it printed.

One Vault was ready, and the other was waiting for its cleanup's Job.
"""

import json
from dataclasses import replace
from pathlib import Path

import finis
from finis._controller.rules.conditions import reason_of
from finis._loop.record import youth
from finis.kinds import ConfigMap, Job, Secret
from finis.testing import run_cleanup, run_reconcile
from tests.controller.release_0_1.vaults import Vault, vaults
from tests.controller.test_jobs import end, next_pod
from tests.support import install_crd, new_namespace, user_with_role

SAMPLE = json.loads(Path(__file__).with_name("release_0_1").joinpath("cluster.json").read_text())
ENDING, LIVING, ADMIN, *CHILDREN, DROP = SAMPLE["objects"]


def test_its_records_open_and_its_jobs_are_not_started_again():
    living = run_reconcile(vaults, LIVING, [ADMIN, *CHILDREN])
    assert (living.done, living.jobs, living.pins) == (True, {}, {"name": "vault_d97c9474"})
    ending = run_cleanup(vaults, ENDING, [ADMIN, *CHILDREN, DROP])
    assert (ending.reason, ending.deleted) == ("Waiting", [])
    assert ending.jobs["drop"]["metadata"]["uid"] == DROP["metadata"]["uid"]


class Replay:
    """Stores the samples anew. The server chooses UIDs, so all that follows from them changes."""

    def __init__(self, rig, edge):
        self.user = rig.kube
        self.operator = finis.Client(replace(rig.kube._api, field_manager="vaults"), rig.namespace)
        self.words = {"sample-home": rig.namespace, "sample-edge": edge}

    def anew(self, sample):
        text = json.dumps(sample)
        for old, new in self.words.items():
            text = text.replace(old, new)
        return json.loads(text)

    async def users(self, sample):
        bare = {**self.anew(sample), "metadata": {"name": sample["metadata"]["name"]}}
        made = await self.user.create(bare)
        self.words[sample["metadata"]["uid"]] = made.uid
        return made

    async def marks(self, obj, sample):
        metadata = self.anew(sample)["metadata"]
        marks = {key: metadata[key] for key in ("annotations", "finalizers") if key in metadata}
        await self.operator.patch(obj, {"metadata": marks})
        if "status" in sample:
            status = {"status": self.anew(sample)["status"]}
            await self.operator.patch(Vault, obj.name, status, subresource="status")

    def digests(self, sample):
        pins = {"pins.finis.dev/vaults": sample["metadata"]["annotations"]["pins.finis.dev/vaults"]}
        obj = self.anew({**sample, "metadata": {**sample["metadata"], "annotations": pins}})
        obj["metadata"].pop("deletionTimestamp", None)
        old = json.loads(sample["metadata"]["annotations"]["jobs.finis.dev/vaults"])["values"]
        for name, run in old.items():
            result = (run_cleanup if name == "drop" else run_reconcile)(
                vaults, obj, [self.anew(ADMIN)]
            )
            record = json.loads(result.object["metadata"]["annotations"]["jobs.finis.dev/vaults"])
            new = record["values"][name]["input"]
            self.words |= {run["input"]: new, run["input"][:10]: new[:10]}

    async def child(self, sample):
        manifest = self.anew(sample)
        kept = ("name", "namespace", "labels", "annotations", "ownerReferences")
        manifest["metadata"] = {k: v for k, v in manifest["metadata"].items() if k in kept}
        if manifest["kind"] == "Job":
            del manifest["status"], manifest["spec"]["selector"]
            del manifest["spec"]["template"]["metadata"]
        return await self.operator.apply(manifest)


async def test_it_is_taken_over_in_mid_life_and_mid_deletion(rig, control_plane, monkeypatch):
    # Those rules allow no record of young objects, and the replayed ones only look young.
    monkeypatch.setattr(youth, "WINDOW", 0.1)
    install_crd(control_plane, Vault.api_version, Vault.kind)
    replay = Replay(rig, edge := new_namespace(control_plane))
    samples = (ADMIN, LIVING, ENDING)
    admin, living, ending = made = [await replay.users(sample) for sample in samples]
    replay.digests(LIVING)
    replay.digests(ENDING)
    for obj, sample in zip(made, samples, strict=True):
        await replay.marks(obj, sample)
    children = {(c.kind, c.name): c for c in [await replay.child(each) for each in CHILDREN]}
    await rig.kube.delete(ending)
    drop = await replay.child(DROP)

    kubeconfig = user_with_role(control_plane, None, *SAMPLE["rules"])
    async with rig.running(vaults, kubeconfig=kubeconfig, namespace=None):
        pod = await next_pod(rig)
        await rig.when(ending, lambda o: "Deleting" in str(o.status))
        assert [job.uid for job in await rig.kube.list(Job)] == [drop.uid]
        await end(rig, pod)
        await rig.gone(ending)
        assert await rig.find(ConfigMap, "ending", edge) is None

        login = await rig.when(children[Secret, "living"], lambda o: o.finalizers)
        assert login["data"] == children[Secret, "living"]["data"]
        await rig.kube.delete(admin)
        await rig.idle()
        assert reason_of(await rig.kube.refresh(living), "vaults") is None
        assert await rig.kube.refresh(admin) and not await rig.kube.list(Job)

        await rig.kube.delete(living)
        pod = await next_pod(rig)
        assert pod.spec["containers"][0]["args"] == ["drop", "vault_d97c9474"]
        await end(rig, pod)
        await rig.gone(living)
        await rig.gone(admin)
    assert await rig.find(ConfigMap, "living", edge) is None
