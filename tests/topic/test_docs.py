"""The examples of docs/topic.md."""

import json
import os
import re
import subprocess

import finis
from finis.cli.topic import command
from tests.support import ROOT

PAGE = (ROOT / "docs" / "topic.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def test_the_walk_through(site, kubelet, google, tmp_path):
    install, let_go, send = blocks("sh")
    kubeconfig = site.plane.user_kubeconfig(
        "reader", group="system:masters", namespace=site.namespace
    )

    def shell(script, **variables):
        env = {**os.environ, **site.plane.environment(), "KUBECONFIG": str(kubeconfig), **variables}
        done = subprocess.run(["sh", "-ec", script], env=env, cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "key.json").write_text(google.key())
    (tmp_path / "topic.yaml").write_text(blocks("yaml")[0])
    # The first line installs into the whole cluster; test_life.py runs on what it prints.
    shell(install.splitlines()[1] + "\nkubectl apply -f topic.yaml")
    with site.controller():
        site.ready("orders")
        pull = google.subscribe("orders")
        with kubelet.serving(kubelet.pods()[0]) as url:
            answer = json.loads(shell(send, URL=url))
        [(data, attributes)] = pull()
        assert (data, attributes["ce-id"]) == (b'{"order": 7}', answer["id"])
        shell(let_go + "kubectl delete topic orders")
    assert google.has("orders")


def test_the_python_example_makes_a_controller():
    exec(blocks("python")[0], names := {"__name__": "example"})
    assert isinstance(names["topics"], finis.Controller)


def test_every_option_of_its_own_is_documented():
    names = [param.opts[-1] for param in command.params]
    own = set(names[: names.index("--workers")])
    assert set(re.findall(r"`(--[a-z-]+)", PAGE.partition("| option |")[2])) == own
