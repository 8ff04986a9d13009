"""Takes a job to its command, in this process or wherever its launcher runs it."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer_app.commands import plan, rehearse, serving, surviving
from trainer_app.commands.job import Job
from trainer_app.errors import Failed, Refused
from trainer_app.launch import capacity, environment
from trainer_app.launch.agent import Conclude
from trainer_app.launch.slurm import allocation
from trainer_app.launch.starters import remote, remote_agent
from trainer_app.plan.topology import Topology, detect
from trainer_app.protocol import forking, streams
from trainer_app.protocol.console import Console, QuietConsole
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs.naming import OUTPUTS


def execute(job: Job, console: Console, topology: Topology | None = None) -> Outcome:
    """Runs the job, and shows and returns how it ended. A given topology counts as checked."""
    try:
        if job.config.command == "report":
            return _report(job)
        if job.config.command == "import":
            return _import(job, console)
        if job.config.command == "export":
            return _export(job, console)
        return _launch(job, topology or check(job, console), console)
    except Failed as error:
        return _conclude(error, console)


def check(job: Job, console: Console) -> Topology:
    """Refuses all that can be refused without starting anything, and returns the topology."""
    topology = allocation.with_allocated_gpus(detect(job.config, os.environ), job.config.trainer)
    if job.config.command == "doctor" and topology.role != "ssh" and not forking.is_allowed():
        raise Refused(
            "command=doctor forks its checks, which this process cannot.\n"
            "Run it from the command line, on Linux."
        )
    surviving.check(job, topology)
    if topology.index != 0:
        return topology
    for warning in environment.secret_warnings(job.config):
        console.warn(warning)
    # Where other agents are already running, the roll call goes first, so that all hear the cause.
    has_running_peers = topology.role == "agent" and topology.count > 1
    if job.config.command in ("train", "verify") and not has_running_peers:
        plan.stated_batch(job, topology)
    return topology


def in_queue(content: dict[str, Any]) -> Outcome:
    """Runs a job in a task that submitit has started.

    A queued job has pickled this function by its module and name, so both must stay.
    """
    streams.protect()
    job = Job.from_json(content)
    sys.path.insert(0, os.getcwd())
    console = Console()
    if job.config.launcher.kind != "slurm":
        return execute(job, console)

    # The job is in Slurm now. It must find its place there, and not submit itself again.
    launcher = replace(job.config.launcher, kind="auto")
    try:
        topology = detect(replace(job.config, launcher=launcher), os.environ)
    except Failed as error:
        return _conclude(error, console)
    return execute(job, console, replace(topology, launcher="slurm"))


def as_remote_agent() -> None:
    """Serves as an agent that ssh or srun has started. The outcome travels back as a message."""
    with remote_agent.taking_orders() as (content, topology, relay):
        job = Job.from_json(content)
        serving.serve(job, topology, relay, conclude=lambda _, outcome: relay.report_end(outcome))


def _conclude(error: Failed, console: Console) -> Outcome:
    outcome = Outcome.of(error)
    console.conclude(outcome)
    return outcome


def _report(job: Job) -> Outcome:
    from trainer_app import report

    folder = Path(job.config.run_dir or OUTPUTS).expanduser()
    report.show(folder, as_json=job.config.format == "json")
    return Outcome("finished")


def _import(job: Job, console: Console) -> Outcome:
    from trainer_app import importing

    importing.run(job.config, job.arguments, console)
    return Outcome("finished")


def _export(job: Job, console: Console) -> Outcome:
    """Exports in one process here, whatever layout or launcher the command names."""
    from trainer_app.commands import export

    local_job = export.on_one_cpu(job)
    if local_job is None:  # another process of the launcher's does it
        return Outcome("finished")
    return serving.serve(local_job, export.ONE_PROCESS, console)


def _launch(job: Job, topology: Topology, console: Console) -> Outcome:
    if job.config.command == "plan":
        return plan.run(job, topology, console)
    match topology.role:
        case "submit":
            from trainer_app.commands import queue  # late, since it imports submitit

            return queue.run([job], console, work=in_queue)[0]
        case "rehearse":
            return rehearse.run(job, topology, console)
        case "ssh" | "srun":
            capacity.check_count(1, topology.devices or 1)
            return surviving.run(_start_remotely, job, topology, console)
        case "agent":
            if not topology.per_rank:
                capacity.check_here(1, topology.devices or 1)
            if topology.index != 0:
                console = QuietConsole(errors=True)
            return surviving.run(serving.serve, job, topology, console)


def _start_remotely(job: Job, topology: Topology, console: Console, conclude: Conclude) -> Outcome:
    lost = [node.node for node in job.lost_nodes]
    outcome = remote.run(job.config, topology, job.to_json(), console, without=lost)
    conclude(console, outcome)
    return outcome
