"""The examples of docs/delete.md."""

import re
import shlex

from tests.deletion.scene import config_map, deployment, stream
from tests.support import ROOT

PAGE = (ROOT / "docs/delete.md").read_text()


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_commands(scene, tmp_path):
    labelled = config_map("labelled", metadata={"labels": {"app": "shop"}})
    doomed = [config_map("settings"), deployment("web"), labelled, config_map("filed")]
    kept = scene.add(config_map("kept"))
    for body in doomed:
        scene.add(body)
    (tmp_path / "deploy/base").mkdir(parents=True)
    (tmp_path / "deploy/base/filed.json").write_text(stream(doomed[-1]))
    for line in block("sh").splitlines():
        assert scene.finis(*shlex.split(line)[2:], cwd=tmp_path).returncode == 0
    assert not any(map(scene.now, doomed))
    assert scene.is_intact(kept)


async def test_the_function(scene, kube):
    settings, example = scene.add(config_map("settings")), {}
    exec(block("python"), example)
    await example["remove_settings"](kube)
    assert scene.now(settings) is None
