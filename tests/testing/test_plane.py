import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import finis
from finis.testing import ControlPlane, PlaneError
from finis.testing._binaries import PROGRAMS, find_binaries, find_etcd, wanted_version
from tests.support import (
    create,
    eventually,
    get,
    new_namespace,
    path_of,
    run_finis,
    start_python,
    unique,
)


def processes_in(folder):
    """The live processes that work in `folder` or have it as an argument, with their names."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            words = [*(process / "cmdline").read_text().split("\0"), (process / "cwd").readlink()]
        except OSError:
            continue
        if any(str(word).startswith(str(folder)) for word in words):
            found[process] = Path(words[0]).name
    return found


def config_map(name, **metadata):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, **metadata}}


def test_it_runs_the_version_asked_for(own_plane):
    running = own_plane.request("GET", "/version")["gitVersion"]
    assert running.startswith(f"v{wanted_version(None) or '1.'}")
    assert f"Client Version: {running}" in own_plane.kubectl("version")


def test_the_garbage_collector_works(control_plane, namespace):
    owner = create(control_plane, config_map("owner"), namespace)
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner"}
    child = config_map("child", ownerReferences=[{**reference, "uid": owner["metadata"]["uid"]}])
    child = create(control_plane, child, namespace)
    control_plane.request("DELETE", path_of(control_plane, owner))
    eventually(lambda: get(control_plane, path_of(control_plane, child)) is None)


def test_users_and_service_accounts_are_who_they_say_and_may_do_nothing(control_plane, namespace):
    for kubeconfig, expected in (
        (control_plane.user_kubeconfig("ada", group="crew"), ["ada", "crew"]),
        (
            control_plane.service_account_kubeconfig("bot", namespace=namespace),
            [f"system:serviceaccount:{namespace}:bot"],
        ),
    ):
        said = control_plane.kubectl("--kubeconfig", kubeconfig, "auth", "whoami")
        assert all(word in said for word in expected)
        assert kubeconfig.stat().st_mode & 0o077 == 0
        with pytest.raises(PlaneError, match="Forbidden"):
            control_plane.kubectl("--kubeconfig", kubeconfig, "get", "secrets")


def test_every_socket_is_on_loopback(own_plane):
    inodes = {
        descriptor.resolve().name
        for process in processes_in(own_plane.directory)
        for descriptor in (process / "fd").iterdir()
    }
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    ours = [row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in inodes]
    assert len(ours) > 3
    assert {socket.inet_ntoa(bytes.fromhex(address)[::-1]) for address in ours} == {"127.0.0.1"}


def test_the_audit_log_has_our_requests(own_plane):
    name = unique("audited")
    create(own_plane, config_map(name), "default")
    [event] = eventually(
        lambda: [e for e in own_plane.audit_events() if e.get("objectRef", {}).get("name") == name]
    )
    assert (event["verb"], event["user"]["username"]) == ("create", "admin")


def test_compaction_and_a_restart_expire_history_and_keep_objects(own_plane):
    namespace = new_namespace(own_plane)
    maps = f"/api/v1/namespaces/{namespace}/configmaps"
    create(own_plane, config_map("one"), namespace)
    token = own_plane.request("GET", f"{maps}?limit=1")["metadata"]["continue"]
    assert own_plane.request("GET", f"{maps}?limit=1&continue={token}")["items"]
    own_plane.compact()

    def expired():
        try:
            own_plane.request("GET", f"{maps}?limit=1&continue={token}")
        except finis.ApiError as error:
            return error.code == 410

    eventually(expired)
    with own_plane.api_server_down(), pytest.raises(ConnectionRefusedError):
        own_plane.request("GET", maps)
    assert get(own_plane, f"{maps}/one")


@pytest.mark.plane
def test_kill_9_of_the_parent_leaves_no_process_and_no_folder(tmp_path):
    # The fork keeps the pipe to the reaper open, as multiprocessing would.
    script = """
import os, time
from finis.testing import ControlPlane
plane = ControlPlane().__enter__()
if os.fork():
    print("up")
