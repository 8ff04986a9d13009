"""What `command=doctor` does, in order. Every agent takes each step, and the first one judges."""

import time
from dataclasses import asdict, replace

from trainer_app.config.schema import Config
from trainer_app.doctor import clock, machines, ports, reduce, survey
from trainer_app.doctor.findings import Findings
from trainer_app.doctor.survey import Survey
from trainer_app.launch.agent import Agent
from trainer_app.launch.rendezvous.joining import JoinSettings
from trainer_app.plan.plan import table
from trainer_app.plan.topology import Topology
from trainer_app.protocol.outcome import Outcome

_LEAST = 1.0  # seconds, below which ranks are not worth starting


def join_settings(config: Config, topology: Topology) -> JoinSettings:
    """Lets through what would end a training job at the roll call, to be named with all else."""
    return replace(clock.schedule(config, topology), same_versions=False, check_interface=False)


def examine(agent: Agent) -> Outcome:
    findings, nodes = Findings(), agent.membership.assignment.nodes
    with clock.alarm(agent):
        deadline, own = clock.end_of_checks(agent), survey.of_machine(agent)
        survey.add_folder(own, agent, deadline)
        survey.add_gpus(own, agent, deadline)
        surveys = [Survey(**each) for each in agent.rounds.collect("the surveys", asdict(own))]
        if agent.first:
            agent.console.line(
                table([machines.row(each, agent.config) for each in surveys if each.leads])
            )
            machines.judge(surveys, agent.config, findings)
        reachable = nodes == 1 or ports.check(agent, own, surveys, deadline, findings)
        if not agent.rounds.share(
            "whether ranks can start", lambda: reachable and machines.can_start(surveys)
        ):
            if findings.faults:
                agent.console.line(
                    table([("reduce", "not tried: the ranks could not start or connect")])
                )
            else:
                findings.no_time("the all-reduce")
        elif agent.rounds.share("whether time is up", lambda: deadline - time.monotonic() < _LEAST):
            findings.no_time("the all-reduce")
        elif rows := reduce.check(agent, own, surveys, deadline, findings):
            agent.console.line(table(rows))
        return agent.rounds.share(
            "the findings", lambda: findings.outcome(agent.config.launcher.timeout), as_type=Outcome
        )
