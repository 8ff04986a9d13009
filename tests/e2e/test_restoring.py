"""Guarantee 3, whatever hooks, callbacks, optimizers and loaders a run has."""

import shutil

import pytest
import torch

from tests import exact
from tests.exact import EVERYTHING
from tests.harness import ROOT
from tests.oracle import arguments, layout
from tests.stock import ours, stock

STEPS = 9  # two epochs of two steps, one of three, and part of another
TASK = [*EVERYTHING, f"trainer.max_steps={STEPS}"]


def stop_in(step):
    return {"env": {"TOY_FAULT": f"SIGTERM:{step - 1}:0:always"}, "expect": 143}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_stop_at_any_step_and_at_every_step_changes_nothing(app, ranks):
    task = [*TASK, f"trainer.devices={ranks}"]
    alone = exact.outcome(app.train(*task, into="alone"))
    for step in range(1, STEPS):
        for folder in f"once-{step}", "again-and-again":
            run = app.train(*task, into=folder, **stop_in(step))
            assert (run.result["global_step"], "not restored" in run.said) == (step, False), run.said
        assert exact.outcome(app.train(*task, into=f"once-{step}")) == alone, f"stopped in step {step}"
    assert exact.outcome(app.train(*task, into="again-and-again")) == alone


@pytest.fixture(scope="module")
def alone(module_app):
    return module_app.train(*TASK)


@pytest.mark.parametrize("length", [3, 4, 7], ids=["inside an epoch", "validated at its end", "not yet validated"])
def test_a_finished_run_that_is_lengthened_is_the_longer_run(app, alone, length):
    app.train(*EVERYTHING, f"trainer.max_steps={length}")
    run = app.train(*TASK)
    assert exact.state(run) == exact.state(alone)
    assert exact.logged(run)[length:] == exact.logged(alone)[length:]


@pytest.mark.parametrize("name", ["Rewritten", "SwapsAtTheEnd"])
def test_a_lengthened_run_goes_on_from_before_its_end_hooks(app, name):
    alone = ours(app, name, into="alone")
    ours(app, name, "trainer.max_steps=4")
    assert ours(app, name).ends == alone.ends


def test_a_table_that_follows_the_length_is_made_anew(app):
    ours(app, "Tabled")
    run = ours(app, "Tabled", "trainer.max_epochs=3")
    assert run.checkpoint()["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.01)
    assert "model.rates is as the start hooks have now set it" in run.said


def test_a_branch_does_not_write_into_its_parents_folder(app):
    parent = ours(app, "KeepsAPath", stop=2, into="parent")
    branch = ours(app, "KeepsAPath", "ckpt_path=parent/checkpoints/last.ckpt")
    assert [(run.path / "step.txt").read_text() for run in (parent, branch)] == ["2", "6"]


def test_an_iterator_and_a_large_table_that_have_moved_on_are_named(app):
    ours(app, "BeyondSaving", stop=2)
    said = ours(app, "BeyondSaving").said
    assert ("model.unlabelled had changed" in said, "model.table had changed" in said) == (True, True)


def test_a_run_that_dies_in_its_end_hooks_runs_them_again(app):
    task = [*arguments(), "trainer.max_steps=8", "+callbacks.end._target_=modules.DyingAtTheEnd"]
    (app.cwd / "died").touch()
    alone = app.train(*task, into="alone")
    (app.cwd / "died").unlink()
    assert app.train(*task, expect=1).checkpoint()["state_dict"]["net.4.weight"].any()
    run = app.train(*task)
    assert not run.checkpoint()["state_dict"]["net.4.weight"].any()
    assert (exact.state(run), exact.logged(run)) == (exact.state(alone), exact.logged(alone))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("Averaged", [4]),
        ("BestSoFar", [4, 5]),
        ("Curriculum", [5]),
        ("Mining", [1, 5, 7]),
        ("StatefulSampler", [2, 3, 5]),
        ("GrowingData", [2, 4]),
        ("Rewritten", [2, 4]),
        ("Modal", [2, 3]),
        ("Wrapped", [2, 4]),
        ("Staged", [4, 7, 9, 10]),
        ("Swa", [5, 6, 9]),
        ("Pruned", [4, 6]),
        ("AccumulatesByHand", [2, 4]),
        ("Aliased", [2]),
        ("OddContainers", [2, 4]),
        ("ReachesOut", [7]),
        ("SavesItsAdapter", [2]),
    ],
)
def test_a_habit_survives_stops(app, name, stops):
    alone = ours(app, name, into="alone")
    for step in stops:
        assert ours(app, name, stop=step).result["global_step"] == step
    run = ours(app, name)
    assert run.ends == alone.ends
    assert "not restored" not in run.said
    if name not in ("Mining", "GrowingData", "AccumulatesByHand"):  # stock draws, and counts, in its own way
        expected = stock(app.cwd, name)
        assert run.ends == [{key: pytest.approx(value, abs=1e-12) for key, value in expected.items()}]


