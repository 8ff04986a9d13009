"""The one entry: hands the arguments to Hydra, and turns the outcome into an exit status."""

import os
import re
import signal
import sys

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from trainer_app.commands import dispatch
from trainer_app.commands.job import Job
from trainer_app.commands.sweep import FOREIGN_LAUNCHER, Sweep
from trainer_app.compat.hydra import headers_read_after_a_bom
from trainer_app.config import compose, saved, verbatim
from trainer_app.errors import Failed, Refused
from trainer_app.launch import remote
from trainer_app.protocol import streams
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Ended, Outcome


def _without_local_rank(arguments: list[str]) -> list[str]:
    """torch.distributed.launch adds it, and sets LOCAL_RANK too."""
    return [
        argument for argument in arguments if not re.fullmatch(r"--local[-_]rank=\d+", argument)
    ]


def run(arguments: list[str]) -> int:
    streams.protect()
    sys.path.insert(0, os.getcwd())
    if arguments == [remote.FLAG]:
        dispatch.as_remote_agent()
        return 0
    Sweep.typed = " ".join(arguments)
    arguments = [verbatim.quote(argument) for argument in _without_local_rank(arguments)]
    sys.argv[1:] = saved.deferred(arguments)
    outcomes = [Outcome("finished")]

    def task(composed: DictConfig) -> None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            raise Refused(FOREIGN_LAUNCHER)
        job, console = Job(compose.load(composed, HydraConfig.get()), arguments), Console()
        for warning in verbatim.yaml_warnings(composed, HydraConfig.get()):
            console.warn(warning)
        outcomes.append(dispatch.execute(job, console))

    os.environ["HYDRA_FULL_ERROR"] = (
        "1"  # Hydra then raises its errors, where it would print them and exit 1
    )
    try:
        with headers_read_after_a_bom():
            hydra.main(config_path=str(compose.CONF), config_name="config", version_base="1.3")(
                task
            )()
    except (Failed, Ended, *compose.ERRORS) as error:
        outcomes.append(
            Outcome.of(error if isinstance(error, Failed | Ended) else compose.explain(error))
        )
        Console().conclude(outcomes[-1])
    except KeyboardInterrupt:
        outcomes.append(Outcome("stopped", signal=signal.SIGINT))
    swept = Sweep.current.conclude() if Sweep.current else 0
    return outcomes[-1].exit_status or swept


def main() -> None:
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
