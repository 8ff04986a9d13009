"""Sweeps that need no cluster."""

import os
import re
import signal
import statistics

import pytest

from tests.harness import until
from tests.launch.helpers import OPTUNA, SLOW, check, check_optuna, free_port, table, witness, witnessed
from tests.oracle import Plain, arguments

SWEEP = ["-m", *arguments(), "run_dir=sweep"]


def test_each_job_runs_once_with_its_values_on_every_rank(app):
    done = app.run(*SWEEP, "trainer.devices=2", "+model.lr=0.01,0.05", witness(), env={"OMP_NUM_THREADS": 2})
    assert witnessed(app, "lr") == [0.01, 0.05] * 2
    for lr in 0.01, 0.05:
        check(app[f"sweep/model.lr-{lr}"], "local", 1, 2, lr=lr)
        assert table(done.out)[f"model.lr-{lr}"] == ["finished", "10", f"{Plain(lr=lr).val_loss:.6g}"]
    assert "mean" not in done.out


def means(text):
    """Returns the words of each row of a sweep's table of means, by the jobs' pattern."""
    rows = re.findall(r"(?m)^\d+ +(\S*\*) +(.*)", text)
    return {pattern: cells.split() for pattern, cells in rows}


def test_seeds_are_ranked_by_their_mean_in_the_table_and_the_report(app):
    losses = {lr: [Plain(lr=lr, seed=seed).val_loss for seed in (1, 2)] for lr in (0.01, 0.05)}
    ranked = sorted(losses, key=lambda lr: statistics.mean(losses[lr]))
    command = [*SWEEP, "+model.lr=0.01,0.05", "seed=1,2", "+fold=${seed}", "+part=${fold}", "name=toy-${part}"]
    done = app.run(*command)
    assert list(means(done.out).items()) == [
        (f"model.lr-{lr}_seed-*", [f"{statistics.mean(losses[lr]):.6g}", f"{statistics.stdev(losses[lr]):.3g}", "2"])
        for lr in ranked
    ]
    assert list(table(done.out)) == [f"model.lr-{lr}_seed-{seed}" for lr in ranked for seed in (1, 2)]
    assert list(means(app.run("command=report", "run_dir=sweep").out)) == list(means(done.out))


def test_a_seed_that_diverges_is_named_in_the_table_and_the_report(app):
    done = app.run(*SWEEP, "seed=1,0", env={"TOY_FAULT": "nan:2:0"}, expect=1)
    assert means(done.out) == {"seed-*": [f"{Plain().val_loss:.6g}", "-", "1", "of", "2", "seed", "1", "diverged"]}
    assert "Seed 1 diverged at step 3." in app.run("command=report", "run_dir=sweep").out


def test_the_largest_sweep_says_its_count_and_starts(app):
    stopped = app.run(*SWEEP, "seed=range(10000)", env={"TOY_FAULT": "SIGTERM:3:0"}, expect=143)
    assert stopped.out.startswith("a sweep of 10,000 jobs\n")
    assert list(table(stopped.out)) == ["seed-0"]


def test_editing_a_file_does_not_change_later_jobs(app, tmp_path):
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    for name in "a", "b":
        (tmp_path / "conf" / "experiment" / f"{name}.yaml").write_text("# @package _global_\nseed: 1\n")
    edit = f"+callbacks.edit={{_target_:edges.Rewrites,file:'{tmp_path}/conf/experiment/b.yaml',text:broken}}"
    app.run("--config-dir", tmp_path / "conf", *SWEEP, "experiment=a,b", "+model.lr=0.01,0.05", edit)
    check(app["sweep/experiment-b_model.lr-0.05"], "local", 1, 1, seed=1)


def test_layouts_are_swept(app):
    app.run(*SWEEP, "trainer.num_nodes=1,2", "trainer.devices=2")
    check(app["sweep/trainer.num_nodes-1"], "local", 1, 2)
    check(app["sweep/trainer.num_nodes-2"], "rehearsal", 2, 2)


def test_a_failed_job_does_not_stop_the_others(app):
    done = app.run(*SWEEP, "model._target_=launching.Picky", "+model.lr=0.02,0.05", "trainer.devices=2", expect=1)
    assert "rank 1 on" in done.err and "planted fault" in done.err
    assert [row[0] for row in table(done.out).values()] == ["failed", "finished"]
    check(app["sweep/model.lr-0.05"], "local", 1, 2)


def test_a_signal_stops_the_sweep_and_the_same_command_goes_on(app):
    command = [*SWEEP, "seed=0,1,2", witness()]
    app.run("-m", *arguments(), "run_dir=sweep", "seed=0,0")
    finished = app["sweep/seed-0"].path / "checkpoints" / "last.ckpt"
    written = finished.stat().st_mtime_ns
    stopped = app.run(*command, env={"TOY_FAULT": "SIGTERM:3:0"}, expect=143)
    assert [row[0] for row in table(stopped.out).values()] == ["finished", "stopped"]
    assert not app["sweep/seed-2"].path.exists()
    app.run(*command)
    assert witnessed(app, "step") == [0, 4, 0]
    assert finished.stat().st_mtime_ns == written
    for seed in range(3):
        check(app[f"sweep/seed-{seed}"], "local", 1, 1, seed=seed)


def test_a_signal_in_a_jobs_last_step_stops_the_sweep_too(app):
    started = app.start(*SWEEP, "seed=0,1", "trainer.max_steps=2", SLOW)
    until((app.cwd / "training-here").exists)
    os.kill(started.pid, signal.SIGTERM)
    assert list(table(started.wait(143).out)) == ["seed-0"]


