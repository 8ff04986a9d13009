"""Each recipe trains under trainer.strategy=fsdp as it does under ddp."""

import pytest
import torch

from tests import pretend
from tests.recipes.finetune.tiny import write_tiny_model

pytestmark = pytest.mark.slow

SHORT = ["trainer.devices=2", "trainer.max_steps=3", "data.max_held_out=8", "data.global_batch_size=6"]
SHORT += ["data.num_workers=0", "trainer.log_every_n_steps=1"]
EXACT = "trainer.precision=64-true"
SUPERVISED = ["data=images", "model=supervised", "model.net._target_=started.classifier"]


def both_ways(machine, *command):
    return [machine.train(*SHORT, *command, f"trainer.strategy={name}", into=name) for name in ("ddp", "fsdp")]


def assert_same_weights(ddp, fsdp, within=1e-9):
    torch.testing.assert_close(fsdp.checkpoint()["state_dict"], ddp.checkpoint()["state_dict"], rtol=0, atol=within)


def test_the_gpt_writes_the_same_sample(app):
    ddp, fsdp = both_ways(app, EXACT, "model.sample_bytes=20", "model.activation_checkpointing=true")
    assert_same_weights(ddp, fsdp)
    samples = [[line for line in run.said.splitlines() if line.startswith("  |")] for run in (ddp, fsdp)]
    assert samples[0] == samples[1] != []


@pytest.mark.parametrize("recipe", [["experiment=digits"], [*SUPERVISED, "+model.optimizer.fused=true"]])
def test_a_classifier_gets_the_same_weights(app, recipe):
    assert_same_weights(*both_ways(app, EXACT, *recipe))


@pretend.needed
def test_on_a_device_the_gpt_takes_the_fused_optimizer(app):
    ddp, fsdp = both_ways(pretend.machine(app), EXACT, "model.sample_bytes=4")
    assert fsdp.checkpoint()["optimizer_states"][0]["param_groups"][0]["fused"]
    assert_same_weights(ddp, fsdp)


@pytest.mark.parametrize(("precision", "within"), [("64-true", 1e-9), ("bf16-mixed", 0.005)])
def test_the_fine_tune_writes_the_same_model(app, precision, within):
    from transformers import AutoModelForCausalLM

    write_tiny_model(app.cwd / "tiny")
    command = ["experiment=finetune", "model.pretrained=tiny", "data.passage_bytes=48", "model.lr=0.005"]
    command += ["model.activation_checkpointing=true", f"trainer.precision={precision}"]
    ddp, fsdp = both_ways(app, *command)
    assert fsdp.curve("train/loss") == pytest.approx(ddp.curve("train/loss"), abs=within)
    assert_same_weights(ddp, fsdp, within)
    model = AutoModelForCausalLM.from_pretrained(fsdp.path / "model")
    assert model.lm_head.weight is model.transformer.wte.weight
    weights = {f"net.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(weights, dict(fsdp.checkpoint()["state_dict"]), rtol=0, atol=0)
