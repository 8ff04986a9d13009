"""What `command=doctor` does, in order. Every agent takes each step, and the first one judges."""

import time
from dataclasses import asdict

from trainer_app.doctor import clock, machines, ports, reduce, survey
from trainer_app.doctor.findings import Findings
from trainer_app.doctor.survey import Survey
from trainer_app.launch.agent import Agent
from trainer_app.plan.plan import table
from trainer_app.protocol.outcome import Outcome

_LEAST = 1.0  # seconds, below which ranks are not worth starting


def prepare(agent: Agent) -> None:
    """What would end a training job at the roll call is let through, to be named along with all else."""
    agent.same_versions = agent.checks_interface = False
    clock.schedule(agent)


def examine(agent: Agent) -> Outcome:
    findings, nodes = Findings(), agent.seat.nodes
    with clock.alarm(agent):
        deadline, own = clock.end_of_checks(agent), survey.of_machine(agent)
        survey.add_folder(own, agent, deadline)
        survey.add_gpus(own, agent, deadline)
        surveys = [Survey(**each) for each in agent.collect(asdict(own))]
        if agent.first:
            agent.console.line(
                table([machines.row(each, agent.config) for each in surveys if each.leads])
            )
            machines.judge(surveys, agent.config, findings)
        reachable = nodes == 1 or ports.check(agent, own, surveys, deadline, findings)
        if not agent.share(lambda: reachable and machines.can_start(surveys)):
            if findings.faults:
                agent.console.line(
                    table([("reduce", "not tried: the ranks could not start or connect")])
                )
            else:
                findings.no_time("the all-reduce")
        elif agent.share(lambda: deadline - time.monotonic() < _LEAST):
            findings.no_time("the all-reduce")
        elif rows := reduce.check(agent, own, surveys, deadline, findings):
            agent.console.line(table(rows))
        return Outcome(
            **agent.share(lambda: asdict(findings.outcome(agent.config.launcher.timeout)))
        )
