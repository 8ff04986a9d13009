"""trainer.strategy=fsdp gives the run of the plain loop, on any layout and with any habit of a network."""

import pytest

from tests.marks import slow_ones
from tests.project import toy
from tests.sharded_oracle import CLIP, Plain, arguments

slow = pytest.mark.slow


@pytest.mark.parametrize("layout", ["3a2", "2x2a2n", *slow_ones("1", "2", "2x2", "2x1n")])
def test_every_layout_is_the_plain_loop(app, layout):
    plain = Plain(tokens=5)
    run = app.train(*arguments(layout, tokens=5))
    assert min(plain.norms) > CLIP
    assert plain.gap(run) < 1e-9
    assert list(run.curve("train/loss").values()) == pytest.approx(plain.losses, abs=1e-9)


@pytest.mark.parametrize(("layout", "most"), [("3", 0.45), pytest.param("2x2n", 0.62, marks=slow)])
def test_a_rank_holds_only_its_shard(app, layout, most):
    app.train(*arguments(layout, "Stack", epochs=1))
    total = sum(parameter.numel() for parameter in Plain("Stack", epochs=0).net.parameters())
    held = toy.recorded(app.cwd, "held")
    assert max(held) < most * total
    assert sum(held) >= total * (2 if layout == "2x2n" else 1)


@pytest.mark.parametrize("layout", ["3a2", *slow_ones("2x2n")])
@pytest.mark.parametrize("units", ["auto", *slow_ones("[net.blocks.*.experts]")])
def test_ranks_may_use_different_experts(app, layout, units):
    run = app.train(*arguments(layout, "Experts"), f"trainer.shard_units={units}")
    assert ("3 × Mixture" if units == "auto" else "24 × Linear") in run.said
    assert Plain("Experts").gap(run) < 1e-9


@slow
@pytest.mark.parametrize(
    "network",
    [
        *("SkippedBlocks", "Reused", "Penalty", "ReachesIn", "Checkpointed", "CheckpointedInside", "Forces"),
        *("ChangedInForward", "InPlaceAndAside", "Boxed", "Teacher", "FewRows", "Anchored", "TorchLayers"),
    ],
)
def test_a_habit_of_a_network_needs_no_change(app, network):
    assert Plain(network).gap(app.train(*arguments("3a2", network))) < 1e-9


@slow
@pytest.mark.parametrize(
    "network", ["Momentum", "SharedArguments", "Marked", "EditedInHook", "BackwardInHook", "Adversarial"]
)
def test_a_habit_that_plain_fsdp2_gets_wrong_without_an_error(app, network):
    assert Plain(network).gap(app.train(*arguments("3", network))) < 1e-9


@slow
def test_an_optimizer_may_be_stepped_past_lightning(app):
    assert Plain("Stack").gap(app.train(*arguments("2", "Stack", model="RawUpdate", clip=None))) < 1e-9


@slow
def test_a_rank_may_leave_out_a_microbatch_that_the_others_run(app):
    run = app.train(*arguments("3", skips=True), "data.per_device_batch_size=1")
    assert Plain(skips=True).gap(run) < 1e-9


@slow
@pytest.mark.parametrize(("layout", "network"), [("3", "Everything"), ("2x2n", "Experts"), ("2", "Forces")])
def test_manual_optimization(app, layout, network):
    assert Plain(network).gap(app.train(*arguments(layout, network, model="Manual", clip=None))) < 1e-9
