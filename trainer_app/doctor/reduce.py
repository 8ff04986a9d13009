"""A real all-reduce, on ranks that are started as training's are."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainer_app.doctor import slowness
from trainer_app.doctor.findings import Findings, rate, size
from trainer_app.doctor.survey import Survey
from trainer_app.launch.agent import Agent
from trainer_app.launch.ranks.entry import EntryFunction
from trainer_app.launch.ranks.preload import preloading
from trainer_app.plan.batch import count
from trainer_app.protocol.channel import FrameReader, frame
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank

_STUCK = 90.0  # seconds in one stage, after which it is not waited for
_SUSPECT = 8.0  # with less, a stage that has not ended may only have lacked time
_FIX = (
    "Set launcher.interface, and open the high ports between all nodes.\n"
    "On GPUs, +launcher.env.NCCL_DEBUG=INFO with command=train shows why.\n"
    "Try +launcher.env.NCCL_IB_DISABLE=1 or +launcher.env.NCCL_P2P_DISABLE=1."
)
_STAGES = {"connecting": "the ranks do not connect", "reducing": "the all-reduce does not end"}


@dataclass(frozen=True)
class ReduceTask:
    """Time an all-reduce until `deadline`, and write how far it came to the descriptor `pipe`."""

    deadline: float
    pipe: int


@dataclass(frozen=True)
class _RankState:
    """How far a rank came, and what it measured."""

    state: dict[str, Any]


def load_entry() -> EntryFunction:
    """Returns the ranks' function. They import torch themselves, so that a slow import is named."""
    with preloading():
        return main


def _work(rank: Rank, state: dict[str, Any]) -> None:
    def reach(stage: str, **results: Any) -> None:
        state.update(results, stage=stage, since=time.monotonic())

    try:
        from trainer_app.distributed.group import Group
        from trainer_app.doctor import measure

        reach("connecting")
        group = Group(rank.place)
        reach("reducing", backend=group.device.backend, world=group.world_size)
        reach("timing", latency=measure.latency(group))
        reach("timing", links=measure.links(group, rank.place.nodes))
        reach("done", bandwidth=measure.bus_bandwidth(group) if group.world_size > 1 else None)
    except Exception as error:
        state["error"] = " ".join(str(error).split())[:300] or type(error).__name__


def main(rank: Rank, task: ReduceTask) -> Outcome:
    """Says how far it came through `pipe`, which works when the network does not.

    A collective cannot be interrupted, so the work is a thread's.
    """
    state: dict[str, Any] = {"stage": "importing", "since": time.monotonic()}
    thread = threading.Thread(target=_work, args=(rank, state), daemon=True)
    thread.start()
    while thread.is_alive() and time.monotonic() < min(task.deadline, state["since"] + _STUCK):
        thread.join(0.02)
    report = _RankState(state | {"waited": time.monotonic() - state["since"]})
    os.write(task.pipe, frame(report).encode())
    return Outcome("finished")


def check(
    agent: Agent, own: Survey, surveys: list[Survey], deadline: float, findings: Findings
) -> list[tuple[str, str]]:
    """Returns rows to show. Those, `surveys` and `findings` are the first agent's."""
    agent.ranks.assign_gpus(agent.config, agent.console, own.visible)
    ours, theirs = os.pipe()
    os.set_blocking(ours, False)
    said = b""
    try:
        outcome = agent.ranks.run(
            load_entry(), ReduceTask(deadline, theirs), agent.config, agent.console
        )
        with suppress(BlockingIOError):
            said = os.read(ours, 2**20)
    finally:
        os.close(ours)
        os.close(theirs)
    if outcome.status == "stopped" or outcome.cause == "lost":
        raise Ended(outcome)
    reports = FrameReader(_RankState).feed(said)
    states = agent.rounds.collect("how far the ranks came", [report.state for report in reports])
    if not agent.first:
        return []
    if outcome.error:
        findings.fault("the all-reduce", outcome.error)
        return []
    return _judge(
        [(survey, state) for survey, own in zip(surveys, states, strict=True) for state in own],
        findings,
    )


def _judge(ranks: list[tuple[Survey, dict[str, Any]]], findings: Findings) -> list[tuple[str, str]]:
    states = [state for _, state in ranks]
    errors = [(survey.who, state["error"]) for survey, state in ranks if "error" in state]
    waiting = [(survey, state) for survey, state in ranks if state["stage"] in _STAGES]
    for who, error in errors[:1]:
        findings.fault(who, f"the all-reduce failed: {error}\n{_FIX}")
    importing = [(survey, state) for survey, state in ranks if state["stage"] == "importing"]
    if not errors and importing:  # the others wait for those
        findings.no_time("the all-reduce")
        for who in dict.fromkeys(
            survey.who for survey, state in importing if state["waited"] >= _STUCK
        ):
            findings.fault(
                who,
                f"importing torch takes over {_STUCK:g} s.\nInstall it on a faster file system.",
            )
    elif not errors and waiting and all(state["waited"] >= _SUSPECT for _, state in waiting):
        stage = min((state["stage"] for _, state in waiting), key=list(_STAGES).index)
        for who in dict.fromkeys(
            survey.who for survey, state in waiting if state["stage"] == stage
        ):
            findings.fault(who, f"{_STAGES[stage]}.\n{_FIX}")
    elif not errors and any(state["stage"] != "done" for state in states):
        findings.no_time("the all-reduce" if waiting else "the bandwidth")
    rows, first = [], states[0]
    if "latency" in first:
        parts = [
            f"{count(first['world'], 'rank')} over {first['backend']}",
            f"latency {first['latency'] * 1e3:.3g} ms",
        ]
        if first.get("bandwidth"):
            parts.append(
                f"bus bandwidth {rate(first['bandwidth'][0])} at {size(first['bandwidth'][1])}"
            )
        rows.append(("reduce", " · ".join(parts)))
    if links := {(a, b): speed for state in states for a, b, speed in state.get("links", [])}:
        rows.append(
            (
                "links",
                f"{rate(min(links.values()))} to {rate(max(links.values()))} between neighbouring nodes",
            )
        )
        slowness.judge(
            links, {survey.node: survey.who for survey, _ in ranks}, first["backend"], findings
        )
    return rows
