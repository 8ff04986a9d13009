"""What a resume holds in memory, which batches are pinned, and what the probe for workers sees."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import pretend
from tests.launch.helpers import free_port
from tests.oracle import arguments
from tests.project.toy import recorded

slow = pytest.mark.slow
needs_linux = pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="needs Linux")


@needs_linux
@pytest.mark.parametrize("writer", ["ours", pytest.param("stock", marks=slow)])
def test_a_resume_never_holds_the_whole_file_and_lets_go_of_it(app, writer):
    megabytes = 96
    command = arguments(model="frugal.Watching", size=24, epochs=0, val=0, megabytes=megabytes)
    run = app.train(*command, "trainer.max_steps=1")
    if writer == "stock":
        checkpoint = run.checkpoint()
        del checkpoint["trainer_app"]
        torch.save(checkpoint, app.cwd / "stock.ckpt")
        shutil.rmtree(run.path)
        command.append("ckpt_path=stock.ckpt")
    app.train(*command, "trainer.max_steps=2")
    fresh, resumed = recorded(app.cwd, "memory")
    assert (resumed["step"], resumed["is_mapped"]) == (2, False)
    assert resumed["peak"] - fresh["peak"] < megabytes * 1024 / 2


@slow
@needs_linux
def test_a_node_without_the_folder_maps_a_temporary_copy(app):
    megabytes = 96
    command = [*arguments(model="frugal.Watching", size=24, epochs=0, val=0, megabytes=megabytes), "run_dir=run"]
    folders = [app.cwd / name for name in ("0", "1", "tmp")]
    for folder in folders:
        folder.mkdir()
    for steps in 1, 2:
        meet = ["trainer.num_nodes=2", "launcher.master_addr=127.0.0.1", f"launcher.master_port={free_port()}"]
        job = [*command, *meet, f"trainer.max_steps={steps}"]
        env = {"TMPDIR": folders[2]}
        for node in [app.start(*job, f"launcher.node_rank={n}", cwd=folders[n], env=env) for n in range(2)]:
            node.wait()
    fresh, resumed = recorded(folders[1], "memory")
    assert (resumed["step"], resumed["is_mapped"]) == (2, False)
    assert resumed["peak"] - fresh["peak"] < megabytes * 1024 / 2
    assert not list(folders[2].glob("checkpoint-*"))


def with_data(kind):
    model = ["model=custom", "model._target_=toy.Net", "trainer.max_epochs=1"]
    return [*model, "data=custom", "+data.module._target_=frugal.Data", f"+data.module.kind={kind}"]


@pretend.needed
@pytest.mark.parametrize("kind", ["stream", "generator"])
def test_the_batches_of_iterables_are_pinned(app, kind):
    pretend.train(app, *with_data(kind), "data.num_workers=0")
    copies = pretend.events(app, "copy", to="device", non_blocking=True)
    of_rows = [copy for copy in copies if copy["bytes"] == 8 * 4 * 4]
    assert {"LOADING", "EVALUATING"} <= {copy["phase"] for copy in of_rows}
    assert all(copy["pinned"] for copy in of_rows)


@slow
def test_a_slow_collate_function_gets_workers(app):
    said = app.train(*with_data("slow collate")).said
    assert "to load a microbatch, mostly waiting" in said


@pytest.mark.parametrize("kind", ["gpu collate", pytest.param("whole gpu collate", marks=slow)])
def test_a_collate_function_that_uses_the_gpu_runs_in_the_rank(app, kind):
    assert "0 workers per rank (its samples need the GPU)" in app.train(*with_data(kind)).said
