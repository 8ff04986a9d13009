"""Runs with trainer.strategy=fsdp write format 2, and keep every promise that format 1 makes."""

import json
import shutil

import pytest
import torch

from tests import checkpoint_files
from tests.harness import until
from tests.launch.helpers import free_port
from tests.oracle import Plain, arguments, layout
from tests.project.shard_saving import wholes
from trainer_app.training.checkpoint.sharded.read import read_folder

RUN = [*arguments(), "checkpoint.every_n_steps=2", "checkpoint.keep=2", "checkpoint.monitor=val/loss"]
FSDP = [*RUN, "trainer.strategy=fsdp"]
OWN_CALLBACK = (
    "+callbacks.own={_target_:pytorch_lightning.callbacks.ModelCheckpoint,every_n_train_steps:3,save_last:true}"
)


def callback(name, options=""):
    return f"+callbacks.{name.lower()}={{_target_:shard_saving.{name}{options}}}"


def stop_in(step):
    return {"env": {"TOY_FAULT": f"SIGTERM:{step - 1}:0"}, "expect": 143}


def names(run):
    return sorted(path.name for path in (run.path / "checkpoints").iterdir())


def file_of(run, checkpoint, role):
    (file,) = (run.path / "checkpoints" / f"{checkpoint}.ckpt").glob(f"{role}.*")
    return file


def flip_last_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.fixture(scope="module")
def stopped_once(module_app):
    return module_app.train(*FSDP, *layout("3"), callback("AddsTensors"), **stop_in(7))


@pytest.fixture
def stopped(app, stopped_once):
    """A copy, without hard links, of a run of 10 steps that 3 ranks have stopped after step 7."""
    shutil.copytree(stopped_once.path, app.cwd / "run")
    return app["run"]


def test_the_folder_has_the_usual_names_and_each_tensor_once(stopped_once):
    run = stopped_once
    assert names(run) == ["best.ckpt", "last.ckpt", "step-00000006.ckpt", "step-00000007.ckpt"]
    roles = sorted(path.name.partition(".")[0] for path in (run.path / "checkpoints" / "last.ckpt").iterdir())
    assert roles == ["manifest", "shard-00000", "shard-00001", "shard-00002", "tree"]
    assert file_of(run, "last", "shard-00001").samefile(file_of(run, "step-00000007", "shard-00001"))
    assert run.checkpoint("best")["global_step"] == 5  # which `keep` has dropped under its other name
    assert run.json(".run")["format_version"] == 2  # so that a release without format 2 refuses the folder

    added = run.checkpoint()["added"]
    assert added.pop("tied") is added["one row"]
    torch.testing.assert_close(added, wholes() | {"sum": torch.tensor(6.0)}, rtol=0, atol=0)


def test_a_damaged_shard_falls_back_and_the_run_goes_on_under_ddp(app, stopped):
    flip_last_bit(file_of(stopped, "last", "shard-00002"))
    file_of(stopped, "step-00000007", "shard-00001").unlink()
    run = app.train(*RUN, callback("AddsTensors", ",only_checks:true"))
    assert "damaged. Falling back to step-00000006.ckpt" in run.said
    assert "the added tensors are back" in run.said
    assert Plain().gap(run) < 1e-9
    assert names(run) == ["best.ckpt", "last.ckpt", "set-aside-1", "step-00000008.ckpt", "step-00000010.ckpt"]
    assert (run.path / "checkpoints/last.ckpt").is_file()


@pytest.mark.slow
def test_with_none_whole_the_run_is_refused_and_so_is_a_damaged_one_by_its_path(app, stopped):
    file_of(stopped, "last", "manifest").unlink()
    file_of(stopped, "step-00000007", "tree").write_text("{")
    flip_last_bit(file_of(stopped, "step-00000006", "shard-00001"))
    file_of(stopped, "best", "shard-00000").unlink()
    (stopped.path / "logs").mkdir(exist_ok=True)
    assert "every checkpoint in run/checkpoints is damaged" in app.refused(*FSDP, "run_dir=run")
    assert "best.ckpt is damaged" in app.refused("command=evaluate", "run_dir=run", "ckpt_path=best")
    said = app.refused(*FSDP, *layout("2"), "run_dir=new", "ckpt_path=run/checkpoints/step-00000006.ckpt")
    assert "is damaged (shard-00001." in said
    assert "manifest.json is missing" in app.refused(*RUN, "run_dir=new", "init_from=run/checkpoints/last.ckpt")


