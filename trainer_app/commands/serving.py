"""Runs a job's command as one of the job's agents."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, replace

from trainer_app.commands import surviving
from trainer_app.commands.job import Job
from trainer_app.config.schema import Config
from trainer_app.launch import agent
from trainer_app.launch.agent import Agent, Conclude
from trainer_app.launch.ranks.entry import EntryFunction
from trainer_app.launch.rendezvous.joining import JoinSettings
from trainer_app.plan.topology import Topology
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome

_REGROUP_TIMEOUT = 30.0  # seconds that node 0 waits for the other survivors of a loss


def _usual_join_settings(config: Config, topology: Topology) -> JoinSettings:
    return JoinSettings(timeout=config.launcher.timeout)


@dataclass(frozen=True)
class Command:
    """A command that runs on ranks."""

    run: Callable[[Agent, Job], Outcome]  # every agent calls it
    load_entry: Callable[[], EntryFunction]  # imports what the ranks need
    join_settings: Callable[[Config, Topology], JoinSettings] = _usual_join_settings


def command_of(job: Job) -> Command:
    """Returns the job's command. It imports only that one's modules, and none imports torch."""
    match job.config.command:
        case "train":
            from trainer_app.commands import train

            return Command(train.run, train.load_entry)
        case "evaluate":
            from trainer_app.commands import inference

            return Command(inference.evaluate, inference.load_evaluate_entry)
        case "predict":
            from trainer_app.commands import inference

            return Command(inference.predict, inference.load_predict_entry)
        case "export":
            from trainer_app.commands import export

            return Command(export.run, export.load_entry)
        case "verify":
            from trainer_app.commands import verify

            return Command(verify.run, verify.load_entry)
        case "doctor":
            from trainer_app.commands import doctor

            return Command(doctor.run, doctor.load_entry, doctor.join_settings)
    raise ValueError(f"command={job.config.command} does not run on ranks")


def serve(
    job: Job,
    topology: Topology,
    console: Console,
    listener: socket.socket | None = None,
    conclude: Conclude = agent.show_outcome,
) -> Outcome:
    """Joins the job in this process, runs its command, and shows and returns the outcome."""
    command = command_of(job)
    settings = command.join_settings(job.config, topology)
    if surviving.minimum(job):
        settings = replace(settings, drops_frozen=True)
    if job.lost_nodes and topology.index == 0:  # more may have gone at the same moment
        settings = replace(settings, timeout=min(settings.timeout, _REGROUP_TIMEOUT))

    def work(joined: Agent) -> Outcome:
        if job.requeue_signal:
            joined.stop_requests.record(job.requeue_signal)
        return command.run(joined, job)

    return agent.serve(work, job.config, topology, console, settings, listener, conclude)
