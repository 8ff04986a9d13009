"""Between logged steps, the host does not wait for its GPU. The pretend device counts each wait."""

import json
from collections import Counter

import pytest

from tests import pretend
from tests.oracle import arguments, layout
from tests.recipes.finetune.tiny import sums, write_lines, write_tiny_chat_model, write_tiny_model

pytestmark = pretend.needed
slow = pytest.mark.slow

# Ranks compare their weights after the first three steps, and step 10 is logged.
QUIET_STEPS = range(4, 9)
TEN_STEPS = ["trainer.max_steps=10", "trainer.log_every_n_steps=10", "data.global_batch_size=4", "data.num_workers=0"]
GPT = ["model.layers=1", "model.width=16", "model.context=8", "model.sample_bytes=2", "data.max_held_out=4"]
RECIPES = {
    "gpt": [*GPT, "model.dropout=0.1"],
    "images": ["experiment=images", "model.widths=[8]", "data.max_held_out=4"],
    "supervised": [
        "model=supervised",
        "model.net._target_=torch.nn.Linear",
        "+model.net.in_features=4",
        "+model.net.out_features=3",
        "data=custom",
        "+data.train_dataset._target_=on_device.labelled",
    ],
    "finetune": ["experiment=finetune", "model.pretrained=tiny", "data.path=lines.jsonl", "data.max_held_out=2"],
}
RECIPES["chat with lora"] = [*RECIPES["finetune"], "model.lora.rank=2"]


def waits(app, steps=QUIET_STEPS):
    """Counts the waits of all ranks by their place and cause, while so many steps were finished."""
    events = [event for event in pretend.events(app, "sync") if event.get("step") in steps]
    return Counter((event["where"], event["cause"]) for event in events)


@pytest.mark.parametrize(
    ("recipe", "shape", "precision"),
    [
        ("gpt", "2a2", "bf16-mixed"),
        ("supervised", "1a2", "32-true"),
        pytest.param("gpt", "1", "16-mixed", marks=slow),
        pytest.param("supervised", "2", "16-mixed", marks=slow),
        pytest.param("images", "2", "bf16-mixed", marks=slow),
        pytest.param("finetune", "1a2", "bf16-mixed", marks=slow),
        pytest.param("chat with lora", "1a2", "bf16-mixed", marks=slow),
    ],
)
def test_a_recipe_never_waits(app, recipe, shape, precision):
    if recipe == "finetune":
        write_tiny_model(app.cwd / "tiny")
        lines = [json.dumps({"text": "abc " * (1 + number % 7)}) for number in range(60)]
        (app.cwd / "lines.jsonl").write_text("\n".join(lines))
    if recipe == "chat with lora":
        write_tiny_chat_model(app.cwd / "tiny")
        write_lines(app.cwd / "lines.jsonl", [{"messages": messages} for messages in sums(60)])
    more = [f"trainer.precision={precision}", "trainer.gradient_clip_val=1", *layout(shape)]
    env = {"USE_HUB_KERNELS": "NO"}  # Hugging Face's refuse a device that they do not know.
    assert pretend.machine(app).train(*RECIPES[recipe], *TEN_STEPS, *more, env=env).result["global_step"] == 10
    assert waits(app) == {}
    assert waits(app, steps=[9, 10])


def test_a_wait_is_counted(app):
    pretend.machine(app).train(*arguments(model="on_device.ReadsItsLoss", val=0), *TEN_STEPS)
    assert waits(app) == {("on_device:training_step", "_local_scalar_dense"): len(QUIET_STEPS)}


@slow
def test_logged_values_and_their_weights_may_be_on_different_devices(app):
    """After 64 values, they are added up."""
    task = arguments(model="on_device.LogsFromBothSides", size=100, batch=10, epochs=1, val=0)
    run = pretend.machine(app).train(*task, *layout("1a10"), "trainer.log_every_n_steps=10")
    assert run.result["metrics"]["train/one"] == 1
    assert waits(app) == {}


@slow
def test_16_mixed_with_clipping_waits_only_with_an_optimizer_that_is_not_fused(app):
    gpus = pretend.machine(app)
    more = [*TEN_STEPS, "trainer.precision=16-mixed", "trainer.gradient_clip_val=0.5"]
    fused = gpus.train(*arguments(model="on_device.WithAdam", val=0, fused=True), *more, into="fused")
    assert fused.checkpoint()["optimizer_states"][0]["param_groups"][0]["fused"]
    assert waits(app) == {}
    plain = gpus.train(*arguments(model="on_device.WithAdam", val=0, fused=False), *more, into="plain")
    assert sum(waits(app).values()) == len(QUIET_STEPS)

    assert (fused.weights - plain.weights).abs().max() < 1e-5
    assert fused.checkpoint()["MixedPrecision"] == plain.checkpoint()["MixedPrecision"]
    assert fused.checkpoint()["MixedPrecision"]["scale"] < 2**16  # A step was skipped.
