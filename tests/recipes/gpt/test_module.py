import pytest
import torch
from hydra.utils import instantiate

from trainer_app.errors import Refused
from trainer_app.recipes.common.builtin_text import python_manual
from trainer_app.recipes.gpt import GPT, printable


def test_it_learns_more_than_byte_frequencies_and_reloads(recipe, trainer, tmp_path, capsys):
    model, data = recipe("model.context=16")
    fit = trainer(max_steps=200)
    fit.fit(model, data)
    assert "  | The " in capsys.readouterr().out
    counts = torch.tensor(list(python_manual().encode())).bincount()
    entropy = torch.special.entr(counts / counts.sum()).sum().item()
    loss = fit.validate(model, data, verbose=False)[0]["val/loss"]
    assert loss < entropy - 0.4

    fit.save_checkpoint(tmp_path / "last.ckpt")
    reloaded = GPT.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    assert torch.cat(trainer().predict(reloaded, data.loader("predict"))).mean().item() == pytest.approx(loss, 1e-5)


def test_no_position_sees_a_later_one():
    model, tokens = GPT().double(), torch.randint(255, (2, 10))
    changed = tokens.clone()
    changed[:, 6] += 1
    differs = (model(tokens) != model(changed)).any(dim=2).any(dim=0)
    assert differs.tolist() == [False] * 6 + [True] * 4


def test_generating_with_the_cache_gives_what_the_whole_text_gives():
    net, text = GPT(context=16).double().net, list(b"ab")
    for _ in range(14):
        text.append(int(net(torch.tensor([text]))[0, -1].argmax()))
    state = torch.get_rng_state()
    generated = net.generate(b"ab", 40, temperature=1e-6)
    assert (generated[:14], len(generated)) == (bytes(text[2:]), 40)
    assert torch.equal(state, torch.get_rng_state())


def test_activation_checkpointing_keeps_less_and_gives_the_same_gradient():
    def gradient(checkpointing):
        torch.manual_seed(0)
        model, kept = GPT(activation_checkpointing=checkpointing, dropout=0.1).double(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = model.predict_step(torch.randint(256, (2, 4, 64)), 0).mean()
        assert loss.dtype == torch.float64
        return torch.autograd.grad(loss, list(model.parameters())), sum(kept)

    (plain, plain_kept), (recomputed, kept) = gradient(False), gradient(True)
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=1e-14)
    assert kept < plain_kept / 2


def test_it_compiles_to_one_graph():
    model, tokens = GPT(layers=1), torch.randint(256, (2, 8))
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(tokens), model(tokens))


def test_the_largest_size_is_gpt2_small_and_the_data_follows(config):
    composed = config("model=gpt2_small")
    with torch.device("meta"):
        net = instantiate(composed.model).net
    assert (len(net.blocks), net.blocks[0].heads, net.positions.weight.shape) == (12, 12, (1024, 768))
    assert instantiate(composed.data.val_dataset)[0][0].shape == (1024,)
    assert config("model=custom").data.train_dataset.context == 64


def test_a_sample_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\x07\x9b\u202e\r\nb\r".encode()) == "a?[2J???\nb?"


@pytest.mark.parametrize(
    "wrong", [{"width": 30}, {"layers": 0}, {"lr": "fast"}, {"lr": -1}, {"dropout": 1}, {"warmup_steps": 0.5}]
)
def test_a_wrong_setting_is_refused_by_key(wrong):
    with pytest.raises(Refused, match=f"model.{next(iter(wrong))}="):
        GPT(**wrong)
