"""command=plan: shows what the config decides.

It writes nothing, imports no torch and checks no hardware.
"""

import json
import shlex
from dataclasses import replace
from pathlib import Path

from trainer_app.commands.job import Job
from trainer_app.config import secrets
from trainer_app.launch.slurm import options
from trainer_app.launch.starters.command_lines import srun_command, ssh_command
from trainer_app.plan import batch, strategy, whole_batches
from trainer_app.plan.plan import Plan, describe_length, stated_workers
from trainer_app.plan.topology import Topology
from trainer_app.plan.whole_batches import AnyBatch
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs.folder import RunFolder
from trainer_app.runs.naming import OUTPUTS, safe

_MAX_EXAMPLE_HOSTS = 4


def run(
    job: Job,
    topology: Topology,
    console: Console,
    parameters: options.ParametersFor = options.from_launcher,
) -> Outcome:
    """Shows the plan. `parameters` says what a job that is submitted would ask Slurm for."""
    config = job.config
    decided_batch = stated_batch(job, topology)
    workers = stated_workers(config)
    folder = Path(config.run_dir or OUTPUTS / safe(config.name) / "DATE")
    train_workers = "auto" if workers["train"] is None else workers["train"]
    rows = [
        ("data", f"{train_workers} workers per rank"),
        ("run", f"{folder} · {describe_length(config)}"),
    ]
    rows += strategy.notes(config.trainer, topology.nodes, topology.devices)
    if min_nodes := config.launcher.min_nodes:
        rows.append(("nodes", f"after a loss, the job goes on with as few as {min_nodes}"))
    if launch := _describe_launch(job, topology):
        rows.append(("launch", launch))
    script = ""
    if topology.role == "submit":
        script = options.script(parameters(config), folder)

    plan = Plan(
        topology.launcher,
        topology.nodes,
        topology.devices,
        decided_batch,
        workers,
        batch.microbatch_is_auto(config),
        rows=rows,
        sharded_within=strategy.sharded_within(config.trainer),
    )
    if config.format == "json":
        console.line(json.dumps(plan.as_json(), indent=2))
    else:
        console.line(secrets.mask(f"{plan.as_text()}\n{script}".rstrip()))
    return Outcome("finished")


def _describe_launch(job: Job, topology: Topology) -> str | None:
    """Returns how this process would start the agents, or None if it is one itself."""
    match topology.role:
        case "submit":
            return "sbatch, with this script:"
        case "ssh":
            hosts = job.config.launcher.hosts
            return "\n".join(shlex.join(ssh_command(host, job.config)) for host in hosts)
        case "srun":
            return shlex.join(srun_command(topology.count))
        case "rehearse":
            commands = commands_for_real_nodes(job, topology.count)
            return f"a rehearsal, as no other node is named. On real nodes:\n{commands}"
    return None


def stated_batch(job: Job, topology: Topology) -> AnyBatch | None:
    """Returns the batch, if the config and the plan of the run in run_dir decide it.

    It refuses a batch that cannot be met.
    """
    config = job.config
    saved_plan = {}
    if config.run_dir:
        saved_plan = RunFolder(Path(config.run_dir).expanduser()).read("plan")
    if not topology.nodes or not topology.devices:
        return None
    saved_size = saved_plan.get("global_batch_size")
    was_whole = (
        bool(saved_plan) and saved_size is None and not whole_batches.stated_size_key(config)
    )
    if config.data.rebatch is False or was_whole:
        saved = None
        if was_whole:
            saved = saved_plan.get("microbatches_per_step")
        return whole_batches.decide(config, topology.nodes, topology.devices, saved=saved)
    if config.data.global_batch_size == "auto" and config.ckpt_path and not saved_plan:
        return None  # only the checkpoint knows the size
    return batch.decide(config, topology.nodes, topology.devices, saved=saved_size)


def commands_for_real_nodes(job: Job, nodes: int) -> str:
    """Returns three lines: the commands that run the job by Slurm, by ssh and by hand."""
    plan_only = ("command=plan", "format=")
    arguments = [argument for argument in job.arguments if not argument.startswith(plan_only)]
    job = replace(job, arguments=arguments)

    hosts = [f"HOST{number}" for number in range(min(nodes, _MAX_EXAMPLE_HOSTS))]
    if nodes > _MAX_EXAMPLE_HOSTS:
        hosts.append("...")
    hosts_override = shlex.quote(f"launcher.hosts=[{','.join(hosts)}]")
    by_hand = job.command("launcher", launcher__master_addr="HOST0", launcher__node_rank="N")
    return (
        f"by Slurm:  {job.command(launcher='slurm')}\n"
        f"by ssh:    {job.command(launcher='ssh')} {hosts_override}\n"
        f"by hand:   {by_hand}  # on each node, N from 0 to {nodes - 1}"
    )
