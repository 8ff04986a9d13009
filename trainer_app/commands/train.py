"""command=train: trains, and starts the ranks again after a crash or with a smaller microbatch."""

import time
import uuid
from contextlib import suppress
from dataclasses import replace

from trainer_app.commands import node_history, results, starting_point, surviving, testing
from trainer_app.commands.claim import Claim, claimed
from trainer_app.commands.job import Job
from trainer_app.commands.restarts import End, RestartPolicy, SearchMicrobatch, TrainAgain
from trainer_app.launch.agent import Agent
from trainer_app.launch.ranks.entry import EntryFunction
from trainer_app.launch.ranks.facts import RunFacts
from trainer_app.launch.ranks.preload import preloading
from trainer_app.protocol.messages import FindMicrobatchTask, FitStarted, TrainTask
from trainer_app.protocol.outcome import Ended, Outcome


def load_entry() -> EntryFunction:
    """Imports and returns the function that the ranks train with."""
    with preloading():
        from trainer_app.training import fit
    return fit.main


def run(agent: Agent, job: Job) -> Outcome:
    """Does one agent's part of a training job."""
    with claimed(agent, job) as claim:
        job = job.in_folder(claim.main_folder.path)
        process_id = job.identity or uuid.uuid4().hex
        outcome = agent.rounds.share(
            "whether the run has finished",
            lambda: results.already_trained(job, claim.main_folder),
            as_type=Outcome | None,
        )
        if outcome is None:
            facts = RunFacts()
            try:
                outcome = _train(agent, job, claim, facts, process_id)
            except Ended as ended:
                outcome = ended.outcome
            has_finished = outcome.status == "finished"  # on all agents, whatever comes next
            outcome = _record(agent, job, claim, facts, outcome)
            if not has_finished:
                return outcome
        if job.config.test:
            return testing.after_training(agent, job, claim, outcome, process_id)
        return outcome


def _record(agent: Agent, job: Job, claim: Claim, facts: RunFacts, outcome: Outcome) -> Outcome:
    """Has the first agent write the result, unless the job never began."""
    if outcome.status in ("refused", "stopped"):
        claim.unused = not _has_begun(agent, facts)
    if agent.first and not claim.unused:
        nodes_left = agent.membership.assignment.nodes - len(outcome.lost)
        sequel = surviving.too_few(job, nodes_left)
        return results.record(job, claim.main_folder, outcome, facts, sequel)
    return outcome


def _train(agent: Agent, job: Job, claim: Claim, facts: RunFacts, process_id: str) -> Outcome:
    """Starts the ranks as often as the restart policy says, and returns the last outcome."""
    folder = claim.main_folder
    max_microbatch = agent.rounds.share(
        "the microbatch that fits", lambda: folder.read("plan").get("fitted_batch_size")
    )
    policy = RestartPolicy(job.config, max_microbatch, agent.ranks.layout)
    lost_nodes = node_history.lost_nodes(agent, job, folder)
    while True:
        task = agent.rounds.share(
            "the starting point",
            lambda: starting_point.next_task(job, folder, process_id, agent.console),
            as_type=TrainTask,
        )
        entry = load_entry()
        task = replace(
            task,
            max_microbatch=policy.max_microbatch,
            lost_nodes=lost_nodes,
            planned_ranks=node_history.planned_ranks(agent, job, folder),
        )
        outcome = agent.ranks.run(
            entry,
            task,
            job.config,
            agent.console,
            log_folder=claim.node_folder.logs,
            facts=facts,
            saves=True,
        )
        if not outcome.retryable:  # a node may be lost, so no round can be held
            return outcome

        fit, stop_signal = agent.rounds.share(
            "what is known of the failed start",
            lambda: (facts.fit, agent.stop_requests.number),
            as_type=tuple[FitStarted | None, int],
        )
        decision = policy.after_training(outcome, fit, stop_requested=bool(stop_signal))
        if isinstance(decision, SearchMicrobatch):
            decision = _search(agent, job, task, policy, decision)
        if isinstance(decision, End):
            return decision.outcome
        if decision.failure:
            agent.console.conclude(decision.failure)
        agent.console.line(decision.message)


def _search(
    agent: Agent, job: Job, task: TrainTask, policy: RestartPolicy, search: SearchMicrobatch
) -> TrainAgain | End:
    """Looks for the largest microbatch that fits, on ranks that are then thrown away."""
    agent.console.line(search.message)
    started = time.monotonic()
    with preloading():
        from trainer_app.training import find_microbatch
    search_task = FindMicrobatchTask(task, search.too_large)
    outcome = agent.ranks.run(find_microbatch.main, search_task, job.config, agent.console)
    return policy.after_search(search, outcome, seconds=time.monotonic() - started)


def _has_begun(agent: Agent, facts: RunFacts) -> bool:
    """Returns whether training has written to the run folder, which only the first agent knows."""
    with suppress(Ended):  # a node that is lost by now changes nothing about how the job ended
        return agent.rounds.share("whether training began", lambda: facts.begun)
    return facts.begun
