import json
import sys

import pytest
import torch

from tests.recipes.finetune.tiny import write_tiny_model
from trainer_app.errors import Refused
from trainer_app.recipes.finetune import CausalLM
from trainer_app.recipes.finetune.dataset import TokenizedPassages, pad
from trainer_app.transfer import to_device


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("tiny")
    write_tiny_model(folder)
    return str(folder)


@pytest.fixture
def lines(tmp_path):
    file = tmp_path / "lines.jsonl"
    file.write_text("".join(json.dumps({"text": "abc " * (1 + number % 7)}) + "\n" for number in range(50)))
    return file


def test_it_lowers_the_loss_and_writes_a_model_that_opens(recipe, trainer, tiny, lines, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, data = recipe("experiment=finetune", f"model.pretrained={tiny}", f"data.path={lines}", "model.lr=0.02")
    fit = trainer(max_epochs=2)
    before = fit.validate(model, data, verbose=False)[0]["val/loss"]
    fit.fit(model, data)
    assert fit.callback_metrics["val/loss"] < before - 1

    tokens = AutoTokenizer.from_pretrained(tmp_path / "model")("abc abc", return_tensors="pt").input_ids
    expected = model.eval()(tokens)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "model")(tokens).logits, expected)
    fit.save_checkpoint(tmp_path / "last.ckpt")
    reloaded = CausalLM.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    torch.testing.assert_close(reloaded.eval()(tokens), expected)


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_the_loss_is_a_mean_over_tokens_without_padding(tiny):
    model = CausalLM(tiny, dropout=0)
    short, long = torch.randint(256, (3,)), torch.randint(256, (21,))
    alone = [model.net(tokens[None], labels=tokens[None]).loss for tokens in (short, long)]
    step = model.training_step(pad([short, long]), 0)
    assert step["weight"] == 22
    torch.testing.assert_close(step["loss"], (2 * alone[0] + 20 * alone[1]) / 22)
    assert model.training_step(pad([short[:1]]), 0) == {"loss": 0, "weight": 0}


@pytest.mark.parametrize(("dropout", "repeats"), [(None, False), (0, True)])
def test_dropout_is_on_unless_turned_off(tiny, dropout, repeats):
    model, tokens = CausalLM(tiny, dropout=dropout), torch.randint(256, (2, 9))
    assert torch.equal(model(tokens), model(tokens)) is repeats


def test_only_a_documents_last_passage_has_the_end_token(tiny, lines):
    lines.write_text(json.dumps({"text": "x" * 20}))
    samples = TokenizedPassages(lines, tokenizer=tiny, passage_bytes=8, val_fraction=0, test_fraction=0)
    assert [(len(tokens), int(tokens[-1]) == 256) for tokens in samples] == [(8, False), (8, False), (5, True)]


def test_a_sample_beyond_the_models_context_is_refused(tiny):
    with pytest.raises(Refused, match="(?s)65 tokens.*data.passage_bytes"):
        CausalLM(tiny)(torch.zeros(1, 65, dtype=torch.long))


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(Refused, match="model.pretrained=.* does not load"):
        CausalLM(str(tmp_path))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Refused, match=r'pip install "\.\[hf\]"'):
        CausalLM()


@pytest.mark.slow
def test_distilgpt2_improves_on_the_default_text(recipe, trainer):
    model, data = recipe("experiment=finetune", "data.passage_bytes=128", "data.max_held_out=16")
    fit = trainer(max_steps=4)
    before = fit.validate(model, data, verbose=False)[0]["val/loss"]
    fit.fit(model, data)
    assert fit.validate(model, data, verbose=False)[0]["val/loss"] < before - 0.1


def test_its_tokens_are_counted_without_reading_the_device(tiny, monkeypatch):
    model, labels = CausalLM(tiny), torch.tensor([[5, 6, 7, -100], [5, 6, -100, -100]])
    monkeypatch.setattr(model, "log", lambda *args, **kwargs: None)
    monkeypatch.setattr(model, "forward", lambda ids, mask: ids.new_zeros(*ids.shape, 9, dtype=torch.float32))
    batch = {"input_ids": labels.abs(), "labels": labels}
    assert model.training_step(to_device(batch, torch.device("meta")), 0)["weight"] == 3
    assert model.training_step(batch, 0)["weight"] == 3
