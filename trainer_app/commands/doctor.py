"""command=doctor: checks the machines and the network between them, without training."""

from trainer_app.commands.job import Job
from trainer_app.doctor import reduce, script
from trainer_app.launch.agent import Agent
from trainer_app.protocol.outcome import Outcome

load_entry = reduce.load_entry
prepare = script.prepare


def run(agent: Agent, job: Job) -> Outcome:
    return script.examine(agent)
