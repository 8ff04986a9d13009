"""test=true, ckpt_path=best and ckpt_path=last, and the scores that a run folder keeps."""

import json
import shutil

import pytest

from tests.launch.helpers import free_port
from tests.oracle import Plain, arguments, layout

TEST_DATA = "+data.test_dataset={_target_:toy.Points,size:11}"
# The validation loss rises in the second epoch, so the best checkpoint is not the last.
MONITOR = ["checkpoint.monitor=val/loss"]
TASK = [*arguments(), TEST_DATA, *MONITOR]


def loss_after(epochs, samples=11):
    return pytest.approx(Plain(epochs=epochs, val=samples).val_loss, abs=1e-9)


@pytest.fixture(scope="module")
def trained(module_app):
    run = module_app.train(*TASK)
    assert (run.checkpoint("best")["global_step"], run.checkpoint()["global_step"]) == (5, 10)
    return run.path


@pytest.fixture
def run(app, trained):
    shutil.copytree(trained, app.cwd / "run")
    return app["run"]


def kept(run):
    return [json.loads(path.read_text()) for path in sorted(run.path.glob("evaluations/*.json"))]


# test=true


@pytest.mark.parametrize(("more", "epochs"), [([*MONITOR, *layout("2")], 1), ([], 2)])
def test_the_best_checkpoint_is_tested_or_else_the_last(app, more, epochs):
    run = app.train(*arguments(), TEST_DATA, "test=true", *more)
    scores = run.json("evaluate-test")
    assert (scores["global_step"], scores["samples"]) == (5 * epochs, 11)
    assert scores["metrics"] == {"test/loss": loss_after(epochs)}
    assert run.result["metrics"]["test/loss"] == loss_after(epochs)
    assert run.result["metrics"]["val/loss"] == loss_after(2, samples=7)
    assert Plain().gap(run) < 1e-9


def test_a_finished_run_is_tested_once_for_each_checkpoint_and_data(app, run):
    assert "test: 11 samples" in app.train(*TASK, "test=true").said
    assert run.result["metrics"]["test/loss"] == loss_after(1)
    again = app.train(*TASK, "test=true").said
    assert "test: 11 samples" not in again and "test/loss" in again
    app.train(*TASK, "test=true", "data.test_dataset.size=3")
    assert run.result["metrics"]["test/loss"] == loss_after(1, samples=3)
    assert [scores["samples"] for scores in kept(run)] == [11, 3]


def test_a_stopped_run_is_not_tested(app):
    task = [*arguments(), TEST_DATA, "test=true"]
    run = app.train(*task, env={"TOY_FAULT": "SIGTERM:3:0"}, expect=143)
    assert not (run.path / "evaluate-test.json").exists()
    assert app.train(*task).json("evaluate-test")["metrics"]["test/loss"] == loss_after(2)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "status"), [("raise", 1), ("SIGTERM", 143)])
def test_a_test_that_is_cut_short_leaves_the_run_finished(app, fault, status):
    task = [*arguments(model="tested.Faulty"), TEST_DATA, "test=true"]
    run = app.train(*task, env={"TEST_FAULT": fault}, expect=status)
    assert "no scores yet" in run.said
    assert run.result["status"] == "finished"
    assert app.train(*task).result["metrics"]["test/loss"] == loss_after(2)


def test_what_cannot_be_tested_is_refused_before_training(app):
    assert "has no test_step()" in app.refused(*arguments(model="exported.Base"), TEST_DATA, "test=true")
    assert "data.test_dataset is not set" in app.refused(*arguments(), "test=true")
    assert "toy has no Pints" in app.refused(*arguments(), "+data.test_dataset._target_=toy.Pints", "test=true")
    own = ["model=custom", "model._target_=toy.Net", "data=custom", "+data.module._target_=exported.Data"]
    assert "Data has no test_dataloader()" in app.refused(*own, "test=true")
    assert "enable_checkpointing" in app.refused(*TASK, "test=true", "+trainer.enable_checkpointing=false")


@pytest.mark.slow
def test_a_job_tests_its_own_checkpoint_that_holds_objects(app):
    run = app.train(*arguments(model="modules.Pickling"), TEST_DATA, "test=true")
    assert run.result["metrics"]["test/loss"] == loss_after(2)


