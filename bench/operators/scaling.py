"""One job of bench/scaling.py. Each Task's spec says how many calls its handler makes."""

import os
import secrets

import finis
from finis.kinds import ConfigMap

Task = finis.Kind("bench.finis.test/v1", "Task")
JOB = os.environ["JOB"]


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


async def work(task, ctx):
    for number in range(task.spec["calls"]):
        name = f"{task.name}-{number}"
        if JOB == "gets":
            assert ctx.get(ConfigMap, name)
        elif JOB == "adoptions":
            ctx.child(config_map(name, whose="ours"), adopt=lambda existing: True)
        elif JOB == "once":
            ctx.child(config_map(name, password=secrets.token_hex()), once=["data.password"])
        else:
            assert len(ctx.list(ConfigMap, selector=f"app=bench,task={task.name}")) == 1
    ctx.status["done"] = True


tasks = finis.Controller(
    "tasks",
    Task,
    reconcile=work,
    owns=[ConfigMap] if JOB in ("adoptions", "once") else [],
    reads=[ConfigMap] if JOB in ("gets", "lists") else [],
)
finis.run(tasks, namespace=os.environ["NAMESPACE"], log_level="warning")