time.sleep(600)
"""
    with start_python("-c", script, env={"TMPDIR": tmp_path}) as parent:
        parent.wait_for("up\n")
        assert {"etcd", "kube-apiserver", "kube-controller-manager"} < {
            *processes_in(tmp_path).values()
        }
        parent.kill()
        eventually(lambda: not processes_in(tmp_path) and not any(tmp_path.iterdir()))


@pytest.mark.plane
def test_a_server_that_fails_is_named_with_its_log_and_leaves_nothing(tmp_path):
    plane = ControlPlane(directory=tmp_path / "plane", api_server_flags=["--no-such-flag"])
    with pytest.raises(PlaneError, match=r"(?s)kube-apiserver exited.*no-such-flag"):
        plane.__enter__()
    assert not processes_in(tmp_path)


@pytest.mark.plane
def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "kubeconfig").write_text("mine")
    with pytest.raises(PlaneError, match="not empty"):
        ControlPlane(directory=tmp_path).__enter__()
    assert (tmp_path / "kubeconfig").read_text() == "mine"


@pytest.mark.plane
def test_plane_up_and_down(tmp_path):
    (tmp_path / "finis-plane").mkdir()
    assert "is not from `finis plane up`" in run_finis("plane", "up", tmp_path).stderr
    (tmp_path / "finis-plane").rename(tmp_path / "notes")
    try:
        up = run_finis("plane", "up", tmp_path)
        assert up.returncode == 0, up.stderr
        plane = ControlPlane._attach(Path(up.stdout.strip()).parent)
        assert "kube-system" in plane.kubectl("get", "namespaces")
        again = run_finis("plane", "up", tmp_path)
        assert (again.stdout, "already runs" in again.stderr) == (up.stdout, True)
        assert run_finis("plane", "up", tmp_path, "--audit").returncode == 2
    finally:
        down = run_finis("plane", "down", tmp_path)
    assert "Stopped" in down.stderr
    assert not processes_in(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
    assert "None runs" in run_finis("plane", "down", tmp_path).stderr


@pytest.mark.parametrize(
    ("arguments", "env", "said"),
    [
        (["--version", "1.3"], {}, "choose one of 1.29"),
        ([], {"FINIS_PLANE_VERSION": "latest"}, "choose one of 1.29"),
        ([], {"FINIS_PLANE_BIN": "absent"}, "has no executable etcd"),
    ],
)
def test_bad_settings_are_named_and_change_nothing(tmp_path, arguments, env, said):
    env = {"FINIS_PLANE_BIN": "", **env}
    done = run_finis("plane", "up", tmp_path / "new", *arguments, env=env, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert said in done.stderr
    assert not any(tmp_path.iterdir())


INSTALL = """
import asyncio, os, sys
from finis.testing import _binaries

async def download(version, work):
    with open("downloads", "a") as log:
        print(version, file=log)
    (work / "prefix/bin").mkdir(parents=True)
    for name in _binaries.PROGRAMS:
        (work / "prefix/bin" / name).touch(0o755)
    if "die" in sys.argv:
        os.kill(os.getpid(), 9)
    await asyncio.sleep(1)

_binaries._download = download
print(*sorted(path.name for path in _binaries.find_binaries("v1.30").iterdir()))
"""


def test_installs_that_race_download_once_even_after_one_was_killed(tmp_path):
    def install(*arguments):
        env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "FINIS_PLANE_BIN": ""}
        command = [sys.executable, "-c", INSTALL, *arguments]
        return subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    with install("die") as killed:
        assert killed.wait() == -signal.SIGKILL
    for racer in [install() for _ in range(3)]:
        assert racer.communicate()[0].split() == sorted(PROGRAMS)
    assert (tmp_path / "downloads").read_text().split() == ["1.30", "1.30"]


def test_a_platform_without_a_build_is_told_what_to_do(tmp_path, monkeypatch):
    import rattler

    solve = rattler.solve

    def solve_with_no_packages(channels, specs, **options):
        return solve([], specs, **options)

    monkeypatch.setattr(rattler, "solve", solve_with_no_packages)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FINIS_PLANE_BIN", raising=False)
    with pytest.raises(PlaneError, match=r"no build.*FINIS_PLANE_BIN.*--finis-kubeconfig"):
        ControlPlane().__enter__()


def fake_etcd(folder, version):
    folder.mkdir(exist_ok=True)
    (folder / "etcd").write_text(f"#!/bin/sh\necho 'etcd Version: {version}'\n")
    (folder / "etcd").chmod(0o755)


def test_etcd_comes_from_path_where_conda_forge_has_none(tmp_path, monkeypatch):
    import rattler

    solve = rattler.solve

    async def solve_without_etcd(channels, specs, **options):
        return await solve([], [spec for spec in specs if "etcd" in spec], **options)

    async def install(records, prefix, **options):
        (prefix / "bin").mkdir(parents=True)
        for name in set(PROGRAMS) - {"etcd"}:
            (prefix / "bin" / name).touch(0o755)

    monkeypatch.setattr(rattler, "solve", solve_without_etcd)
    monkeypatch.setattr(rattler, "install", install)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("FINIS_PLANE_BIN", raising=False)
    with pytest.raises(PlaneError, match=r"no etcd for this platform.*brew install etcd"):
        find_binaries()
    fake_etcd(tmp_path / "bin", "3.6.4")
    assert find_etcd(find_binaries()) == (tmp_path / "bin/etcd", (3, 6, 4))
    fake_etcd(tmp_path / "bin", "3.3.25")
    with pytest.raises(PlaneError, match="too old"):
        find_etcd(find_binaries())


def test_without_fcntl_the_kit_imports_and_says_what_it_needs(tmp_path):
    script = (
        "import sys; sys.modules['fcntl'] = None; import finis.testing as kit;"
        "[getattr(kit, name) for name in kit.__all__]; import finis.cli.demo_story;"
        "sys.argv[1:] = ['plane', 'up', 'here']; from finis.cli import main; sys.exit(main())"
    )
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "FINIS_PLANE_BIN": ""}
    done = subprocess.run(
        [sys.executable, "-c", script], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, "needs Linux or macOS" in done.stderr) == (1, True), done.stderr
