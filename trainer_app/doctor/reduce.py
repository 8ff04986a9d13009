"""An agent's part of the trial all-reduce, whose ranks are started as training's are."""

import os
from contextlib import suppress

from trainer_app.doctor import reduce_rank, reduce_results
from trainer_app.doctor.findings import Findings
from trainer_app.doctor.progress import RankProgress
from trainer_app.doctor.reduce_rank import ReduceTask
from trainer_app.doctor.reduce_results import RankReport
from trainer_app.doctor.survey import Survey
from trainer_app.launch.agent import Agent
from trainer_app.launch.ranks.entry import EntryFunction
from trainer_app.launch.ranks.preload import preloading
from trainer_app.plan.plan import table
from trainer_app.protocol.channel import FrameReader
from trainer_app.protocol.outcome import Ended, Outcome

_READ_SIZE = 2**20  # more than a pipe holds


def load_entry() -> EntryFunction:
    """Returns the ranks' function. They import torch themselves, so that a slow import is named."""
    with preloading():
        return reduce_rank.main


def check(
    agent: Agent, survey: Survey, surveys: list[Survey], deadline: float, findings: Findings
) -> None:
    """Runs the ranks, shows what they measured, and adds what went wrong to `findings`.

    Every agent must call it, with its own `survey`. `surveys` and `findings` only count on the
    first agent.
    """
    agent.ranks.assign_gpus(agent.config, agent.console, survey.gpus.count)
    outcome, written = _run_ranks(agent, deadline)
    if outcome.status == "stopped" or outcome.cause == "lost":
        raise Ended(outcome)
    progress_by_agent = agent.rounds.collect(
        "how far the ranks came", FrameReader(RankProgress).feed(written), list[RankProgress]
    )
    if not agent.first:
        return
    if outcome.error:
        findings.add_fault("the all-reduce", outcome.error)
        return

    reports = []
    for agent_survey, agent_progress in zip(surveys, progress_by_agent, strict=True):
        for progress in agent_progress:
            reports.append(RankReport(agent_survey.node, agent_survey.node_name, progress))
    reduce_results.judge(reports, findings)
    if rows := reduce_results.table_rows(reports):
        agent.console.line(table(rows))


def _run_ranks(agent: Agent, deadline: float) -> tuple[Outcome, bytes]:
    """Returns how the ranks ended, and what this agent's ranks wrote to their pipe."""
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    written = b""
    try:
        task = ReduceTask(deadline, write_end)
        outcome = agent.ranks.run(load_entry(), task, agent.config, agent.console)
        with suppress(BlockingIOError):
            written = os.read(read_end, _READ_SIZE)
    finally:
        os.close(read_end)
        os.close(write_end)
    return outcome, written
