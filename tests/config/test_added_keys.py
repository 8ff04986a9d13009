"""What the recipes' configs have gained changes nothing for a run or a class from before."""

import pytest
import yaml

from tests.harness import ROOT
from trainer_app.config.added_keys import is_same_model, without_defaults
from trainer_app.config.compare import differences
from trainer_app.config.parse import parse
from trainer_app.errors import Refused
from trainer_app.runs import changes
from trainer_app.training.instantiate import instantiate

RELEASED = {
    "gpt": "layers width heads context dropout activation_checkpointing lr weight_decay warmup_steps sample_bytes",
    "causal_lm": "pretrained dropout activation_checkpointing lr weight_decay warmup_steps",
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_stored_run_without_them_continues(name):
    model = yaml.safe_load((ROOT / "conf" / "model" / f"{name}.yaml").read_text())
    stored = {key: model[key] for key in ["_target_", *RELEASED[name].split()]}
    assert without_defaults(model) == stored != model
    assert is_same_model(stored, model)
    changes.check({"model": stored}, parse({"model": model}), {}, "run")
    with pytest.raises(Refused, match="trains: model.vocab_size was <not set> and is now 300\\."):
        changes.check({"model": stored}, parse({"model": model | {"vocab_size": 300}}), {}, "run")


def from_before(width):
    return width


def with_its_own_default(vocab_size=9):
    return vocab_size


def test_a_class_gets_them_only_if_it_takes_them(monkeypatch):
    monkeypatch.setattr(changes, "from_before", from_before, raising=False)
    monkeypatch.setattr(changes, "own", with_its_own_default, raising=False)
    node = {"_target_": f"{changes.__name__}.from_before", "width": 3}
    assert instantiate(node | {"vocab_size": 256, "chat_template": None}, "model") == 3
    assert instantiate({"_target_": f"{changes.__name__}.own", "vocab_size": 256}, "model") == 256
    with pytest.raises(Refused, match="does not fit"):
        instantiate(node | {"vocab_size": 300}, "model")


def test_the_sources_of_a_mixture_may_move_but_keep_their_weights():
    def config(path, weight):
        sources = {"web": {"path": path, "weight": weight}, "code": {"path": "code", "weight": 1}}
        return {"data": {"path": sources, "train_dataset": {"path": sources}}}

    changed = differences(config("here", 1), config("there", 2), matters=lambda key: "train_dataset" in key)
    assert changed == {"data.train_dataset.path.web.weight": (1, 2)}
