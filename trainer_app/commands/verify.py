"""command=verify: a few steps on the layout and on one process, then a stop and a resume."""

from trainer_app.commands.claim import existing_file
from trainer_app.commands.job import Job
from trainer_app.launch.agent import Agent
from trainer_app.protocol.outcome import Outcome
from trainer_app.verify import runs, script

load_entry = runs.load_entry


def run(agent: Agent, job: Job) -> Outcome:
    def start() -> dict[str, str | None]:
        return {
            "checkpoint": existing_file("ckpt_path", job.config.ckpt_path),
            "init_from": existing_file("init_from", job.config.init_from),
        }

    return script.verify(agent, agent.share(start))
