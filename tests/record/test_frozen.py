"""A leader that is frozen in a reconcile, and goes on with it after the object's cleanup."""

import json
import signal

import pytest

from tests.record.disks import Disk
from tests.support import run_finis, start_finis, until

PROGRAM = """
import asyncio, os, time
from pathlib import Path
import finis

how = os.environ.get("HOW")
if how in ("ends", "awaits"):
    # Or it would depend on the scheduler whether the watchdog or the event loop notices first.
    from finis._run import watchdog
    watchdog._TICK = 3600

def provide(disk, ctx):
    image = Path(ctx.pin("image", f"{{disk.name}}.img"))
    if how:
        Path(f"{{disk.name}}.begun").touch()
        while not Path("thawed").exists():
            time.sleep(0.01)
    image.touch()
    if how == "hangs":
        time.sleep(3600)

async def await_provider(disk, ctx):
    ctx.pin("image", f"{{disk.name}}.img")
    Path(f"{{disk.name}}.begun").touch()
    await asyncio.sleep(3600)

def remove(disk, ctx):
    Path(ctx.pinned("image")).unlink(missing_ok=True)
    Path(f"{{disk.name}}.removed").touch()
    return finis.DONE

disks = finis.Controller(
    {name!r},
    finis.Kind("record.example.com/v1", "Disk"),
    reconcile=await_provider if how == "awaits" else provide,
    finalizers=[finis.Finalizer("example.com/image", remove)],
)
"""


@pytest.mark.parametrize("how", ["ends", "hangs", "awaits"])
async def test_its_object_becomes_an_orphan_unless_its_cleanup_is_still_to_come(
    how, site, kubeconfig, tmp_path
):
    (tmp_path / "op.py").write_text(PROGRAM.format(name=site.name))
    options = {"kubeconfig": kubeconfig, "cwd": tmp_path}
    run = ["run", "op.py", "-n", site.name, "--lease", f"{site.name}/lock"]
    run += ["--lease-duration", "6s", "--log-format", "json"]
    gone, released, _ = [await site.make(name) for name in ("gone", "released", "lives")]

    with start_finis(*run, env={"HOW": how}, **options) as frozen:
        await until(lambda: len(list(tmp_path.glob("*.begun"))) == 3)
        frozen.process.send_signal(signal.SIGSTOP)
        with start_finis(*run, **options):
            await site.kube.delete(gone)

            async def is_gone():
                return [disk.name for disk in await site.kube.list(Disk)] == ["lives", "released"]

            await until(is_gone)
        await site.set_finalizers(released)
        (tmp_path / "gone.removed").unlink()
        (tmp_path / "thawed").touch()
        frozen.process.send_signal(signal.SIGCONT)
        frozen.wait_for("reconciles outlasted the Lease")
        frozen.terminate()

    said = [json.loads(line)["msg"] for line in frozen.output.splitlines()]
    assert [line for line in said if "possible leak" in line and gone.uid in line]
    listed = json.loads(run_finis("orphans", "op.py", "-o", "json", **options).stdout)["orphans"]
    assert [(each["object"]["name"], "frozen" in each["reason"]) for each in listed] == [
        ("gone", True),
        ("released", True),
    ]
    assert (
        run_finis(
            "orphans", "op.py", "--clean-up", f"{site.name}/gone", "--yes", **options
        ).returncode
        == 0
    )
    assert [file.name for file in tmp_path.glob("*.removed")] == ["gone.removed"]
    assert not (tmp_path / "gone.img").exists()