def test_a_sweep_that_was_started_once_per_rank_has_one_folder(app):
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = ["-m", *arguments(model="launching.Picky"), "+model.lr=0.01,0.02,0.05"]
    for rank in [app.start(*command, env=env | {"RANK": rank}) for rank in range(2)]:
        rank.wait(1)
    (folder,) = app.cwd.glob("outputs/*/*")
    for lr in 0.01, 0.05:
        check(app[folder / f"model.lr-{lr}"], "env", 1, 2, lr=lr)


def test_a_sweep_of_evaluations_applies_its_overrides_to_the_runs_model(app):
    app.run(*SWEEP, "seed=0,1", "+model.width=5")
    command = ["-m", "command=evaluate", "run_dir=sweep", "seed=0,1"]
    assert "size mismatch" in app.run(*command, "~model.width", expect=2).err
    assert "Did you mean model.width" in app.run(*command, "model.widht=5", expect=2).err


def test_experiments_from_a_config_dir_are_swept_and_then_evaluated(app, tmp_path):
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    for name, seed in ("a", 1), ("b", 2):
        (tmp_path / "conf" / "experiment" / f"{name}.yaml").write_text(f"# @package _global_\nseed: {seed}\n")
    command = ["--config-dir", tmp_path / "conf", *SWEEP, "experiment=a,b"]
    app.run(*command)
    app.run(*command, "command=evaluate")
    for name, seed in ("a", 1), ("b", 2):
        scores = app[f"sweep/experiment-{name}"].json("evaluate-val")["metrics"]
        assert scores["val/loss"] == pytest.approx(Plain(seed=seed).val_loss, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "submitit_local"])
def test_optuna_gets_the_objective_and_goes_on_after_a_failed_trial(app, launcher):
    done = app.run(*SWEEP, *OPTUNA, f"hydra/launcher={launcher}", "trainer.devices=2", expect=1)
    check_optuna(app, done)
    assert "rank 1 on" in done.err
    check(app["sweep/model.lr-0.05"], "local", 1, 2)


def test_optuna_is_told_of_an_objective_that_is_not_logged(app):
    done = app.run(*SWEEP, *OPTUNA[:2], "hydra.sweeper.n_jobs=1", "seed=choice(1,2)", "objective=val/acc", expect=1)
    assert "objective=val/acc is not logged" in done.err and "val/loss" in done.err
    assert "Traceback" not in done.text


@pytest.mark.slow
def test_ctrl_c_saves_a_job_of_submitit_local(app):
    started = app.start(*SWEEP, "hydra/launcher=submitit_local", "trainer.max_epochs=100", SLOW)
    until((app.cwd / "training-here").exists)
    os.killpg(started.pid, signal.SIGINT)
    started.wait(130)
    run = app["sweep/job"]
    assert run.result["status"] == "stopped"
    assert run.checkpoint()["global_step"] == run.result["global_step"]


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("trainer.devices=1,2 hydra/launcher=submitit_slurm", "Use launcher=slurm"),
        ("trainer.devices=1,2 hydra/launcher=submitit_local", "Use launcher=slurm"),
        (
            "trainer.num_nodes=2 hydra/launcher=submitit_slurm hydra.launcher.nodes=3",
            "hydra.launcher.nodes=3, but trainer.num_nodes is 2",
        ),
        (
            "trainer.devices=4 hydra/launcher=submitit_slurm hydra.launcher.tasks_per_node=2",
            "hydra.launcher.tasks_per_node=2, but trainer.devices is 4",
        ),
        ("launcher=slurm hydra/launcher=submitit_slurm", "are both set"),
        ("launcher=slurm launcher.wait=false hydra/sweeper=optuna seed=choice(1,2)", "launcher.wait=false"),
        ("seed=0,-1", "seed=-1 is not valid"),
        ("seed=range(2000,-2,-1) hydra.sweeper.max_batch_size=1", "seed=-1 is not valid"),
        ("+mine=1,0 trainer.devices=${mine}", "trainer.devices=0 is not valid"),
        ("launcher=slurm trainer.devices=1,auto", "Give a count"),
        ("seed=range(1000) +model.lr=range(1000)", "1,000,000 jobs (1,000 of seed × 1,000 of +model.lr)"),
        ("seed=shuffle(range(1000000000000))", "the limit is 10,000"),
        ("+model.lr=range(0,1,1e-12)", "the limit is 10,000"),
        ("seed=range(0,5,0)", "never ends"),
        ("seed=range(0)", "has no jobs"),
        ("+model.lr=interval(0,1)", "hydra/sweeper=optuna"),
    ],
)
@pytest.mark.slow
def test_a_sweep_is_refused_before_any_job_starts(app, more, words):
    assert words in app.refused(*SWEEP, *more.split())


def test_a_plan_shows_each_jobs_batch_script_and_writes_nothing(app):
    ours = app.run(*SWEEP, "command=plan", "launcher=slurm", "trainer.num_nodes=2,5", "trainer.devices=2").out
    assert ours.index("#SBATCH --nodes=2") < ours.index("#SBATCH --nodes=5")
    hydras = ["hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=90", "hydra.launcher.mem_gb=8"]
    said = app.run(*SWEEP, "command=plan", *hydras, "trainer.num_nodes=3", "trainer.devices=4").out
    for option in "nodes=3", "gpus-per-node=4", "time=90", "mem=8G":
        assert f"#SBATCH --{option}\n" in said
    assert not list(app.cwd.iterdir())
