"""Hands a command line to Hydra, and turns the outcome into an exit status."""

import os
import re
import signal
import sys
from collections.abc import Callable

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from trainer_app import importing
from trainer_app.commands import argument_checks, completion, dispatch, primary_config
from trainer_app.commands.job import Job
from trainer_app.commands.sweep import FOREIGN_LAUNCHER, Sweep
from trainer_app.compat.hydra import headers_read_after_a_bom
from trainer_app.config import compose, saved, verbatim
from trainer_app.errors import Failed, Refused
from trainer_app.launch.starters import remote_agent
from trainer_app.protocol import streams
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Ended, Outcome


def _without_local_rank(arguments: list[str]) -> list[str]:
    """Drops the flag that torch.distributed.launch adds. It sets LOCAL_RANK too."""
    return [
        argument for argument in arguments if not re.fullmatch(r"--local[-_]rank=\d+", argument)
    ]


def run(arguments: list[str]) -> int:
    """Runs a command line, and returns its exit status."""
    streams.protect()
    sys.path.insert(0, os.getcwd())
    if arguments == [remote_agent.FLAG]:
        dispatch.as_remote_agent()
        return 0
    Sweep.typed = " ".join(arguments)
    arguments = [verbatim.quote(argument) for argument in _without_local_rank(arguments)]
    Sweep.arguments = arguments

    def run_job(composed: DictConfig) -> Outcome:
        console = Console()
        return dispatch.execute(job_of(composed, arguments, console), console)

    try:
        outcome = under_hydra(arguments, run_job)
    except (Failed, Ended) as error:
        outcome = Outcome.of(error)
        Console().conclude(outcome)
    except KeyboardInterrupt:
        outcome = Outcome("stopped", signal=signal.SIGINT)
    sweep_status = 0
    if Sweep.current:
        sweep_status = Sweep.current.conclude()
    return outcome.exit_status or sweep_status


def under_hydra(arguments: list[str], run_job: Callable[[DictConfig], Outcome]) -> Outcome:
    """Has Hydra compose the config, and returns what `run_job` makes of it. It sets `sys.argv`.

    Hydra calls no task for its own flags, such as --help, nor for a sweep that `Sweep` runs.
    """
    outcome = Outcome("finished")
    refusal: Exception | None = None

    def task(composed: DictConfig) -> None:
        nonlocal outcome, refusal
        try:
            outcome = run_job(composed)
        except (Failed, Ended, *compose.ERRORS) as error:
            refusal = error  # Hydra would print the overrides before it, secrets included

    arguments = importing.for_hydra(arguments)
    sys.argv[1:] = saved.deferred(completion.with_config_dir(arguments))
    # With this, Hydra raises its errors, where it would print them and exit with 1.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        argument_checks.check(arguments)
        with primary_config.folder(arguments) as folder, headers_read_after_a_bom():
            decorate = hydra.main(config_path=str(folder), config_name="config", version_base="1.3")
            decorate(task)()
        if refusal:
            raise refusal
    except compose.ERRORS as error:
        raise compose.explain(error) from None
    return outcome


def job_of(composed: DictConfig, arguments: list[str], console: Console) -> Job:
    """Checks the config that Hydra has just composed, and returns its job."""
    hydra_config = HydraConfig.get()
    if hydra_config.mode == RunMode.MULTIRUN:
        raise Refused(FOREIGN_LAUNCHER)
    job = Job(compose.load(composed, hydra_config), arguments)
    for warning in verbatim.yaml_warnings(composed, hydra_config):
        console.warn(warning)
    return job