@pytest.mark.slow
def test_a_rewind_sets_folders_aside_and_a_run_changes_its_format_both_ways(app, stopped):
    rewind = "ckpt_path=run/checkpoints/step-00000006.ckpt"
    app.train(*RUN, rewind, **stop_in(8))
    assert checkpoint_files.load(stopped.path / "checkpoints/set-aside-1/step-00000007.ckpt")["global_step"] == 7
    assert (stopped.path / "checkpoints/last.ckpt").is_file()
    run = app.train(*FSDP, *layout("2"), rewind, "test=true", "+data.test_dataset={_target_:toy.Points,size:5}")
    assert Plain().gap(run) < 1e-9
    assert names(run) == ["best.ckpt", "last.ckpt", "set-aside-1", "step-00000008.ckpt", "step-00000010.ckpt"]
    assert (stopped.path / "checkpoints/last.ckpt").is_dir()
    assert "test/loss" in run.result["metrics"]


@pytest.mark.slow
def test_equal_nodes_write_once_and_the_users_own_saves_work(app):
    own = [OWN_CALLBACK, callback("SavesByItself")]
    run = app.train(*FSDP, *layout("2x2"), "trainer.shard_within=node", *own)
    assert Plain().gap(run) < 1e-9
    assert len(list((run.path / "checkpoints/last.ckpt").glob("shard-*"))) == 2
    theirs = run.path / "checkpoints" / "ModelCheckpoint"
    assert sorted(path.name for path in theirs.iterdir()) == ["epoch=1-step=9.ckpt", "last.ckpt"]
    assert len(list((app.cwd / "mine/own.ckpt").iterdir())) == 4
    torch.testing.assert_close(
        checkpoint_files.load(app.cwd / "mine/own.ckpt")["state_dict"], run.checkpoint()["state_dict"]
    )
    app.run("command=evaluate", "run_dir=run", *layout("2"))
    evaluated = checkpoint_files.load(app.cwd / "mine/evaluated.ckpt")
    torch.testing.assert_close(evaluated["state_dict"], run.checkpoint()["state_dict"])
    branch = app.train(*RUN, f"ckpt_path='{theirs}/epoch=1-step=9.ckpt'", into="branch")
    assert Plain().gap(branch) < 1e-9


@pytest.mark.slow
def test_a_rank_that_is_killed_in_a_background_save_loses_only_that_one(app):
    large = [callback("Ballast"), callback("Disturbs"), callback("AddsTensors", ",in_object:true")]
    run = app.train(
        *FSDP, *layout("2"), *large, "checkpoint.keep=9", "launcher.max_restarts=1", env={"SAVING_FAULT": "kill:4:1"}
    )
    assert "continuing from step 2" in run.said
    assert "holds Python objects (types.SimpleNamespace)" in run.said
    assert "the added tensors are back" in run.said
    assert Plain().gap(run) < 1e-9
    assert not [name for name in names(run) if name.startswith(".")]
    for step in 4, 6, 8:  # The next step has overwritten that tensor while it was being saved.
        assert run.checkpoint(f"step-{step:08d}")["ballast"].unique().tolist() == [step]
    assert "trust_checkpoint=true" in app.run("command=evaluate", "run_dir=run", expect=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [("full:4:1", "of step 4 in run/checkpoints: File too large (rank 1 on "), ("nan:4:1", "hold NaN after step 4")],
)
def test_a_save_that_fails_on_one_rank_says_so_once_and_loses_nothing(app, fault, words):
    faulty = [callback("Ballast"), callback("Disturbs"), "trainer.check_replicas=false"]
    run = app.train(*FSDP, *layout("2"), *faulty, env={"SAVING_FAULT": fault}, expect=1)
    assert words in run.result["error"]
    assert "The last checkpoint, of step 2, is untouched." in run.result["error"]
    assert (run.said.count("error: "), "Traceback" in run.said) == (1, False)
    assert names(run) == ["last.ckpt", "step-00000002.ckpt"]
    assert run.checkpoint()["global_step"] == 2


