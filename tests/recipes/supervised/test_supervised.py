import copy
import dataclasses
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from trainer_app.errors import Refused
from trainer_app.recipes.supervised import Supervised
from trainer_app.recipes.supervised.batches import Unpacker

LINEAR = ["model=supervised", "model.net._target_=torch.nn.Linear", "+model.net={in_features:3,out_features:2}"]


class Difference(nn.Module):
    def forward(self, left, right):
        return left - right


@dataclasses.dataclass
class Pair:
    right: int
    left: int
    target: int


@pytest.fixture
def points():
    x = torch.randn(10, 3)
    y = (x[:, 0] > 0).long()
    return x, y, DataLoader(list(zip(x, y, strict=True)), batch_size=4)


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "RMSprop", "Rprop"])
def test_a_swapped_optimizer_trains_as_a_plain_loop(recipe, trainer, points, optimizer):
    model, _ = recipe(*LINEAR, f"model.optimizer._target_=torch.optim.{optimizer}", "model.scheduler=null")
    net = copy.deepcopy(model.net)
    decay = {} if optimizer == "Rprop" else {"weight_decay": 0.01}
    plain = getattr(torch.optim, optimizer)(net.parameters(), lr=1e-3, **decay)
    for x, y in points[2]:
        plain.zero_grad()
        F.cross_entropy(net(x), y).backward()
        plain.step()
    trainer(max_epochs=1).fit(model, points[2])
    torch.testing.assert_close(model.net.state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scheduler", "overrides", "final_lr"),
    [
        (None, [], 1e-4),
        ("CosineAnnealingLR", [], 0),
        ("ExponentialLR", ["+model.scheduler.gamma=0.5", "model.scheduler_interval=epoch"], 1e-3 / 8),
        ("ReduceLROnPlateau", ["+model.scheduler={patience:0,threshold:0.9}"], 1e-5),
    ],
)
def test_schedulers(recipe, trainer, points, scheduler, overrides, final_lr):
    target = [f"model.scheduler._target_=torch.optim.lr_scheduler.{scheduler}"] if scheduler else []
    fit = trainer(max_epochs=3)
    fit.fit(recipe(*LINEAR, *target, *overrides)[0], points[2], points[2])
    assert fit.optimizers[0].param_groups[0]["lr"] == pytest.approx(final_lr)


def test_scores_respect_class_weights_and_ignored_targets(trainer, points):
    x, y, _ = points
    y[3:8] = -100  # All of the second batch.
    model = Supervised(nn.Linear(3, 2), nn.CrossEntropyLoss(weight=torch.tensor([0.3, 2.0])))
    scores = trainer().validate(model, DataLoader(list(zip(x, y, strict=True)), 4), verbose=False)[0]
    right = (model(x).argmax(1) == y).sum().item()
    assert scores == pytest.approx({"val/loss": model.loss(model(x), y).item(), "val/acc": right / 5})


def test_regression_has_no_accuracy_and_reloads(trainer, tmp_path):
    loader, fit = DataLoader([(torch.ones(3), torch.ones(2))]), trainer(max_steps=1)
    model = Supervised(nn.Linear(3, 2), F.mse_loss, lr=0.5)
    fit.fit(model, loader, loader)
    assert set(fit.callback_metrics) == {"train/loss", "val/loss"}
    fit.save_checkpoint(tmp_path / "last.ckpt")
    reloaded = Supervised.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True, net=nn.Linear(3, 2))
    assert torch.equal(reloaded.net.weight, model.net.weight)
    assert reloaded.hparams["lr"] == 0.5


@pytest.mark.parametrize(
    ("batch", "unlabelled", "keys"),
    [
        ((5, 3, 9), (5, 3), None),
        (([5, 3], 9), ([5, 3],), None),
        (({"right": 3, "left": 5}, 9), {"right": 3, "left": 5}, None),
        (Pair(3, 5, 9), {"right": 3, "left": 5}, None),
        ({"b": 3, "id": 0, "a": 5, "target": 9}, {"b": 3, "a": 5}, ["a", "b"]),
    ],
)
def test_several_inputs_reach_the_net(batch, unlabelled, keys):
    net = Difference()
    unpacker = Unpacker(net, keys, "target")
    args, kwargs, target = unpacker.labelled(batch)
    assert (net(*args, **kwargs), target) == (2, 9)
    for predicted in (batch, unlabelled):
        args, kwargs = unpacker.unlabelled(predicted)
        assert net(*args, **kwargs) == 2


def test_dict_batches_that_do_not_fit_name_the_setting():
    unpacker = Unpacker(nn.Linear(1, 1), None, "label")
    assert unpacker.labelled({"image": 1, "label": 2}) == ((1,), {}, 2)
    with pytest.raises(Refused, match=r"model.target_key .*\['x', 'y'\]"):
        unpacker.labelled({"x": 1, "y": 2})
    with pytest.raises(Refused, match="model.input_keys"):
        unpacker.labelled({"x": 1, "id": 2, "label": 3})


@pytest.mark.parametrize(
    "wrong",
    [
        {"net": {}},
        {"loss": "mse"},
        {"loss": nn.CrossEntropyLoss(reduction="sum")},
        {"loss": lambda output, target: output},
        {"optimizer": partial(nn.Linear)},
        {"optimizer": partial(torch.optim.SGD, betas=(0.9, 0.9))},
        {"scheduler": partial(torch.optim.SGD)},
        {"scheduler": partial(torch.optim.lr_scheduler.StepLR)},
        {"warmup_steps": 2, "scheduler": None},
    ],
)
def test_a_wrong_part_is_refused_by_key(trainer, points, wrong):
    with pytest.raises(Refused, match=f"^model.{next(iter(wrong))}"):
        trainer(max_steps=3).fit(Supervised(**{"net": nn.Linear(3, 2), **wrong}), points[2])


def test_bce_loss_is_computed_outside_autocast(monkeypatch):
    module, seen = Supervised(nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), nn.BCELoss()), []
    module.loss.register_forward_pre_hook(
        lambda _, args: seen.append((torch.is_autocast_enabled("cpu"), args[0].dtype))
    )
    monkeypatch.setattr(module, "log", lambda *args, **kwargs: None)
    with torch.autocast("cpu", torch.bfloat16):
        module.training_step((torch.ones(3, 2), torch.ones(3, 1)), 0)
    assert seen == [(False, torch.float32)]


def test_an_argument_that_hydra_has_bound_is_kept(recipe, trainer, points):
    model, _ = recipe(*LINEAR, "+model.optimizer.lr=0.25", "model.scheduler=null")
    fit = trainer(max_epochs=1)
    fit.fit(model, points[2])
    assert fit.optimizers[0].param_groups[0]["lr"] == 0.25
