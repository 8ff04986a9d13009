"""command=export from a sharded checkpoint."""

import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from tests import checkpoint_files
from tests.harness import PROJECT
from tests.oracle import arguments
from tests.project import toy

SHARDED = ["trainer.strategy=fsdp", "trainer.devices=2"]


def export(app, *arguments, into, **options):
    run = app.train(*arguments, into=into, **options)
    app.run("command=export", f"run_dir={into}", **options)
    return run.path / "export"


def assert_close(first, second, tolerance):
    """Compares two checkpoints, which also hold texts."""
    assert type(first) is type(second)
    if isinstance(first, dict):
        assert list(first) == list(second)
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(first, torch.Tensor | float):
        torch.testing.assert_close(first, second, rtol=0, atol=tolerance)
    else:
        assert first == second


@pytest.mark.slow
def test_the_export_is_that_of_the_same_run_under_ddp(app):
    average = "+callbacks.ema={_target_:pytorch_lightning.callbacks.EMAWeightAveraging,decay:0.8}"
    task = [*arguments(model="derived.Net"), average]
    whole = export(app, *task, into="ddp")
    joined = export(app, *task, *SHARDED, into="fsdp")

    checkpoint = torch.load(joined / "model.ckpt", weights_only=True)
    assert_close(checkpoint, torch.load(whole / "model.ckpt", weights_only=True), 1e-9)
    assert zipfile.ZipFile(joined / "model.ckpt").testzip() is None
    saved = app["fsdp"].checkpoint()
    for key in "state_dict", "optimizer_states", "current_model_state":
        assert_close(checkpoint[key], saved[key], 0)
    weights = checkpoint["state_dict"]
    assert weights["net.blocks.1.down.weight"].data_ptr() == weights["net.blocks.2.down.weight"].data_ptr()
    torch.testing.assert_close(load_file(joined / "model.safetensors"), dict(weights), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_weight_that_is_larger_than_the_memory_allowed(app):
    task = [each for each in arguments(model="exported.Large", val=0) if "precision" not in each]
    folder = export(app, *task, "trainer.strategy=fsdp", "trainer.max_steps=1", into="run")
    assert toy.recorded(app.cwd, "added")[0] < 100
    saved = checkpoint_files.load(app.cwd / "run/checkpoints/last.ckpt")["state_dict"]["table"]
    assert saved.equal(load_file(folder / "model.safetensors")["table"])
    assert saved.equal(torch.load(folder / "model.ckpt", mmap=True)["state_dict"]["table"])


@pytest.mark.slow
def test_a_hugging_face_model_with_a_frozen_part_that_the_checkpoint_lacks(app):
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, []))).save_pretrained(app.cwd / "tiny")
    config = GPT2Config(vocab_size=4096, n_positions=4096, n_embd=8, n_layer=1, n_head=2)
    pretrained = GPT2LMHeadModel(config)
    pretrained.save_pretrained(app.cwd / "tiny")
    folder = export(app, *arguments(model="exported.Frugal", folder="tiny", epochs=1), *SHARDED, into="run")

    loaded = AutoModelForCausalLM.from_pretrained(folder / "pretrained").state_dict()
    positions = loaded.pop("transformer.wpe.weight")
    assert positions.equal(pretrained.transformer.wpe.weight.to(positions.dtype))
    saved = app["run"].checkpoint()["state_dict"]
    assert "parts.text.transformer.wpe.weight" not in saved
    torch.testing.assert_close(loaded, {name: saved[f"parts.text.{name}"] for name in loaded}, rtol=0, atol=0)


@pytest.mark.slow
def test_a_network_that_is_a_hyperparameter(app, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT)
    task = [*arguments(model="exported.GivenANetwork", epochs=1), "+model.net._target_=sharded.Stack"]
    app.train(*task, *SHARDED)
    run = app.train("command=export", "trust_checkpoint=true")
    checkpoint = torch.load(run.path / "export/model.ckpt", weights_only=False)
    net = checkpoint["hyper_parameters"]["net"]
    assert net.note == "changed" and "forward" not in vars(net.blocks[0])
    saved = app["run"].checkpoint()["state_dict"]
    torch.testing.assert_close(net.state_dict(), {name: saved[f"net.{name}"] for name in net.state_dict()})


@pytest.mark.slow
@pytest.mark.parametrize("inverts", [False, True])
def test_what_the_constructor_computes_is_as_in_the_run(app, inverts):
    task = arguments(model="exported.DropsASmallLayer", epochs=1, inverts=inverts)
    export(app, *task, "trainer.strategy=fsdp", into="run")
    assert toy.recorded(app.cwd, "exported") == toy.recorded(app.cwd, "small")[-1:]
