"""Fails when one of the private parts in compat/building.py moves."""

import copy
import io
from contextlib import contextmanager

import pytest
import pytorch_lightning as pl
import torch

from trainer_app.compat import building


class Recording(building.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert building.is_operator(func)
        self.calls.append((func, building.written_arguments(func, args, kwargs or {})))
        return func(*args, **kwargs or {})


def test_a_mode_sees_what_each_operator_writes_to():
    source, target = torch.ones(2), torch.ones(2)
    with Recording() as mode:
        source.double()
        target.copy_(source)
        torch.neg(source, out=target)
        with building.unwatched():
            target.zero_()
    assert mode.calls[0] == (building.CONVERT, [])
    assert [list(map(id, written)) for _, written in mode.calls[1:]] == [[id(target)]] * 2


def test_views_and_hooks_are_seen():
    tensor = torch.ones(4, requires_grad=True)
    assert building.has_storage_to_itself(tensor)
    view = tensor[1:]
    assert not building.has_storage_to_itself(tensor)
    assert building.viewed_tensor(view) is tensor


@pytest.mark.parametrize("map_location", [None, "cpu", lambda storage, _: storage])
def test_loads_and_deep_copies_take_our_storage(map_location):
    ours = torch.zeros(3).untyped_storage()
    file = io.BytesIO()
    torch.save(torch.ones(3), file)
    file.seek(0)
    with building.loaded_storages_passed_to(lambda _: ours), building.storages_cloned_by(lambda _: ours):
        assert torch.load(file, map_location).data_ptr() == ours.data_ptr()
        assert copy.deepcopy(torch.ones(3)).data_ptr() == ours.data_ptr()


def test_the_initial_hyperparameters_are_where_we_think():
    module = pl.LightningModule()
    module.save_hyperparameters({"rate": 2})
    assert vars(module)[building.INITIAL_HYPERPARAMETERS] == {"rate": 2}


@pytest.mark.filterwarnings("ignore")
def test_lightning_calls_the_setup_hooks_in_our_contexts():
    inside, seen = [], {}

    @contextmanager
    def context(name):
        inside.append(name)
        yield
        inside.pop()

    class Data(pl.LightningDataModule):
        def setup(self, stage):
            seen["data"] = inside[-1:]

        def predict_dataloader(self):
            return [torch.ones(1)]

    class Module(pl.LightningModule):
        def setup(self, stage):
            seen["setup"] = inside[-1:]

        def configure_model(self):
            seen["configure_model"] = inside[-1:]

        def forward(self, batch):
            seen["forward"] = inside[-1:]

    with building.around_setup_hooks(lambda: context("model"), lambda: context("data")):
        pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).predict(Module(), datamodule=Data())
    assert seen == {"data": ["data"], "setup": ["model"], "configure_model": ["model"], "forward": []}
