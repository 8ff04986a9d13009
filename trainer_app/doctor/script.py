"""What `command=doctor` does, in order. Every agent takes each step, and the first one judges."""

import time
from dataclasses import replace

from trainer_app.config.schema import Config
from trainer_app.doctor import ports, reduce, survey_faults, time_budget
from trainer_app.doctor.findings import Findings
from trainer_app.doctor.survey import Survey, take_survey
from trainer_app.doctor.survey_table import survey_table
from trainer_app.launch.agent import Agent
from trainer_app.launch.rendezvous.joining import JoinSettings
from trainer_app.plan.plan import table
from trainer_app.plan.topology import Topology
from trainer_app.protocol.outcome import Outcome

_MIN_REDUCE_SECONDS = 1.0  # with less time left, ranks are not worth starting


def join_settings(config: Config, topology: Topology) -> JoinSettings:
    """Returns the settings for the doctor's roll call.

    They let through what would end a training job there, so that it is named with all else.
    """
    settings = time_budget.join_settings(config, topology)
    return replace(settings, same_versions=False, check_interface=False)


def examine(agent: Agent) -> Outcome:
    """Checks the machines, the ports and an all-reduce. Returns the same outcome on every agent."""
    findings = Findings()
    with time_budget.alarm(agent):
        deadline = time_budget.agree_on_deadline(agent)

        survey = take_survey(agent, deadline)
        surveys = agent.rounds.collect("the surveys", survey, as_type=Survey)
        if agent.first:
            agent.console.line(survey_table(surveys, agent.config))
            survey_faults.judge(surveys, agent.config, findings)

        reachable = True
        if agent.membership.assignment.nodes > 1:
            reachable = ports.check(agent, survey, surveys, deadline, findings)

        can_start = agent.rounds.share(
            "whether ranks can start", lambda: reachable and survey_faults.ranks_can_start(surveys)
        )
        if not can_start:
            _explain_skipped_reduce(agent, findings)
        elif _time_is_up(agent, deadline):
            findings.add_unchecked("the all-reduce")
        else:
            reduce.check(agent, survey, surveys, deadline, findings)

        timeout = agent.config.launcher.timeout
        return agent.rounds.share("the findings", lambda: findings.outcome(timeout), Outcome)


def _explain_skipped_reduce(agent: Agent, findings: Findings) -> None:
    """Says why no ranks start. Without a fault, an earlier check must have run out of time."""
    if findings.faults:
        agent.console.line(table([("reduce", "not tried: the ranks could not start or connect")]))
    else:
        findings.add_unchecked("the all-reduce")


def _time_is_up(agent: Agent, deadline: float) -> bool:
    """Returns the first agent's answer, so that all agents start ranks or none does."""
    return agent.rounds.share(
        "whether time is up", lambda: deadline - time.monotonic() < _MIN_REDUCE_SECONDS
    )
