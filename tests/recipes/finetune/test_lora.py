import pytest
import torch

from tests.recipes.finetune.tiny import sums, write_lines, write_tiny_chat_model, write_tiny_model
from trainer_app.errors import Refused
from trainer_app.recipes.finetune import CausalLM
from trainer_app.training.checkpoint.pretrained import load_weights


def test_on_a_stock_trainer_only_the_adapter_is_trained_and_saved(recipe, trainer, chat_model, tmp_path):
    from transformers import AutoModelForCausalLM

    lines = write_lines(tmp_path / "chat.jsonl", [{"messages": messages} for messages in sums(30)])
    settings = [f"model.pretrained={chat_model}", f"data.path={lines}", "model.lora.rank=4", "model.lr=0.02"]
    model, data = recipe("experiment=finetune", *settings, "model.lora.targets=[q_proj,down_proj]")
    fit = trainer(max_epochs=2)
    before = fit.validate(model, data, verbose=False)[0]["val/loss"]
    fit.fit(model, data)
    assert fit.callback_metrics["val/loss"] < before - 0.01

    fit.save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)
    adapters = [name for name in saved["state_dict"] if ".lora_" in name]
    assert saved["state_dict"].keys() - adapters == {"base_check._extra_state"}
    assert len(adapters) == len(saved["optimizer_states"][0]["state"]) == 8

    tokens = torch.arange(9)[None]
    expected = model.eval()(tokens)
    reloaded = CausalLM.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    torch.testing.assert_close(reloaded.eval()(tokens), expected)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "model")(tokens).logits, expected)
    with pytest.raises(Refused, match="(?s)holds an adapter.*export/pretrained"):
        CausalLM(str(tmp_path / "model"))
    with pytest.raises(Refused, match="no tensor that fits"):
        load_weights(CausalLM(chat_model, lora={"rank": 2}), saved, "last.ckpt")


def test_a_state_dict_loads_neither_without_its_adapter_nor_on_another_base(chat_model, tmp_path):
    model = CausalLM(chat_model, lora={"rank": 2})
    state = model.state_dict()
    torch.nn.Sequential(model).load_state_dict({f"0.{name}": value for name, value in state.items()})
    with pytest.raises(RuntimeError, match="Missing key.*lora_B"):
        model.load_state_dict({name: value for name, value in state.items() if "lora_B" not in name})
    write_tiny_chat_model(tmp_path, seed=1)
    with pytest.raises(Refused, match="model.pretrained=.* does not have the weights"):
        CausalLM(str(tmp_path), lora={"rank": 2}).load_state_dict(state)


def test_the_defaults_reach_every_linear_layer_of_gpt_2(tmp_path):
    write_tiny_model(tmp_path)
    ((label, text),) = CausalLM(str(tmp_path), lora={"rank": 2}).trainer_app_notes(None)
    assert (label, text) == ("lora", "rank 2 · alpha 4 · all linear layers · 512 parameters in 4 adapters")


def test_settings_without_a_rank_get_a_warning(chat_model):
    assert CausalLM(chat_model, lora={"rank": None, "alpha": None}).trainer_app_notes(None) == []
    assert "no rank" in dict(CausalLM(chat_model, lora={"alpha": 8}).trainer_app_notes(None))["warning"]


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (
            {"rank": 2, "targets": ["q_proj", "query"]},
            "model.lora.targets holds 'query', which matches no layer.*k_proj",
        ),
        ({"rank": 2, "targets": "proj"}, "holds 'proj', which matches no layer"),
        ({"rank": 2, "targets": ["lm_head"]}, "'lm_head', whose weight is tied"),
        ({"rank": 2, "targets": ["mlp"]}, "model.lora.targets=.* does not fit.*Choose from q_proj"),
        ({"rank": 2, "targets": []}, "names no layer"),
        ({"rank": 0}, "model.lora.rank=0"),
        ({"rank": 2, "alpha": 0}, "model.lora.alpha=0"),
        ({"r": 2}, "holds rank, alpha and targets"),
        (8, "model.lora.rank=8"),
    ],
)
def test_wrong_settings_are_named(chat_model, lora, message):
    with pytest.raises(Refused, match=f"(?s){message}"):
        CausalLM(chat_model, lora=lora)
