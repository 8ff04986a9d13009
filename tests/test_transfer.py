"""The meta device stands in for a GPU: to read a number from it, which would make the host wait, is an error."""

from dataclasses import dataclass

import pytest
import torch

from trainer_app.recipes.supervised import Supervised
from trainer_app.transfer import count_on_host, to_device

META = torch.device("meta")
LABELS = torch.tensor([1, -100, 0, 2])


@dataclass
class Rows:
    labels: torch.Tensor
    name: str


class MovingItself:
    def to(self, device):
        return device


def test_every_part_of_a_batch_moves_as_in_lightning():
    moved = to_device({"pair": (torch.ones(2), Rows(LABELS, "a")), "own": MovingItself(), "n": 3}, META)
    inputs, rows = moved.pop("pair")
    assert (inputs.device, rows.labels.device, rows.name, moved) == (META, META, "a", {"own": META, "n": 3})


def test_labels_are_counted_on_the_host_until_they_change():
    (labels,) = to_device([LABELS], META)
    assert count_on_host(torch.sum, labels, "device") == -97
    assert count_on_host(torch.sum, labels + 1, "device") == "device"
    labels[:2].zero_()
    assert count_on_host(torch.sum, labels, "device") == "device"


@pytest.mark.parametrize("class_weights", [None, torch.ones(3)])
def test_supervised_returns_its_weight_on_the_host_unless_classes_have_weights(class_weights, monkeypatch):
    module = Supervised(torch.nn.Linear(2, 3), torch.nn.CrossEntropyLoss(class_weights)).to(META)
    monkeypatch.setattr(module, "log", lambda *args, **kwargs: None)
    weight = module.training_step(to_device([torch.ones(4, 2), LABELS], META), 0)["weight"]
    assert weight == 3 if class_weights is None else weight.is_meta
