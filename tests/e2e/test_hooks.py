"""Hooks and callbacks that reach into the run."""

import pytest

from tests.oracle import Plain, arguments, layout
from tests.project.toy import recorded

LIGHTNINGS = "+callbacks.theirs._target_=pytorch_lightning.callbacks."


def stopped_and_resumed(app, *task, step=7):
    app.train(*task, env={"TOY_FAULT": f"SIGTERM:{step - 1}:0"}, expect=143)
    return app.train(*task)


def test_start_hooks_hold_across_a_resume_inside_an_epoch(app):
    task = [*arguments(model="modules.SetUpEachEpoch", epochs=3), *layout("2")]
    alone, run = app.train(*task, into="alone"), stopped_and_resumed(app, *task)
    assert run.weights.equal(alone.weights)
    assert run.result["metrics"]["best"] == -5


def test_parameters_that_are_unfrozen_later_are_reduced(app):
    task = [*arguments(epochs=3), "+callbacks.thaw._target_=modules.Unfreezing"]
    one, many = app.train(*task, into="one"), app.train(*task, *layout("3a2"), into="many")
    assert (one.weights - many.weights).abs().max() < 1e-9 < 1e-3 < Plain(epochs=3).gap(one)
    assert stopped_and_resumed(app, *task, *layout("3a2")).weights.equal(many.weights)


def test_the_users_model_checkpoint_does_not_pass_for_ours(app):
    task = [
        *arguments(schedule="plateau", epochs=4),
        LIGHTNINGS + "ModelCheckpoint",
        "+callbacks.theirs.save_last=true",
    ]
    run = app.train(*task, "launcher.max_restarts=1", env={"TOY_FAULT": "raise:12:0"})
    assert Plain(schedule="plateau", epochs=4).gap(run) < 1e-9
    assert (run.path / "checkpoints" / "ModelCheckpoint" / "last.ckpt").exists()


@pytest.mark.parametrize("size", [7, 2])
def test_all_gather_of_a_modules_own_list_holds_each_sample_once(app, size):
    run = app.train(*arguments(model="modules.Gathering", val=size, epochs=1), *layout("3"))
    assert recorded(app.cwd, "gathered") == [list(range(size))] * 3
    assert "add_image() does nothing" in run.said


def test_all_gather_of_unequal_shares_in_a_step_says_what_to_do(app):
    task = [*arguments(model="modules.GatheringInStep", size=51), *layout("2")]
    assert "data.drop_last=true" in app.train(*task, expect=1).said
    app.train(*task, "data.drop_last=true")


def test_evaluate_uses_the_runs_callbacks_and_their_state(app):
    run = app.train(*arguments(width=16), "+callbacks.swap._target_=modules.Swapping", "callbacks=early_stopping")
    app.run("command=evaluate", "run_dir=run", "~model.width")
    assert run.json("evaluate-val")["metrics"]["val/loss"] == pytest.approx(run.result["metrics"]["val/loss"])


def test_weights_that_an_end_hook_puts_in_place_are_the_result(app):
    run = app.train(*arguments(), "+callbacks.zero._target_=modules.ZeroAtTheEnd", *layout("2"))
    assert not run.checkpoint()["state_dict"]["net.4.weight"].any()
    assert run.curve("val/loss")[10] == run.result["metrics"]["val/loss"] != pytest.approx(Plain().val_loss)


def test_reloading_loaders(app):
    run = stopped_and_resumed(app, *arguments(epochs=4), "+trainer.reload_dataloaders_every_n_epochs=2")
    assert Plain(epochs=4).gap(run) < 1e-9


def test_a_callback_may_not_change_the_global_batch(app):
    more = ["+callbacks.theirs._target_=modules.accumulating"]
    assert "would change the global batch" in app.refused(*arguments(), *more)


def test_a_file_that_is_left_open_is_written_out(app):
    app.run(*arguments(), "+callbacks.open._target_=modules.LeavingOpen")
    assert (app.cwd / "notes.txt").read_text() == "kept"
