"""DDP's buckets are plain DDP's, and a resume has the same."""

import json

import pytest
import torch

from tests import pretend
from tests.oracle import arguments, layout
from tests.project.toy import recorded

RECORD = {"RECORD_BUCKETS": 1}
SMALL_BUCKETS = "trainer.bucket_cap_mb=0.002"
slow = pytest.mark.slow


def bucketed(**options):
    return arguments(model="bucketed.Net", size=36, val=0, **options)


def stop_after(step, **env):
    return {"env": {"TOY_FAULT": f"SIGTERM:{step - 1}:0", "TOY_DELAY": 0.11, **env}, "expect": 143}


def buckets(folder, step):
    lines = (folder / "buckets.0.jsonl").read_text().splitlines()
    return [names for at, names in map(json.loads, lines) if at == step]


def plain_ddp(width, cap):
    import bucketed

    bucketed.plain_ddp(width, cap)


@pytest.mark.parametrize(("width", "cap"), [(400, None), pytest.param(16, 0.002, marks=slow)])
def test_the_buckets_are_those_of_plain_ddp(app, width, cap):
    plain = app.cwd / "plain"
    plain.mkdir()
    app.call(plain_ddp, width, cap, cwd=plain).wait()
    setting = [f"trainer.bucket_cap_mb={cap}"] if cap else []
    app.train(*bucketed(width=width, epochs=1), *layout("2a2"), *setting, env=RECORD)
    assert len(buckets(plain, 1)) > 1
    assert buckets(app.cwd, 1) == buckets(app.cwd, 2) == buckets(plain, 1)


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        pytest.param({}, [1], id="before DDP has regrouped"),
        pytest.param({"thaw": 1}, [2, 3, 4], id="around unfreezing", marks=slow),
        pytest.param({"sparse": True, "skip": 4}, [2], id="sparse", marks=slow),
        pytest.param({"skip": 0}, [2], id="without a first loss", marks=slow),
    ],
)
def test_a_resume_on_three_ranks_is_bit_for_bit(app, options, stops):
    command = [*bucketed(**options), *layout("3"), SMALL_BUCKETS]
    alone = app.train(*command, into="alone")
    for step in stops:
        assert app.train(*command, **stop_after(step)).result["global_step"] == step
    assert app.train(*command).weights.equal(alone.weights)


@slow
def test_a_run_of_an_earlier_release_keeps_its_buckets(app):
    command = [*bucketed(), *layout("2"), SMALL_BUCKETS]
    run = app.train(*command, **stop_after(2))
    checkpoint = run.checkpoint()
    del checkpoint["trainer_app"]["gradient_order"]
    for path in (run.path / "checkpoints").glob("*.ckpt"):
        torch.save(checkpoint, path)
    app.train(*command, **stop_after(4, **RECORD))
    app.train(*command, env=RECORD)
    registered = [name.removeprefix("net.") for name in checkpoint["state_dict"]]
    for step in 2, 5:
        assert [name for names in buckets(app.cwd, step) for name in names] == registered[::-1]


@slow
def test_sparse_gradients_are_the_same_on_any_layout_and_can_be_compressed(app):
    one = app.train(*bucketed(sparse=True), into="one")
    two = app.train(*bucketed(sparse=True), *layout("2a2"), into="two")
    compressed = app.train(*bucketed(sparse=True), *layout("2"), "trainer.compress_gradients=true")
    assert (two.weights - one.weights).abs().max() < 1e-9
    assert 0 < (compressed.weights - one.weights).abs().max() < 1e-2


@pretend.needed
def test_sparse_gradients_on_several_gpus_are_refused_with_the_fix(app):
    said = pretend.run(app, *bucketed(sparse=True), "trainer.devices=2", expect=2).err
    assert "net.table is an embedding with sparse=True" in said
    assert "sparse=False" in said
    assert "Traceback" not in said


@slow
@pytest.mark.timeout(300)
def test_compiling_works_with_buckets_below_one_megabyte(app):
    command = [*arguments(model="bucketed.Compilable", size=24, val=0, epochs=1), *layout("2"), SMALL_BUCKETS]
    eager = app.train(*command, into="eager")
    compiled = app.train(*command, env={"COMPILE": 1, **RECORD}, seconds=250)
    assert len(recorded(app.cwd, "graphs")) == 2
    assert len(buckets(app.cwd, 1)) > 1
    assert (compiled.weights - eager.weights).abs().max() < 1e-9
