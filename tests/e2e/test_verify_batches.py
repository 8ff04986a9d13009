"""command=verify with fixed microbatches, the user's own batches, and a loss over the global batch."""

import pytest

from tests.e2e.test_verify import slow
from tests.e2e.test_verify_stock import ALIKE, FAULT, said

K4 = ["data.microbatches_per_step=4"]
G16 = ["data.global_batch_size=16"]
ADVICE = "Set data.microbatches_per_step=2, as this layout has"


def verify(app, model, *more, devices=2, expect=0):
    task = ["model=custom", f"model._target_={model}", "data=custom", "data.num_workers=0", "trainer.precision=64-true"]
    return said(app, "command=verify", *task, f"trainer.devices={devices}", *more, expect=expect)


def test_a_stochastic_model_passes_with_fixed_microbatches(app):
    text = verify(app, "stochastic.Stochastic", "data.microbatches_per_step=3", *G16)
    assert "against one process · the same 3 microbatches per step" in text
    assert "result the same run" in text
    assert "limit" not in text
    assert f"{ALIKE} 1 batch × 6, to the last bit" in text
    assert "the buffer norm.running_mean differs" in text
    assert "as documented, a step keeps the buffers of its first microbatch" in text


@pytest.mark.parametrize("model", ["Stochastic", slow("ContrastiveWithDropout")])
def test_without_them_it_is_told_the_number(app, model):
    text = verify(app, f"stochastic.{model}", expect=1)
    assert "Likely cause: BatchNorm" in text
    assert ADVICE in text


@pytest.mark.parametrize(
    ("model", "more", "cause"),
    [
        ("CountsItsCalls", K4, "the loss depends on state that changes with every microbatch (calls)"),
        slow("NumberedBatches", K4, "the loader's own __iter__"),
        slow("NumberedBatches", ["trainer.accumulate_grad_batches=2"], "the loader's own __iter__"),
        slow("CollatesByRank", [], "the data (Module.train_dataloader()) makes other batches"),
    ],
)
def test_the_same_microbatches_can_still_fail(app, model, more, cause):
    text = verify(app, f"verify_batches.{model}", *more, expect=1)
    assert f"Likely cause: {cause}" in text
    assert "Set data.microbatches_per_step" not in text


def test_whole_batches_are_compared_at_the_layouts_number(app):
    text = verify(app, "loaders.IteratedCycling")
    assert "samples the same 8 batches in 4 steps" in text
    assert ADVICE in text
    assert f"{ALIKE} 1 batch, to the last bit result the same run" in text


@pytest.mark.parametrize(
    ("model", "more", "words"),
    [
        ("verify_batches.RandomSubclass", K4, "by index and content"),
        slow("loaders.BulkWithNoise", [], "but __getitems__ draws random numbers"),
        slow("stochastic.Restless", K4 + G16, "by index and content"),
        slow("stochastic.Streamed", K4 + G16, "by index and content"),
        slow("loaders.LoaderSubclass", [], "steps, by index gaps"),
        slow("loaders.BulkFetch", [], "steps, by index gaps"),
        slow("loaders.Buckets", K4, "batches in 4 steps"),
        slow("loaders.TwoTasks", K4, "the same 16 batches"),
        slow("loaders.Generator", K4, "the same 16 batches"),
        slow("loaders.OwnGeneratorInStream", [], "by index and content"),
        slow("loaders.ShrinkingBatch", ["+trainer.reload_dataloaders_every_n_epochs=1"], "the same 2 microbatches"),
        slow("loaders.TokenBudget", ["data.global_batch_size=6"], "but the config has the batch sampler's batches cut"),
        slow("verify_batches.SetsEpoch", [], "but set_epoch was called"),
    ],
)
def test_each_kind_of_loader_passes_and_agrees_with_stock(app, model, more, words):
    text = verify(app, model, *more)
    assert "result the same run" in text
    assert ALIKE in text
    assert words in text
    assert text.endswith("agrees only as its line says") == words.startswith("but ")


@pytest.mark.slow
def test_a_lazy_layer_is_compared(app):
    assert f"{ALIKE} 1 batch, to the last bit" in verify(app, "loaders.Lazy", devices=1)


@pytest.mark.slow
def test_a_setting_of_the_loader_that_is_replaced_here_is_caught(app):
    text = verify(app, "verify_batches.NeedsWorkers", devices=1, expect=1)
    assert f"{FAULT} 1: batch[0] of the step's batch 1 has other content" in text


def test_a_global_loss_is_compared_between_layouts_only(app):
    text = verify(app, "stochastic.ContrastiveWithDropout", *K4, *G16)
    assert "stock not compared: stock Lightning cannot train by encode_step and loss_step" in text
    assert text.endswith("result the same run; stock Lightning was not compared")


@pytest.mark.slow
def test_manual_optimization_of_whole_batches_has_no_other_layout(app):
    text = verify(app, "verify_batches.ManualOnWholeBatches")
    assert "not compared: with manual optimization, one process cannot run the 2 microbatches" in text
    assert text.endswith("no other layout was compared")
