"""command=verify compares with stock Lightning, and names the first thing that differs."""

import pytest
import torch

from tests.e2e.test_verify import TOKENS, slow, task
from tests.oracle import layout
from tests.project.toy import network, recorded

FAULT = "this trainer and stock Lightning are not the same run. They first differ in step"
ALIKE = "stock the same batches, losses and weights in 4 steps of"


def own(model, *more):
    """The command for a module that brings its loader."""
    return ["command=verify", "model=custom", f"model._target_=verify_stock.{model}", "data=custom", *more]


def said(app, *arguments, expect=0):
    return " ".join(app.run(*arguments, expect=expect).text.split())


def test_randomness_is_the_same_on_both_sides_and_the_stock_side_has_nothing_of_ours(app):
    assert f"{ALIKE} 1 batch, to the last bit" in said(app, *own("RandomEverywhere"))
    *ours, stock = recorded(app.cwd, "parts")
    assert stock == ["SingleDeviceStrategy", "_FitLoop", "DataLoader", "pytorch_lightning.core.module"]
    assert ours[-1][0] != stock[0] and ours[-1][-1] != stock[-1]


def test_dropout_is_as_in_stock_even_where_the_layouts_differ(app):
    text = said(app, *task(dropout=0.3, size=48), "+data.train_dataset.noise=0.1", *layout("1a2"), expect=1)
    assert f"{ALIKE} 2 batches × 6" in text
    assert FAULT not in text


def test_a_data_module_that_shuffles_by_the_process_group_agrees(app):
    model = ["model=custom", "model._target_=other_name.Net"]
    data = ["data=custom", "+data.module._target_=verify_stock.PicksItsSampler"]
    assert f"{ALIKE} 1 batch, to the last bit" in said(app, "command=verify", *model, *data)


def test_the_keys_of_the_config_reach_the_stock_side(app):
    torch.save(network().state_dict(), app.cwd / "start.pt")
    keys = ["init_from=start.pt", "freeze=[net.4]", "trainer.gradient_clip_val=0.01", "data.drop_last=true"]
    assert f"{ALIKE} 1 batch × 12, to the last bit" in said(app, *task(size=30), *keys)


@pytest.mark.parametrize(
    ("command", "first"),
    [
        (own("OtherBatch"), "2: batch[1] of the step's batch 1 has other content"),
        (own("OtherLoss"), "3: the loss is"),
        slow(own("OtherStart"), "1: the initial idle differs"),
        (own("Loaded", "+callbacks.own._target_=verify_stock.StockOnlyDecay"), "1: the update of"),
        slow(own("OtherTeacher"), "2: the frozen teacher differs"),
        slow(own("OtherLength"), "9: an epoch has 8 steps against 9"),
    ],
    ids=["batch", "loss", "start", "callback", "frozen", "length"],
)
def test_the_first_difference_is_named(app, command, first):
    assert f"{FAULT} {first}" in said(app, *command, expect=1)


def test_a_difference_that_only_accumulation_brings_is_a_fault_if_nothing_explains_it(app):
    text = said(app, *own("CountsBatches"), *layout("1a2"), expect=1)
    assert f"{ALIKE} 1 batch, to the last bit not the same in 4 steps of 2 batches" in text
    assert "Likely cause: code that counts batches" in text


@pytest.mark.parametrize(
    ("command", "step", "reason"),
    [
        (task("Sound", TOKENS, "+model.tokens=true", *layout("1a2"), size=48), 1, "stock Lightning ignores the"),
        (task("Sound", *layout("1a2"), size=16), 2, "an epoch ends with a short step"),
        slow(task("Ramping", *layout("1a2"), size=48), 1, "on_train_batch_start and on_train_batch_end run once"),
        slow(own("TwoOptimizers"), 2, "global_step counts a step once"),
    ],
    ids=["weight", "short", "hooks", "manual"],
)
def test_a_documented_difference_is_named_and_is_no_fault(app, command, step, reason):
    text = said(app, *command)
    assert f": in step {step}, the loss is" in text
    assert f"as documented, {reason}" in text
    assert text.count("as documented") == 1
    assert text.endswith("; stock Lightning differs in a documented way")


@pytest.mark.slow
def test_a_short_step_beyond_the_compared_ones_is_announced(app):
    text = said(app, *task(size=50), *layout("1a2"))
    assert "later steps may differ, as documented: an epoch ends with a short step" in text
    assert text.endswith("result the same run")


def test_a_module_that_stock_cannot_run_is_not_said_to_agree(app):
    text = said(app, *own("NeedsProcessGroup"))
    assert "stock not compared: stock Lightning failed:" in text
    assert "process group" in text
    assert text.endswith("; stock Lightning was not compared")
