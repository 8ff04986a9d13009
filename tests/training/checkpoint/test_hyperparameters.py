"""Stock `load_from_checkpoint` gives the trained model, or says how to get it."""

import argparse
import collections
import functools
import importlib
import pathlib

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from tests.harness import PROJECT
from trainer_app.errors import Refused
from trainer_app.training.checkpoint import hyperparameters, load_guard
from trainer_app.training.project import Project

pytestmark = pytest.mark.filterwarnings("ignore:Attribute", "ignore:The `srun` command")
SECRET = "s3cret-for-this-test"
Point = collections.namedtuple("Point", "x y")


@pytest.fixture
def exported(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PROJECT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_TOKEN", SECRET)
    return importlib.import_module("exported")


def save(module, change=lambda: None, **entries):
    """Writes run.ckpt from what stock Lightning gives the store."""
    simplifier = hyperparameters.Simplifier(Project(module, None, {}))
    pl.utilities.parsing.clean_namespace(module.hparams)
    change()
    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(module)
    trainer.save_checkpoint("stock.ckpt", weights_only=False)
    checkpoint = torch.load("stock.ckpt", weights_only=False) | entries
    if "hyper_parameters" in checkpoint:
        checkpoint["hyper_parameters"] = module.hparams
    simplifier.simplify(checkpoint)
    torch.save(checkpoint, "run.ckpt")


def export(built, trust=False):
    checkpoint = torch.load("run.ckpt", weights_only=True)
    load_guard.remove(checkpoint)
    completion = hyperparameters.complete(checkpoint, Project(built, None, {}), trust)
    torch.save(checkpoint, "model.ckpt")
    return completion


def load_export(cls, **arguments):
    return cls.load_from_checkpoint("model.ckpt", weights_only=False, **arguments)


OBJECTS = {
    "class": lambda exported: nn.Tanh,
    "function": lambda exported: torch.nn.functional.gelu,
    "partial": lambda exported: functools.partial(nn.LeakyReLU, 0.3),
    "enum": lambda exported: exported.Mode.HARD,
    "path": lambda exported: pathlib.Path("a/b"),
    "dataclass": lambda exported: exported.Settings(2.0),
    "namespace": lambda exported: argparse.Namespace(slope=2.0),
    "module": lambda exported: nn.LeakyReLU(0.3),
    "named tuple": lambda exported: Point(1, 2),
    "array": lambda exported: np.arange(3),
    "nested": lambda exported: {"layers": [1, nn.Tanh]},
}


@pytest.mark.parametrize("cls", ["Anything", "Keywords"])
@pytest.mark.parametrize("kind", OBJECTS)
def test_an_object_is_asked_for_and_is_in_the_export(exported, kind, cls):
    cls, value = getattr(exported, cls), OBJECTS[kind](exported)
    module = cls(value=value)
    save(module)
    torch.testing.assert_close(torch.load("run.ckpt", weights_only=True)["state_dict"], module.state_dict())
    for strict in True, False:
        with pytest.raises(Exception, match=r"value=VALUE, _instantiator=None.*command=export"):
            cls.load_from_checkpoint("run.ckpt", strict=strict)
    assert dict(cls.load_from_checkpoint("run.ckpt", value=3, _instantiator=None).hparams) == {"value": 3}

    assert export(cls(value=OBJECTS[kind](exported))) == hyperparameters.Completion()
    assert repr(load_export(cls).hparams.value) == repr(value)


def test_a_default_needs_no_advice(exported):
    save(exported.ClassArgument())
    assert exported.ClassArgument.load_from_checkpoint("run.ckpt").hparams.activation is nn.ReLU


def test_a_required_argument_only_has_to_be_passed(exported):
    save(exported.Required(nn.Tanh))
    with pytest.raises(TypeError, match="'value'"):
        exported.Required.load_from_checkpoint("run.ckpt")
    assert exported.Required.load_from_checkpoint("run.ckpt", value=nn.Tanh).hparams.value is nn.Tanh


def test_what_cannot_be_pickled_is_asked_for_by_the_export_too(exported):
    save(exported.Anything(lambda x: x))
    with pytest.raises(Exception, match="value=VALUE") as error:
        exported.Anything.load_from_checkpoint("run.ckpt")
    assert "export" not in str(error.value)
    assert export(exported.Anything(lambda x: x)).lacking == ["value"]
    with pytest.raises(Exception, match="value=VALUE"):
        load_export(exported.Anything)


@pytest.mark.parametrize("wrap", [str, lambda text: {"url": [f"a:{text}"]}, pathlib.Path, "Settings"])
def test_a_secret_is_never_stored_and_its_mask_never_loads(exported, wrap):
    value = exported.Settings(token=SECRET) if wrap == "Settings" else wrap(SECRET)
    save(exported.Anything(value), change=lambda: wrap == "Settings" and setattr(value, "slope", 3))
    assert export(exported.Anything(value)).lacking == ["value"]
    for name in "run.ckpt", "model.ckpt":
        assert SECRET.encode() not in pathlib.Path(name).read_bytes()
        with pytest.raises(Exception, match="value=VALUE"):
            exported.Anything.load_from_checkpoint(name)


def test_an_object_that_is_built_from_a_mask_is_not_exported(exported):
    save(exported.Anything(exported.Settings(token=SECRET)))
    assert export(exported.Anything(exported.Settings(token="${oc.env:UNSET_TOKEN}"))).lacking == ["value"]


def test_a_dictconfig_is_read_by_attribute_and_is_one_again_in_the_export(exported):
    def build():
        cfg = {"lr": 0.1, "items": 2, "net": {"slope": "${lr}"}, "layers": [{"width": 3}], "text": r"\${as typed}"}
        return exported.ConfigArgument(OmegaConf.create(cfg))

    module = build()
    save(module, change=lambda: setattr(module.hparams.cfg, "lr", 0.5))
    export(build())
    from_export = load_export(exported.ConfigArgument).hparams.cfg
    assert isinstance(from_export, DictConfig)
    for cfg in from_export, exported.ConfigArgument.load_from_checkpoint("run.ckpt").hparams.cfg:
        assert (cfg.lr, cfg["items"], cfg.net.slope, cfg.layers[0].width) == (0.5, 2, 0.5, 3)
        assert cfg.text == "${as typed}"


@pytest.mark.parametrize("make", [OmegaConf.create, pl.utilities.AttributeDict, lambda d: argparse.Namespace(**d)])
def test_one_argument_that_holds_all_is_read_by_attribute(exported, make):
    save(exported.OneArgument(make({"slope": 2.0})))
    assert exported.OneArgument.load_from_checkpoint("run.ckpt").slope == 2
    export(exported.OneArgument(make({"slope": 2.0})))
    loaded = load_export(exported.OneArgument)
    assert loaded.slope == 2
    assert isinstance(loaded.hparams, DictConfig) == (make is OmegaConf.create)


def test_one_argument_with_an_object_in_it(exported):
    cfg = argparse.Namespace(slope=2.0, activation=nn.Tanh)
    save(exported.OneArgument(cfg))
    with pytest.raises(Exception, match="cfg=VALUE"):
        exported.OneArgument.load_from_checkpoint("run.ckpt")
    assert exported.OneArgument.load_from_checkpoint("run.ckpt", cfg=cfg, _instantiator=None).slope == 2
    export(exported.OneArgument(cfg))
    assert dict(load_export(exported.OneArgument).hparams) == vars(cfg)


def test_an_object_that_has_changed_is_exported_only_with_trust(exported):
    settings = exported.Settings()
    save(exported.Anything(settings), change=lambda: setattr(settings, "slope", 3.0))
    with pytest.raises(Exception, match="command=export ckpt_path=PATH trust_checkpoint=true"):
        exported.Anything.load_from_checkpoint("run.ckpt")
    with pytest.raises(Refused, match="trust_checkpoint=true"):
        export(exported.Anything(exported.Settings()))
    export(exported.Anything(exported.Settings()), trust=True)
    assert load_export(exported.Anything).hparams.value.slope == 3


def test_a_large_object_is_not_copied_into_each_checkpoint(exported):
    table = np.zeros(20 * 2**20, np.uint8)
    save(exported.Anything(table), change=lambda: table.fill(1))
    assert pathlib.Path("run.ckpt").stat().st_size < 2**20
    assert export(exported.Anything(table)).untracked == ["value"]


def test_a_checkpoint_that_holds_objects_anyway_keeps_its_hyperparameters(exported):
    save(exported.ClassArgument(nn.Tanh), extra=pathlib.Path("object"))
    assert exported.ClassArgument.load_from_checkpoint("run.ckpt", weights_only=False).hparams.activation is nn.Tanh


def test_a_checkpoint_of_an_earlier_release_is_completed(exported):
    save(exported.ClassArgument(nn.Tanh))
    checkpoint = torch.load("run.ckpt") | {"hyper_parameters": {}}
    del checkpoint[hyperparameters.KEY]
    torch.save(checkpoint, "run.ckpt")
    assert export(exported.ClassArgument(nn.Tanh)).untracked == ["activation"]
    assert load_export(exported.ClassArgument).hparams.activation is nn.Tanh
