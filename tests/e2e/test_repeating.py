"""config_from, and the record of what made a run."""

import json
import shutil
import socket
import subprocess
from importlib.metadata import version

import pytest
import torch
import yaml

from tests.harness import PROJECT, ROOT
from tests.oracle import Plain, arguments, layout
from trainer_app.runs.git import read_state

STOP = {"env": {"TOY_FAULT": "SIGTERM:2:0"}, "expect": 143}
TINY_GPT = ["model.layers=1", "model.width=8", "model.sample_bytes=0", "trainer.max_steps=1", "data.num_workers=0"]


def saved(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())


def test_config_from_continues_runs_again_and_takes_overrides(app):
    app.train(*arguments(lr=0.02), "seed=3", **STOP)
    continued = app.train("config_from=run")
    assert "continuing from step 3" in continued.said
    assert Plain(lr=0.02, seed=3).gap(continued) < 1e-9

    again = app.train("config_from=run", "trainer=cpu", *layout("2"), into="again")
    assert Plain(lr=0.02, seed=3).gap(again) < 1e-9
    assert again.plan["world_size"] == 2

    app.run("-m", "config_from=run", "model.lr=0.01,0.03", "run_dir=sweep")
    assert Plain(lr=0.03, seed=3).gap(app["sweep/model.lr-0.03"]) < 1e-9

    assert "model.lr was 0.02 and is now 0.5" in app.refused("config_from=run", "run_dir=run", "model.lr=0.5")
    assert "unknown key model.rate" in app.refused("config_from=run", "model.rate=0.5")
    assert "config_from=run" in app.refused("--config-dir", "run", "--config-name", "config")
    assert "such as sweep/model.lr-0.01" in app.refused("config_from=sweep")


def test_typed_values_reach_the_keys_that_followed_from_them(app):
    for name in "ab":
        (app.cwd / f"{name}.txt").write_text(name * 5000)
    first = saved(app.train(*TINY_GPT, "data.path=a.txt", "name=seed${seed}", "+launcher.env.RATE='1e-4'"))
    same = saved(app.train("config_from=run", into="same"))
    assert same == first | {"config_from": "run", "run_dir": "same"}

    other = saved(app.train("config_from=same", "data.path=b.txt", "model.context=8", "seed=1", into="other"))
    assert (other["data"]["train_dataset"]["path"], other["data"]["val_dataset"]["context"]) == ("b.txt", 8)
    assert other["name"] == "seed1"


def test_a_run_is_repeated_into_its_new_folder(app):
    app.train(*arguments(model="configured.Keeps", epochs=1), "+model.out=${run_dir}/sample.txt")
    (app.cwd / "run" / "sample.txt").unlink()
    app.run("config_from=run")
    assert [path.parts[-4] for path in app.cwd.rglob("sample.txt")] == ["outputs"]


def test_a_batch_that_followed_from_the_layout_is_kept(app):
    app.train(*arguments(batch=None), "data.per_device_batch_size=6", *layout("2"))
    assert Plain(batch=12).gap(app.train("config_from=run", "trainer.devices=1", into="again")) < 1e-9


def test_a_batch_is_kept_whatever_layout_the_run_ended_on(app):
    task = [*arguments(batch=None), "data.per_device_batch_size=6"]
    app.train(*task, **STOP)

    def planned_batch(*typed):
        return json.loads(app.run("config_from=run", *typed, "command=plan", "format=json").out)["global_batch_size"]

    assert planned_batch("trainer.devices=2", "+trainer.limit_val_batches=1") == 6
    app.train(*task, *layout("2"))
    assert planned_batch() == 6


def test_the_same_command_continues_a_run_whose_keys_it_adds_and_deletes(app):
    app.train(*arguments(), "+trainer.detect_anomaly=false", **STOP)
    command = ["config_from=run", "+trainer.profiler=simple", "~trainer.detect_anomaly"]
    app.train(*command, env={"TOY_FAULT": "SIGTERM:5:0"}, expect=143)
    assert Plain().gap(app.train(*command)) < 1e-9


def test_a_rewound_run_is_repeated_from_the_weights_that_it_began_with(app):
    task = [*arguments(), "checkpoint.monitor=val/loss"]
    app.train(*task, into="base")
    app.train(*task, "init_from=base/checkpoints/last.ckpt")
    run = app.train(*task, "ckpt_path=best")
    assert torch.equal(app.train("config_from=run", into="again").weights, run.weights)


