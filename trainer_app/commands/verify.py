"""command=verify: a few steps on the layout and on one process, then a stop and a resume."""

from trainer_app.commands.job import Job
from trainer_app.commands.restarts import End, RestartPolicy
from trainer_app.commands.starting_point import with_given_start
from trainer_app.config.schema import Config
from trainer_app.launch.agent import Agent
from trainer_app.launch.ranks.layout import Layout
from trainer_app.protocol.messages import TrainTask
from trainer_app.protocol.outcome import Ended, Outcome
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
    try:
        return script.verify(agent, start)
    except runs.FirstRunOutOfMemory as error:
        raise Ended(_with_advice(error, job.config, agent.ranks.layout)) from None


def _with_advice(error: runs.FirstRunOutOfMemory, config: Config, layout: Layout) -> Outcome:
    """Returns the outcome with which training would give up, or else the run's own."""
    policy = RestartPolicy(config, max_microbatch=None, layout=layout)
    decision = policy.after_training(error.outcome, error.fit, stop_requested=True)
    if isinstance(decision, End):
        return decision.outcome
    return error.outcome
