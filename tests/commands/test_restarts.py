"""What follows when the ranks of a training job have ended. No process is started."""

import pytest

from tests.launch.helpers import config_of
from trainer_app.commands.restarts import End, RestartPolicy, SearchMicrobatch, TrainAgain
from trainer_app.launch.ranks.layout import Layout
from trainer_app.protocol.messages import FitStarted, MicrobatchFound, OutOfMemory
from trainer_app.protocol.outcome import Outcome

AUTO = "data.global_batch_size=64 data.per_device_batch_size=auto trainer.accumulate_grad_batches=auto"
DATASETS = "data.train_dataset._target_=toy.Points"
CRASH = Outcome("failed", "rank 1 was killed", "crash")


def policy_of(overrides="", max_microbatch=None, nodes=1, devices=2):
    return RestartPolicy(config_of(f"{AUTO} {DATASETS} {overrides}"), max_microbatch, Layout(nodes, devices))


def fit(size=64, first_step=0, can_accumulate=True):
    return FitStarted(first_step, size, can_accumulate)


def out_of_memory(step=0, evaluating=False):
    return Outcome("failed", "rank 0 raised", "memory", "a trace", result=OutOfMemory(step, evaluating))


def found(size):
    return Outcome("finished", result=MicrobatchFound(size))


def test_restarts_are_counted_until_they_run_out():
    policy = policy_of("launcher.max_restarts=2")
    assert [policy.after_training(CRASH, fit(), stop_requested=False) for _ in range(3)] == [
        TrainAgain("restarting from the last checkpoint (1 of 2)", CRASH),
        TrainAgain("restarting from the last checkpoint (2 of 2)", CRASH),
        End(CRASH),
    ]


@pytest.mark.parametrize(
    ("outcome", "stop_requested"),
    [
        (CRASH, True),
        (Outcome("finished"), False),
        (Outcome("stopped", signal=15), False),
        (Outcome("refused", "bad input"), False),
        (Outcome("failed", "the loss is nan", "error"), False),
        (Outcome("failed", "node 1 died", "lost"), False),
    ],
)
def test_what_a_restart_cannot_help_ends_the_job(outcome, stop_requested):
    assert policy_of("launcher.max_restarts=2").after_training(outcome, fit(), stop_requested) == End(outcome)


@pytest.mark.parametrize(("first_step", "step"), [(0, 0), (0, 1), (500, 501)])
def test_memory_that_runs_out_early_is_searched_once_and_then_halved(first_step, step):
    policy = policy_of()
    search = policy.after_training(out_of_memory(step), fit(64, first_step), False)
    assert isinstance(search, SearchMicrobatch) and search.too_large == 64
    assert policy.after_search(search, found(13), seconds=1.25) == TrainAgain("13 fit (found in 1.2 s); starting again")
    assert policy.max_microbatch == 13
    assert isinstance(policy.after_training(out_of_memory(step), fit(13, first_step), False), TrainAgain)
    assert policy.max_microbatch == 7


@pytest.mark.parametrize(("step", "max_microbatch"), [(2, None), (0, 64)])
def test_memory_that_runs_out_late_or_after_an_earlier_search_is_halved(step, max_microbatch):
    policy = policy_of(max_microbatch=max_microbatch)
    assert policy.after_training(out_of_memory(step), fit(), False) == TrainAgain(
        f"out of memory after step {step} with 64 samples per device: "
        "restarting from the last checkpoint with at most 32, which is the same run"
    )
    assert policy.max_microbatch == 32


def test_a_smaller_microbatch_uses_up_no_restart():
    policy = policy_of("launcher.max_restarts=1")
    policy.after_training(out_of_memory(9), fit(), False)
    assert policy.after_training(CRASH, fit(32), False).message.endswith("(1 of 1)")


def test_an_evaluation_batch_that_follows_the_microbatch_shrinks_with_it():
    policy = policy_of("data.eval_batch_size=auto")
    policy.after_training(out_of_memory(9, evaluating=True), fit(), False)
    assert policy.max_microbatch == 32


@pytest.mark.parametrize(
    ("overrides", "evaluating", "started", "advice"),
    [
        ("data.eval_batch_size=512", True, fit(), "Lower data.eval_batch_size."),
        ("", False, None, "The model itself does not fit. trainer.strategy=fsdp"),
        ("", False, fit(1, can_accumulate=False), "Not even one sample fits. Use trainer.precision"),
        ("", False, fit(can_accumulate=False), "Manual optimization cannot accumulate"),
        ("data.per_device_batch_size=64", False, fit(), "Set data.per_device_batch_size and"),
    ],
)
def test_advice_takes_the_place_of_the_trace_where_nothing_can_shrink(overrides, evaluating, started, advice):
    policy = policy_of(f"launcher.max_restarts=2 {overrides}")
    outcome = policy.after_training(out_of_memory(0, evaluating), started, False).outcome
    assert outcome.error.startswith(f"out of memory: rank 0 raised\n{advice}")
    assert (outcome.trace, outcome.exit_status) == (None, 1)


def test_a_search_that_finds_nothing_gives_up_with_the_first_failure():
    policy = policy_of()
    search = policy.after_training(out_of_memory(), fit(), False)
    error = policy.after_search(search, found(0), 1).outcome.error
    assert error.startswith("out of memory: rank 0 raised\nNot even one sample fits.")


@pytest.mark.parametrize("outcome", [CRASH, Outcome("stopped", signal=2)])
def test_a_search_that_does_not_finish_ends_the_job(outcome):
    policy = policy_of("launcher.max_restarts=2")
    search = policy.after_training(out_of_memory(), fit(), False)
    assert policy.after_search(search, outcome, 1) == End(outcome)


KILLED = Outcome("failed", "rank 1 was killed by SIGKILL.", "crash")
FSDP = "trainer.strategy=fsdp"


@pytest.mark.parametrize(
    ("overrides", "outcome", "started"),
    [
        ("", out_of_memory(), None),
        ("", out_of_memory(), fit(1)),
        ("", out_of_memory(), fit(None)),
        ("", out_of_memory(), fit(can_accumulate=False)),
        ("data.per_device_batch_size=64", out_of_memory(), fit()),
        ("data.microbatches_per_step=2", out_of_memory(), fit()),
        ("", KILLED, None),
    ],
)
def test_sharding_is_advised_unless_it_is_on(overrides, outcome, started):
    assert FSDP in policy_of(overrides).after_training(outcome, started, False).outcome.error
    error = policy_of(f"{overrides} {FSDP}").after_training(outcome, started, False).outcome.error
    assert (FSDP in error, "trainer.shard_units" in error) == (False, True)


@pytest.mark.parametrize("outcome", [found(0), out_of_memory(), KILLED])
def test_sharding_is_advised_when_the_search_runs_out_of_memory(outcome):
    policy = policy_of()
    search = policy.after_training(out_of_memory(), fit(), False)
    assert FSDP in policy.after_search(search, outcome, 1).outcome.error


@pytest.mark.parametrize(
    ("within", "nodes", "devices", "advice"),
    [
        ("job", 1, 1, "One device holds the whole model"),
        ("job", 2, 2, "Add devices, which"),
        ("node", 2, 2, "Set trainer.shard_within=job"),
        ("node", 1, 2, "Add devices to the node"),
    ],
)
def test_the_advice_under_fsdp_fits_the_layout(within, nodes, devices, advice):
    policy = policy_of(f"{FSDP} trainer.shard_within={within}", nodes=nodes, devices=devices)
    assert advice in policy.after_training(out_of_memory(), None, False).outcome.error
