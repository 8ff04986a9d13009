"""A secret is masked where it is stored or shown, and never where it is used."""

import subprocess

import pytest

from tests.launch.helpers import check, free_port, witness, witnessed
from tests.oracle import arguments
from trainer_app.config import secrets

SECRET = "s3cret-for-this-test"


def test_a_monitor_that_equals_a_secret_still_picks_the_best_checkpoint(app):
    run = app.train(*arguments(), "checkpoint.monitor=val/loss", env={"METRIC_KEY": "val/loss"})
    assert (run.path / "checkpoints" / "best.ckpt").exists()
    assert "monitor: ${oc.env:METRIC_KEY}" in (run.path / "config.yaml").read_text()


def test_a_status_that_equals_a_secret_is_kept(app):
    check(app.train(*arguments(), env={"STAGE_KEY": "finished"}), "local", 1, 1)


def test_a_refusal_and_a_plan_show_no_secret(app):
    env = {"MY_TOKEN": SECRET}
    assert "seed=${oc.env:MY_TOKEN} is not valid" in app.refused(f"seed={SECRET}", env=env)
    assert "init_from=${oc.env:MY_TOKEN} is not a file" in app.refused(*arguments(), f"init_from={SECRET}", env=env)
    setup = f"launcher.setup=['login {SECRET}']"
    said = app.run("command=plan", "launcher=slurm", f"launcher.account={SECRET}", setup, env=env).text
    assert SECRET not in said
    assert "--account=${oc.env:MY_TOKEN}" in said and "login ${MY_TOKEN}" in said


def test_a_sweep_stores_no_secret(app):
    note = f"+callbacks.witness.note={SECRET}"
    env = [f"+launcher.env.OTHER_TOKEN={SECRET}"]
    said = app.run("-m", *arguments(), witness(), note, *env, "run_dir=sweep", env={"MY_TOKEN": SECRET}).text
    assert witnessed(app, "note") == [SECRET] and "looks like a secret" not in said
    files = [path for path in (app.cwd / "sweep").rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("line", ["echo {}", "echo 'a {} b'", 'echo "it\'s {}"', "echo \\'{}", "echo 'a\\' {}"])
def test_a_setup_line_does_the_same_without_holding_the_secret(monkeypatch, line):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    typed = line.format(SECRET)
    stored = secrets.for_shell(typed)
    assert SECRET not in stored
    assert subprocess.check_output(["bash", "-c", stored]) == subprocess.check_output(["bash", "-c", typed])


@pytest.mark.parametrize("set_in", [0, 1])
def test_a_run_continues_where_the_variable_is_set_only_once(app, set_in):
    env = [{}, {}]
    env[set_in] = {"PLAN_KEY": "exponential"}
    app.train(*arguments(epochs=1, schedule="exponential"), env=env[0])
    assert app.train(*arguments(schedule="exponential"), env=env[1]).result["global_step"] == 10
    changed = arguments(schedule="exponential-too")
    assert "model.schedule was" in app.refused(*changed, "run_dir=run", env={"PLAN_KEY": "exponential"})


@pytest.mark.parametrize("set_on", [0, 1])
def test_nodes_agree_where_the_variable_is_set_on_one(app, set_on):
    meet = ["trainer.num_nodes=2", "launcher.master_addr=127.0.0.1", f"launcher.master_port={free_port()}"]
    command = [*arguments(), *meet, "name=research", "run_dir=run"]
    env = [{}, {}]
    env[set_on] = {"SSH_KEY_NAME": "research"}
    for node in [app.start(*command, f"launcher.node_rank={rank}", env=env[rank]) for rank in range(2)]:
        node.wait()
    check(app["run"], "manual", 2, 1)
