"""What matters on GPUs alone, as far as a CPU can show it."""

import itertools

import pytest

from tests.oracle import arguments
from tests.project.toy import recorded


def test_the_memory_search_shares_no_statistics_and_the_run_after_it_does(app):
    app.train(*arguments(model="cuda_like.LimitedWithSharedStatistics", epochs=1), env={"LIMIT": 5})
    assert [sharing for sharing, _ in itertools.groupby(recorded(app.cwd, "sharing"))] == [True, False, True]


def test_max_autotune_tunes_without_cuda_graphs(app):
    app.train(*arguments(model="cuda_like.AskingForACompiler", epochs=1), "trainer.compile=max-autotune")
    [options] = recorded(app.cwd, "options")
    assert options["max_autotune"]
    assert not options.get("triton.cudagraphs")


@pytest.mark.slow
def test_a_compiled_resume_after_a_short_step_is_bit_for_bit(app):
    task = [*arguments(model="cuda_like.RoundingByGraph", val=0), "trainer.compile=true", "trainer.deterministic=true"]
    alone = app.train(*task, into="alone")
    app.train(*task, "trainer.max_steps=6")
    assert app.train(*task, "trainer.max_steps=10").weights.equal(alone.weights)


@pytest.mark.parametrize(("more", "expected"), [([], False), (["+trainer.inference_mode=true"], True)])
def test_evaluate_uses_inference_mode_only_on_request(app, more, expected):
    app.train(*arguments(model="cuda_like.ScoringAsOverNccl", epochs=1))
    in_training = len(recorded(app.cwd, "inference"))
    app.run("command=evaluate", "run_dir=run", *more)
    assert set(recorded(app.cwd, "inference")[in_training:]) == {expected}