def test_a_secret_that_is_no_longer_set_is_named(app):
    task = [*arguments(model="configured.Keeps", epochs=1), "+model.token=${oc.env:MY_TOKEN}"]
    assert "MY_TOKEN" not in app.train(*task, env={"MY_TOKEN": "0123456789abcdef"}).said
    assert "warning: the run's config reads MY_TOKEN" in app.train("config_from=run", into="again").said


def test_a_config_is_read_as_the_user_has_edited_it(app):
    file = app.train(*arguments(lr=0.02)).path / "config.yaml"
    text = file.read_text().replace("lr: 0.02", "lr: 1e-2").replace("callbacks: {}", "callbacks:")
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Plain(lr=0.01).gap(app.train("config_from=run", into="again")) < 1e-9


def test_a_rewind_is_no_part_of_what_is_repeated(app):
    task = [*arguments(), "checkpoint.every_n_steps=4"]
    earlier, _ = sorted((app.train(*task).path / "checkpoints").glob("step-*"), key=lambda path: path.stat().st_mtime)
    app.train(*task, f"ckpt_path={earlier}")
    assert min(app.train("config_from=run", into="again").curve("train/loss")) == 1


def test_a_run_of_the_first_release_is_repeated(app):
    shutil.copytree(ROOT / "tests" / "stored" / "first-release" / "run", app.cwd / "old")
    plan = json.loads(app.run("config_from=old", "command=plan", "format=json").out)
    assert plan["global_batch_size"] == app["old"].plan["global_batch_size"]


@pytest.mark.parametrize(
    ("typed", "words"),
    [(["config_from=nowhere"], "config_from=nowhere is not a run"), (["-m", "config_from=a,b"], "several runs")],
)
def test_what_is_no_run_is_refused(app, typed, words):
    assert words in app.refused(*typed)


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    done = subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True)
    return done.stdout.strip()


def test_provenance_has_each_start_and_a_patch_that_gives_its_code(app):
    secret = "0123456789abcdef"
    env = {"MY_TOKEN": secret}
    shutil.copy(PROJECT / "toy.py", app.cwd / "mine.py")
    git(app.cwd, "init")
    git(app.cwd, "add", "mine.py")
    git(app.cwd, "commit", "-m", "first")
    task = [*arguments(model="mine.Net"), f"name={secret}"]
    app.train(*task, *layout("2x1"), env=env | STOP["env"], expect=143)
    unchanged = app.train(*task, env=env | {"TOY_FAULT": "SIGTERM:4:0"}, expect=143)
    assert "other code" not in unchanged.said

    (app.cwd / "helper.py").write_text("SCALE = 1\n")
    with open(app.cwd / "mine.py", "a") as file:
        file.write(f"import helper  # {secret}\n")
    run = app.train(*task, env=env)
    assert "the run goes on with other code than at its last start: changed: mine." in run.said

    first, _, last = run.json("provenance")["starts"]
    commit = git(app.cwd, "rev-parse", "HEAD")
    assert (first["git"], last["git"]) == ({"commit": commit, "dirty": False}, {"commit": commit, "dirty": True})
    assert (first["hosts"], first["patch"], last["step"]) == ([socket.gethostname()] * 2, None, 5)
    assert first["packages"]["torch"] == version("torch")
    assert "trainer.num_nodes=2" in first["command"]
    assert not any(secret.encode() in file.read_bytes() for file in run.path.glob("*") if file.is_file())

    git(app.cwd, "clone", ".", "copy")
    git(app.cwd / "copy", "apply", run.path / last["patch"])
    assert (app.cwd / "copy" / "helper.py").read_text() == "SCALE = 1\n"
    assert (app.cwd / "copy" / "mine.py").read_text().endswith("import helper  # ${oc.env:MY_TOKEN}\n")


def test_a_large_file_that_was_deleted_stays_out_of_the_patch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.txt").write_text("a line\n" * 200_000)
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-m", "first")
    (tmp_path / "data.txt").unlink()
    state = read_state([])
    assert (state.too_large, len(state.patch)) == (["data.txt"], 0)


def test_outside_a_repository_other_versions_are_noticed(app):
    def install(version):
        (app.cwd / "thing.dist-info").mkdir(exist_ok=True)
        (app.cwd / "thing.dist-info" / "METADATA").write_text(f"Name: Thing\nVersion: {version}\n")

    install("1.0")
    app.train(*arguments(), **STOP)
    install("2.0")
    run = app.train(*arguments())
    assert "thing 1.0 is now 2.0" in run.said
    assert [start["git"] for start in run.json("provenance")["starts"]] == [None, None]
