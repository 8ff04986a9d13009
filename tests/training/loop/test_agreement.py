"""The ranks' agreement on stopping. The ranks are threads."""

import itertools
from dataclasses import fields

import pytest

from tests.threads import on_ranks
from trainer_app.training.loop.agreement import NO_REASON, Reasons, StepAgreement

VOTE = "the vote between steps"


def run_steps(early=None, late=None, seconds=0.001, always_votes=False, meets=True, logged=()):
    """Takes five steps on three ranks. Returns what each step agreed on, and the number of votes after the first.

    `early` and `late` map a step to a reason that rank 1 gets before and after that step's meeting.
    """

    def run(group):
        own = NO_REASON
        clock = itertools.count(step=seconds)
        agreement = StepAgreement(group, lambda wait: own, lambda: always_votes, lambda: next(clock))
        agreed = []
        for step in range(5):
            if group.rank == 1:
                own = (early or {}).get(step, own)
            if meets:
                assert agreement.sum_weights([group.rank, 1]) == [3, 3]
            if group.rank == 1:
                own = (late or {}).get(step, own)
            agreed.append(agreement.after_step(own.should_stop, force_vote=step in logged))
            if own.should_stop:  # the loop overwrites trainer.should_stop with what was agreed
                own = Reasons(should_stop=agreed[-1].should_stop)
        return agreed, group.tags.count(VOTE) - 1

    first, *others = on_ranks(3, run)
    assert others == [first, first]
    return first


def test_short_steps_without_a_reason_have_no_vote():
    assert run_steps() == ([NO_REASON] * 5, 0)


@pytest.mark.parametrize("name", [each.name for each in fields(Reasons)])
def test_one_ranks_reason_is_everyones_after_that_step(name):
    reason = Reasons(**{name: 15 if name == "signal" else True})
    agreed, _ = run_steps(early={2: reason})
    assert agreed[:3] == [NO_REASON, NO_REASON, reason]


@pytest.mark.parametrize("reason", [Reasons(signal=15), Reasons(should_stop=True)])
def test_a_reason_after_the_meeting_waits_one_step_and_is_not_lost(reason):
    agreed, _ = run_steps(late={2: reason})
    assert agreed[:4] == [NO_REASON, NO_REASON, NO_REASON, reason]


@pytest.mark.parametrize("setting", [{"seconds": 0.2}, {"always_votes": True}, {"meets": False}, {"logged": range(5)}])
def test_where_every_step_has_a_vote_a_late_reason_does_not_wait(setting):
    reason = Reasons(should_stop=True)
    agreed, votes = run_steps(late={2: reason}, **setting)
    assert (agreed[:3], votes) == ([NO_REASON, NO_REASON, reason], 4)


def test_a_vote_joins_the_reasons_of_all_ranks():
    own = [Reasons(signal=2), Reasons(signal=15, save_is_due=True), Reasons(cannot_write=True)]
    agreed = on_ranks(3, lambda group: StepAgreement(group, lambda wait: own[group.rank], lambda: False).vote())
    assert agreed == [Reasons(signal=15, save_is_due=True, cannot_write=True)] * 3


def test_only_some_reasons_interrupt_the_run():
    interrupting = [each.name for each in fields(Reasons) if Reasons(**{each.name: True}).interrupts]
    assert interrupting == ["signal", "out_of_time", "cannot_write"]
