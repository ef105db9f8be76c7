"""Taking over from a real kopf operator, with the controller that docs/kopf.md shows."""

from finis.kinds import ConfigMap
from tests.support import install_crd, start_python, until
from tests.support.pages import blocks

KOPF_OPERATOR = """
import os, pathlib, ssl
import aiohttp, kopf

ROOT = pathlib.Path(os.environ["SHARES"])
SERVER, TOKEN, CA = (os.environ[name] for name in ("SERVER", "TOKEN", "CA"))

@kopf.on.login()
def login(**_):
    return kopf.ConnectionInfo(server=SERVER, token=TOKEN, ca_path=CA)

@kopf.on.create("kopf.example.com", "v1", "shares")
async def provide(name, namespace, uid, spec, **_):
    (ROOT / uid).touch()
    owned, loose = (
        {"metadata": {"name": n, "labels": {"share": name}}, "data": {**spec, "old": "field"}}
        for n in (name, f"{name}-loose")
    )
    kopf.adopt(owned)
    url = f"{SERVER}/api/v1/namespaces/{namespace}/configmaps"
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as session:
        for child in (owned, loose):
            await session.post(url, json=child, ssl=ssl.create_default_context(cafile=CA))

@kopf.on.delete("kopf.example.com", "v1", "shares")
def remove(uid, **_):
    (ROOT / uid).unlink()
"""


async def test_objects_children_and_fields_are_taken_over(
    rig, control_plane, tmp_path, monkeypatch
):
    share = install_crd(control_plane, "kopf.example.com/v1", "Share")
    root, script = tmp_path / "shares", tmp_path / "old_operator.py"
    root.mkdir()
    script.write_text(KOPF_OPERATOR)
    monkeypatch.setenv("SHARES", str(root))
    env = {
        "SERVER": control_plane.server,
        "TOKEN": control_plane.token,
        "CA": control_plane.ca_file,
    }

    async def children(count):
        found = await rig.kube.list(ConfigMap, selector="share")
        return len(found) == count and {child.name: child.uid for child in found}

    with start_python("-m", "kopf", "run", "--standalone", "-n", rig.namespace, script, env=env):
        shares = [await rig.make(f"s{n}", share, spec={"size": "1"}) for n in range(10)]
        before = await until(lambda: children(20))
        for obj in shares:
            await rig.when(obj, lambda o: o.finalizers)
    living, ending = shares[:6], shares[6:]
    for obj in ending:
        assert await rig.kube.delete(obj)

    names = {}
    exec(*blocks("docs/kopf.md", "python"), names)
    async with rig.running(names["shares"]):
        for obj in ending:
            await rig.gone(obj)
        for obj in living:
            await rig.when(obj, lambda o: o.finalizers == ("example.com/share",))
            for name in (obj.name, f"{obj.name}-loose"):
                child = await rig.kube.get(ConfigMap, name)
                child = await rig.when(child, lambda o: "finis.dev/digest" in o.annotations)
                assert child["data"] == {"size": "1", "old": "field"}
                assert (child.uid, child.controller.uid) == (before[name], obj.uid)
        assert {path.name for path in root.iterdir()} == {obj.uid for obj in living}
        for obj in living:
            await rig.kube.delete(obj)
            await rig.gone(obj)
    assert not list(root.iterdir())