def test_an_averaged_run_of_the_first_release_continues(app):
    """tests/stored/format-1-averaged was stopped in step 4 by the first release. Never write it again."""
    shutil.copytree(ROOT / "tests" / "stored" / "format-1-averaged", app.cwd / "run")
    run = ours(app, "Averaged")
    assert "continuing from step 4" in run.said
    assert run.ends[0]["values"] == pytest.approx(stock(app.cwd, "Averaged")["values"], abs=1e-12)


def test_an_averaged_run_branches_off_from_the_users_own_checkpoint(app):
    saver = "+callbacks.own={_target_:pytorch_lightning.callbacks.ModelCheckpoint,dirpath:own,filename:x}"
    alone = ours(app, "Averaged", saver, "+callbacks.own.every_n_train_steps=4", into="alone")
    assert ours(app, "Averaged", "ckpt_path=own/x.ckpt").ends == alone.ends


def test_a_save_hook_that_changes_the_weights_leaves_no_trace(app):
    assert ours(app, "Modal", "checkpoint.every_n_steps=1").ends == ours(app, "Modal", into="alone").ends


def test_an_object_that_cannot_be_saved_is_named_and_its_flag_is_not_restored(app):
    ours(app, "OpensLazily", stop=2)
    assert "model.file was a TextIOWrapper" in ours(app, "OpensLazily").said


def test_a_deadline_belongs_to_its_own_start(app):
    ours(app, "HasDeadline", stop=2, env={"SECONDS_LEFT": 0})
    assert ours(app, "HasDeadline", env={"SECONDS_LEFT": 1000}).result["global_step"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["OwnHead", "ShardedOptimizer", "Adversarial"])
def test_what_each_rank_has_to_itself_is_restored(app, name):
    task = [name, *layout("2"), "data.global_batch_size=8"]
    alone = ours(app, *task, into="alone")
    assert (alone.ends[0] != alone.ends[1]) == (name == "OwnHead")
    ours(app, *task, stop=2)
    run = ours(app, *task)
    assert (run.ends, "not restored" in run.said) == (alone.ends, False)


def test_on_other_ranks_the_plan_names_what_differed_between_them(app):
    app.train(*TASK, *layout("3"), **stop_in(3))
    run = app.train(*TASK, *layout("2"))
    assert "model.losses differed between the ranks" in run.said
    assert (
        run.curve("seen")[4] - run.curve("seen")[2] == 20
    )  # an epoch's samples, which three ranks and then two counted


def test_weights_that_are_edited_in_a_checkpoint_are_used(app):
    run = app.train(*arguments(), **stop_in(9))
    checkpoint = run.checkpoint()
    checkpoint["state_dict"]["net.4.bias"] += 100
    torch.save(checkpoint, app.cwd / "edited.ckpt")
    shutil.rmtree(run.path)
    assert app.train(*arguments(), "ckpt_path=edited.ckpt").curve("train/loss")[10] > 1000
