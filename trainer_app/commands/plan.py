"""command=plan: what the config decides. It writes nothing, imports no torch and checks no hardware."""

import json
import shlex
from pathlib import Path

from trainer_app.commands.job import Job
from trainer_app.config import secrets
from trainer_app.launch import remote, resources
from trainer_app.plan import batch
from trainer_app.plan.batch import Batch
from trainer_app.plan.plan import Plan, describe_length, stated_workers
from trainer_app.plan.topology import Topology
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs.folder import RunFolder
from trainer_app.runs.naming import OUTPUTS, safe


def stated_batch(job: Job, topology: Topology) -> Batch | None:
    """As far as the config, and the plan of the run in run_dir, tell. Refuses a batch that cannot be met."""
    config = job.config
    saved = RunFolder(Path(config.run_dir).expanduser()).read("plan") if config.run_dir else {}
    from_elsewhere = config.data.global_batch_size == "auto" and config.ckpt_path and not saved
    if not (topology.nodes and topology.devices) or from_elsewhere:
        return None
    return batch.decide(
        config, topology.nodes, topology.devices, saved=saved.get("global_batch_size")
    )


def real_nodes(job: Job, nodes: int) -> str:
    """The commands that run this job on real nodes."""
    job = Job(
        job.config,
        [
            argument
            for argument in job.arguments
            if not argument.startswith(("command=plan", "format="))
        ],
    )
    hosts = ",".join(f"HOST{number}" for number in range(min(nodes, 4))) + ",..." * (nodes > 4)
    return "\n".join([
        f"by Slurm:  {job.command(launcher='slurm')}",
        f"by ssh:    {job.command(launcher='ssh')} {shlex.quote(f'launcher.hosts=[{hosts}]')}",
        f"by hand:   {job.command('launcher', launcher__master_addr='HOST0', launcher__node_rank='N')}"
        f"  # on each node, N from 0 to {nodes - 1}",
    ])  # fmt: skip


def run(
    job: Job,
    topology: Topology,
    console: Console,
    parameters: resources.Parameters = resources.from_launcher,
) -> Outcome:
    config, decided, workers = job.config, stated_batch(job, topology), stated_workers(job.config)
    folder = Path(config.run_dir) if config.run_dir else OUTPUTS / safe(config.name) / "DATE"
    rows = [
        ("data", f"{'auto' if workers['train'] is None else workers['train']} workers per rank"),
        ("run", f"{folder} · {describe_length(config)}"),
    ]
    script = ""
    if topology.role == "submit":
        script = resources.script(parameters(config), folder)
        rows.append(("launch", "sbatch, with this script:"))
    elif topology.role == "ssh":
        rows.append(
            (
                "launch",
                "\n".join(
                    shlex.join(remote.ssh_command(host, config)) for host in config.launcher.hosts
                ),
            )
        )
    elif topology.role == "srun":
        rows.append(("launch", shlex.join(remote.srun_command(topology.count))))
    elif topology.role == "rehearse":
        rows.append(
            (
                "launch",
                f"a rehearsal, as no other node is named. On real nodes:\n{real_nodes(job, topology.count)}",
            )
        )
    plan = Plan(
        topology.launcher,
        topology.nodes,
        topology.devices,
        decided,
        workers,
        batch.fits_itself(config),
        rows=rows,
    )
    if config.format == "json":
        console.line(json.dumps(plan.as_json(), indent=2))
    else:
        console.line(secrets.mask(f"{plan.as_text()}\n{script}".rstrip()))
    return Outcome("finished")