@pytest.mark.slow
def test_a_shard_that_only_rank_0_adds_fails_by_name(app):
    run = app.train(*FSDP, *layout("2"), callback("AddsTensors", ",on_rank_0:true"), expect=1)
    assert "added/uneven is a sharded tensor on rank 0, but rank 1 has no part" in run.result["error"]


@pytest.mark.slow
def test_a_checkpoint_on_its_way_reaches_the_disk_when_a_rank_fails(app):
    run = app.train(*FSDP, *layout("2"), callback("Ballast"), env={"TOY_FAULT": "raise:2:1"}, expect=1)
    assert "planted fault" in run.result["error"]
    assert run.checkpoint()["ballast"].unique().tolist() == [2]


@pytest.mark.slow
def test_a_job_whose_folder_is_renamed_saves_all_its_shards_there(app):
    waits = "+callbacks.meddle={_target_:meddling.WaitForLeave,step:4}"
    job = app.start(*FSDP, *layout("2"), "run_dir=run", waits)
    until((app.cwd / "ready").exists)
    (app.cwd / "run").rename(app.cwd / "renamed")
    (app.cwd / "leave").touch()
    assert "run was moved to renamed" in job.wait(1).err
    assert not (app.cwd / "run").exists()
    assert app["renamed"].checkpoint()["global_step"] == app["renamed"].result["global_step"] >= 4


@pytest.mark.slow
def test_a_node_that_sees_the_folder_late_is_waited_for(app):
    job = [*FSDP, "run_dir=run", "trainer.num_nodes=2", "launcher.master_addr=127.0.0.1"]
    job.append(f"launcher.master_port={free_port()}")
    other = app.cwd / "other"
    other.mkdir()
    first = app.start(*job, "launcher.node_rank=0")
    second = app.start(*job, "launcher.node_rank=1", cwd=other)
    first.wait_for("to see node 0's files")
    (other / "run").rename(other / "stale")
    (other / "run").symlink_to(app.cwd / "run")
    first.wait()
    second.wait()
    assert Plain().gap(app["run"]) < 1e-9


def on_two_disks(app, *job, expect):
    """Runs two nodes, each in a working folder of its own, and returns what node 0 has said."""
    job += ("trainer.num_nodes=2", "launcher.master_addr=127.0.0.1", f"launcher.master_port={free_port()}")
    (app.cwd / "other").mkdir(exist_ok=True)
    first = app.start(*job, "launcher.node_rank=0")
    app.start(*job, "launcher.node_rank=1", cwd=app.cwd / "other").wait(expect)
    return first.wait(expect).text


@pytest.mark.slow
def test_nodes_without_a_shared_folder_are_refused_unless_they_save_nothing(app, stopped):
    said = on_two_disks(app, *FSDP, "run_dir=new", "launcher.timeout=8", expect=2)
    assert "sharded checkpoints need a folder that all nodes share" in said
    assert not (app.cwd / "new").exists()
    on_two_disks(
        app, *arguments(), "trainer.strategy=fsdp", "run_dir=new", "+trainer.enable_checkpointing=false", expect=0
    )
    assert json.loads((app.cwd / "new/result.json").read_text())["global_step"] == 10
    said = on_two_disks(app, "command=evaluate", "run_dir=run", "trainer.devices=1", expect=2)
    assert "cannot see the checkpoint run/checkpoints/last.ckpt" in said


@pytest.mark.slow
def test_shards_in_an_object_are_not_mixed_up_with_those_of_a_hyperparameter(app):
    task = [*arguments(model="exported.GivenANetwork", epochs=1), "+model.net._target_=sharded.Stack"]
    run = app.train(*task, "trainer.strategy=fsdp", *layout("2"), callback("KeepsDoubledWeights"))
    saved = read_folder(run.path / "checkpoints/last.ckpt", trust=True)
    doubled = saved["kept"].doubled
    assert doubled
    for name, tensor in doubled.items():
        assert tensor.equal(2 * saved["state_dict"][f"net.{name}"]), name
    assert run.said.count("checkpoints leave out the hyperparameters") == 1


@pytest.mark.slow
def test_one_file_of_a_checkpoint_is_refused_with_its_folder(app, stopped):
    shard = file_of(stopped, "last", "shard-00000").relative_to(app.cwd)
    assert "Give its folder, run/checkpoints/last.ckpt." in app.refused(*RUN, f"init_from={shard}")
