"""command=verify: a few steps on the layout and on one process, then a stop and a resume."""

from trainer_app.commands.job import Job
from trainer_app.commands.starting_point import with_given_start
from trainer_app.launch.agent import Agent
from trainer_app.protocol.messages import TrainTask
from trainer_app.protocol.outcome import Outcome
from trainer_app.verify import runs, script

load_entry = runs.load_entry


def run(agent: Agent, job: Job) -> Outcome:
    """Does one agent's part of the comparison."""
    start = agent.rounds.share(
        "the starting point",
        # Each run gets its own folder.
        lambda: with_given_start(TrainTask(folder=""), job.config, agent.console),
        as_type=TrainTask,
    )
    return script.verify(agent, start)