@pytest.mark.slow
def test_a_sweep_ranks_by_a_test_score(app):
    said = app.run("-m", *arguments(), TEST_DATA, "test=true", "objective=test/loss", "+model.lr=0.05", "run_dir=s").out
    assert ["finished", "10", f"{Plain(val=11).val_loss:.6g}"] in [line.split()[-3:] for line in said.splitlines()]


@pytest.mark.slow
def test_nodes_without_a_shared_folder(app):
    meet = ["trainer.num_nodes=2", "launcher.master_addr=127.0.0.1", f"launcher.master_port={free_port()}"]
    nodes = []
    for number in range(2):
        (app.cwd / str(number)).mkdir()
        command = [*TASK, *meet, "test=true", "run_dir=run", f"launcher.node_rank={number}"]
        nodes.append(app.start(*command, cwd=app.cwd / str(number)))
    for node in nodes:
        node.wait()
    assert app["0/run"].json("evaluate-test")["metrics"]["test/loss"] == loss_after(1)
    assert [path.name for path in (app.cwd / "1/run").iterdir()] == ["logs"]


# ckpt_path=best and ckpt_path=last


def test_the_scores_of_every_checkpoint_and_data_are_kept(app, run):
    released = {"format_version": 1, "metrics": {"val/loss": 9.0}, "samples": 1, "global_step": 2}
    (run.path / "evaluate-val.json").write_text(json.dumps(released))
    for more in (
        ["ckpt_path=last"],
        ["ckpt_path=last", "data.val_dataset.size=3"],
        ["ckpt_path=best"],
        ["ckpt_path=best"],
    ):
        app.run("command=evaluate", "run_dir=run", *more)
    earlier, best, last, other_data = kept(run)
    assert earlier == released
    assert best == run.json("evaluate-val") and best.keys() > released.keys()
    assert best["checkpoint"] == "run/checkpoints/best.ckpt"
    assert best["metrics"]["val/loss"] == loss_after(1, samples=7)
    assert last["metrics"]["val/loss"] == loss_after(2, samples=7)
    assert other_data["metrics"]["val/loss"] == loss_after(2, samples=3)
    assert "data.val_dataset.size=3" in other_data["command"]


def test_a_file_of_that_name_comes_first(app, run):
    shutil.copy(run.path / "checkpoints/last.ckpt", app.cwd / "best")
    app.run("command=evaluate", "run_dir=run", "ckpt_path=best")
    assert run.json("evaluate-val")["global_step"] == 10


@pytest.mark.slow
def test_predictions_of_another_checkpoint_are_never_mixed_in(app, run):
    command = ["command=predict", "run_dir=run", "+data.predict_dataset={_target_:toy.Points,size:3}"]
    assert "best.ckpt · step 5" in app.run(*command, "ckpt_path=best").out
    assert "another checkpoint" in app.refused(*command, "ckpt_path=last")


def test_best_rewinds_once(app, run):
    task = [*TASK, "ckpt_path=best"]
    assert "continuing from step 5" in app.train(*task, env={"TOY_FAULT": "SIGTERM:6:0"}, expect=143).said
    assert "continuing from step 7" in app.train(*task).said
    assert "already finished" in app.train(*task).said
    assert Plain().gap(run) < 1e-9
    assert [path.name for path in run.path.glob("checkpoints/set-aside-*")] == ["set-aside-1"]


@pytest.mark.slow
def test_last_continues(app, run):
    assert "already finished" in app.train(*TASK, "ckpt_path=last").said
    assert "continuing from step 10" in app.train(*TASK, "ckpt_path=last", "trainer.max_epochs=3").said
    assert Plain(epochs=3).gap(run) < 1e-9


def test_a_name_that_stands_for_nothing_is_refused(app, run):
    for command in "train", "evaluate", "predict", "export", "verify":
        assert "run_dir, which is not set" in app.refused(*TASK, f"command={command}", "ckpt_path=best")
    assert "holds no checkpoint" in app.refused(*TASK, "ckpt_path=last", "run_dir=new")
    assert "holds no checkpoint" in app.refused(*TASK, "ckpt_path=best", "run_dir=new", "launcher=slurm")
    best = run.path / "checkpoints/best.ckpt"
    best.write_bytes(best.read_bytes()[:1000])
    assert "best.ckpt is damaged" in app.refused("command=evaluate", "ckpt_path=best", "run_dir=run")
    best.unlink()
    assert "checkpoint.monitor" in app.refused(*TASK, "ckpt_path=best", "run_dir=run")
