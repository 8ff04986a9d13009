"""command=verify with trainer.strategy=fsdp."""

import re

import pytest
import torch

from tests.e2e.test_verify import TOKENS, causes, task
from tests.oracle import layout
from trainer_app.verify import gaps

slow = pytest.mark.slow
FSDP = "trainer.strategy=fsdp"


@pytest.mark.parametrize("length", [10, 50_000])
def test_the_sketches_of_shards_add_up_to_the_whole_tensors(length):
    whole = torch.rand(length, dtype=torch.float64)
    edges = [0, 3, 3, length // 2, length, length]
    parts = [gaps.sketch(whole[start:stop], start, length) for start, stop in zip(edges, edges[1:], strict=False)]
    assert torch.allclose(sum(parts), gaps.sketch(whole), atol=1e-12, rtol=0)


@slow
@pytest.mark.parametrize(
    ("more", "shape"),
    [([TOKENS, "+model.tokens=true"], "3a2"), (["trainer.shard_within=node"], "2x2")],
)
def test_a_sound_module_passes(app, more, shape):
    said = app.run(*task("Sound", *more), *layout(shape), FSDP).out
    assert all(words in said for words in ("· fsdp", "against  one process", "bit for bit"))
    assert "result   the same run" in said and "not compared" not in said
    assert not list(app.cwd.iterdir())


@slow
@pytest.mark.parametrize(("model", "cause"), [("Summed", "summed"), ("ScaledRate", "rate")])
def test_a_flaw_is_caught(app, model, cause):
    assert causes(app.run(*task(model), *layout("2"), FSDP, expect=1).err) == [cause]


@slow
def test_a_flaw_in_the_last_ranks_shard_alone_is_caught(app):
    said = app.run(*task("ForgetsOneRow"), *layout("2"), FSDP, expect=1).err
    assert re.search(r"resumed after step 2 is not the same run.*step 3.*net\.1\.weight", said, re.DOTALL)


@slow
def test_a_model_that_one_device_cannot_hold_is_compared_with_smaller_microbatches(app):
    said = app.run(*task("TooLarge", summed=False), *layout("2"), FSDP).out
    assert "the same ranks · 12 per step = 2 ranks × 2 microbatches × 3, since one device cannot hold" in said
    assert "result   the same run; stock Lightning was not compared" in said
    assert causes(app.run(*task("TooLarge", summed=True), *layout("2"), FSDP, expect=1).err) == ["summed"]


@pytest.mark.parametrize(
    ("model", "shape", "cause"),
    [
        (task("TooLarge", summed=False), "1", "The model itself does not fit."),
        pytest.param(task("TooLargeForAStep"), "2x1", "Not even one sample fits.", marks=slow),
    ],
    ids=["model", "step"],
)
def test_a_layout_that_runs_out_of_memory_is_told_of_sharding(app, model, shape, cause):
    said = " ".join(app.run(*model, *layout(shape), expect=1).err.split())
    assert cause in said and "trainer.strategy=fsdp shards the model" in said
    assert "Traceback" not in said
