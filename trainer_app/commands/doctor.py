"""command=doctor: checks the machines and the network between them, without training."""

from trainer_app.commands.job import Job
from trainer_app.doctor import reduce, script
from trainer_app.launch.agent import Agent
from trainer_app.protocol.outcome import Outcome

load_entry = reduce.load_entry
join_settings = script.join_settings


def run(agent: Agent, job: Job) -> Outcome:
    """Does one agent's part of the checks."""
    return script.examine(agent)
