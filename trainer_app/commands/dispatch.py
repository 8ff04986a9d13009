"""Takes a job to its command, in this process or wherever its launcher runs it."""

import importlib
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer_app.commands import plan
from trainer_app.commands.job import Job
from trainer_app.errors import Failed, Refused
from trainer_app.launch import capacity, environment, hardware, rehearsal, remote
from trainer_app.launch.agent import Agent
from trainer_app.plan.batch import count
from trainer_app.plan.topology import Topology, detect
from trainer_app.protocol import streams
from trainer_app.protocol.console import BriefRelay, Console, Quiet, Relay
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs.naming import OUTPUTS

# Each has `run(agent, job)`, which every agent calls, and `load_entry()`, which imports its ranks' function.
_MODULES = {
    "train": "train",
    "evaluate": "inference",
    "predict": "inference",
    "verify": "verify",
    "doctor": "doctor",
}


def _module(job: Job) -> ModuleType:
    return importlib.import_module(f"trainer_app.commands.{_MODULES[job.config.command]}")


def execute(job: Job, console: Console, topology: Topology | None = None) -> Outcome:
    """Runs the job and shows how it ended."""
    try:
        return _execute(job, console, topology)
    except Failed as error:
        outcome = Outcome.of(error)
        console.conclude(outcome)
        return outcome


def check(job: Job, console: Console) -> Topology:
    """All that can be refused without starting anything."""
    topology = detect(job.config, os.environ)
    if topology.index == 0:
        for warning in environment.typed_secrets(job.config):
            console.warn(warning)
        if job.config.command in ("train", "verify") and (
            topology.count == 1 or topology.role != "agent"
        ):
            plan.stated_batch(
                job, topology
            )  # otherwise the roll call goes first, so that every node hears the cause
    return topology


def _execute(job: Job, console: Console, topology: Topology | None) -> Outcome:
    config = job.config
    if config.command == "report":
        from trainer_app import report

        report.show(Path(config.run_dir or OUTPUTS).expanduser(), as_json=config.format == "json")
        return Outcome("finished")
    topology = topology or check(job, console)
    if config.command == "plan":
        return plan.run(job, topology, console)
    if topology.role == "submit":
        from trainer_app.commands import queue

        return queue.run([job], console, work=in_queue)[0]
    if topology.role == "rehearse":
        return _rehearse(job, topology, console)
    if topology.role != "agent":
        capacity.check_count(1, topology.devices or 1)
        outcome = remote.run(config, topology, job.to_json(), console)
        console.conclude(outcome)
        return outcome
    if not topology.per_rank:
        capacity.check_here(1, topology.devices or 1)
    return _serve(
        Agent(config, topology, console if topology.index == 0 else Quiet(errors=True)), job
    )


def _serve(agent: Agent, job: Job) -> Outcome:
    module = _module(job)
    getattr(module, "prepare", lambda _: None)(agent)
    return agent.serve(lambda agent: module.run(agent, job))


def _rehearse(job: Job, topology: Topology, console: Console) -> Outcome:
    config, nodes = job.config, topology.count
    commands = plan.real_nodes(job, nodes)
    if config.launcher.kind == "auto" and rehearsal.on_slurm_cluster():
        raise Refused(
            f"trainer.num_nodes={nodes}, but this is a Slurm login node and no job is running.\n{commands}\n"
            "Or add launcher=local to run every node here."
        )
    try:
        capacity.check_here(nodes, topology.devices or 1)
    except Refused as error:
        raise Refused(f"{error}\nOr use real nodes:\n{commands}") from None
    with environment.applied(environment.stated(config)):
        _module(job).load_entry()
        visible = hardware.visible_gpus() if config.trainer.accelerator != "cpu" else 0
    needed = nodes * (topology.devices or 1)
    if config.trainer.wants_gpu and visible < needed:
        raise Refused(
            f"the job needs {count(needed, 'GPU')} on {nodes} nodes; this one has {visible}, and no other is named.\n"
            f"{commands}\nOr rehearse on the CPU with trainer.accelerator=cpu."
        )
    where = "its GPUs" if visible >= needed else "the CPU"
    lines = [f"Rehearsing: all {nodes} nodes run on this machine, on {where}."]
    if config.launcher.kind == "auto" and not job.sweep:
        lines += [
            "No other node is named. To use real ones:",
            *(f"  {line}" for line in commands.splitlines()),
        ]
    console.line("\n".join(lines))
    return rehearsal.run(config, topology, console, lambda agent: _serve(agent, job))


def in_queue(content: dict[str, Any]) -> Outcome:
    """In a job that submitit started."""
    streams.protect()
    job = Job.from_json(content)
    sys.path.insert(0, os.getcwd())
    if job.config.launcher.kind != "slurm":
        return execute(job, Console())
    try:
        topology = detect(
            replace(job.config, launcher=replace(job.config.launcher, kind="auto")), os.environ
        )
    except Failed as error:
        Console().conclude(Outcome.of(error))
        return Outcome.of(error)
    return execute(job, Console(), replace(topology, launcher="slurm"))


def as_remote_agent() -> None:
    """In a process that `launch.remote` started. The outcome travels back as an event."""
    with remote.received() as (content, topology):
        job = Job.from_json(content)
        _serve(Agent(job.config, topology, Relay() if topology.index == 0 else BriefRelay()), job)
