"""Imports Hydra projects whose script does part of the work by hand."""

import textwrap

import pytest

from tests.oracle import Plain

CODE = """
    import pytorch_lightning as pl
    import toy
    from torch.utils.data import DataLoader

    class Net(toy.Net):
        def __init__(self, lr=1.0, head=None):
            super().__init__(lr=lr)

    class Configured(toy.Net):
        def __init__(self, cfg):
            assert list(cfg.data) == ["batch_size"]
            super().__init__(lr=cfg.optim.lr + cfg.optim.weight_decay)

    class Data(pl.LightningDataModule):
        def __init__(self, batch_size=4):
            super().__init__()
            self.batch_size, self.width = batch_size, 3

        def train_dataloader(self):
            return DataLoader(toy.Points(50), batch_size=self.batch_size, shuffle=True)
"""
SCRIPT = """
import hydra, lab
import pytorch_lightning as pl
from hydra.utils import instantiate
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, StochasticWeightAveraging, Timer

@hydra.main(config_path="conf", config_name="config")
def main(cfg):
{}
"""
NODES = "model: {_target_: lab.Net}\ndata: {_target_: lab.Data, batch_size: 8}\n"
SOURCE = "conf/config.yaml"


def write(project, config, body):
    script = SCRIPT.format(textwrap.indent(textwrap.dedent(body), "    "))
    project.write({"lab.py": CODE, "train.py": script, SOURCE: config})


@pytest.mark.parametrize("model", [pytest.param("lab.Net(**cfg.model)", marks=pytest.mark.slow), "lab.Configured(cfg)"])
def test_classes_that_the_script_calls_train_the_plain_loops_weights(project, model):
    config = "model: {lr: 0.05}\ndata: {batch_size: 6}\n"
    config += "trainer: {max_epochs: 2, precision: 64, devices: 1, accumulate_grad_batches: 2}\n"
    if "Configured" in model:
        config += "optim: {_target_: torch.optim.Adam, lr: 0.05, weight_decay: 0}\n"
    write(project, config, f"pl.Trainer(**cfg.trainer).fit({model}, lab.Data(**cfg.data))")
    imported = project.imported(SOURCE)
    assert imported.warnings == ""
    assert Plain(size=50, batch=12, epochs=2).gap(imported.train()) < 1e-9


def test_two_modules_in_the_script_are_refused_with_advice_that_works(project):
    write(
        project,
        "model: {lr: 1}",
        "pl.Trainer().fit(lab.Net(cfg.model.lr / 2, head=5) if cfg.small else lab.Configured(cfg))",
    )
    message = project.refused(SOURCE)
    assert "2 LightningModules: Net and Configured" in message
    imported = project.imported(SOURCE, message.split()[-1].removesuffix("."))
    assert imported.file["model"] == {"_target_": "lab.Net", "head": 5}
    assert "computes lr=cfg.model.lr / 2 for module" in imported.warnings


@pytest.mark.slow
def test_positional_arguments_and_built_objects_reach_the_module(project):
    body = """
        data = instantiate(cfg.data)
        head = instantiate(cfg.head, in_features=data.width)
        model = instantiate(cfg.model, 0.3, head=head)
        options = dict(max_epochs=3, accumulate_grad_batches=4, devices=1)
        pl.Trainer(**options).fit(model, data)
    """
    write(project, NODES + "head: {_target_: torch.nn.Linear, out_features: 2}", body)
    imported = project.imported(SOURCE)
    assert imported.warnings == ""
    assert imported.file["model"]["lr"] == 0.3
    assert imported.file["model"]["head"]["in_features"] == "${datamodule:width}"
    assert imported.file["data"]["global_batch_size"] == 32
    assert imported.train().result["global_step"] == 6


def test_the_trainer_gets_what_the_script_gives_it_and_the_rest_is_said(project):
    body = """
        options = cfg.train
        pl.seed_everything(seed=options.seed)
        cfg.data.batch_size //= options.devices
        unused = Timer()
        callbacks = [LearningRateMonitor()]
        callbacks.append(StochasticWeightAveraging(0.1))
        if options.stop:
            callbacks.append(EarlyStopping("loss"))
        trainer = pl.Trainer(max_epochs=options.max_epochs, devices=options.devices, callbacks=callbacks)
        trainer.fit(instantiate(cfg.model), instantiate(cfg.data))
    """
    write(project, NODES + "seed: 1\ntrain: {seed: 5, max_epochs: 2, precision: 16, devices: 2, stop: false}", body)
    imported = project.imported(SOURCE)
    assert imported.file["seed"] == 5
    assert imported.file["trainer"] == {"devices": 2, "max_epochs": "${train.max_epochs}"}
    assert list(imported.file["callbacks"]) == ["learning_rate_monitor", "stochastic_weight_averaging"]
    assert "cfg.data.batch_size //= options.devices" in imported.warnings
    assert "EarlyStopping only under a condition" in imported.warnings


def test_a_second_trainer_for_testing_does_not_change_the_first(project):
    body = """
        model = instantiate(cfg.model)
        instantiate(cfg.trainer).fit(model, instantiate(cfg.data))
        pl.Trainer(devices=1).test(model)
    """
    write(project, NODES + "trainer: {_target_: pytorch_lightning.Trainer, devices: 4}", body)
    assert project.imported(SOURCE).file["data"]["global_batch_size"] == 32


def test_variables_may_be_texts_or_be_set_later(project):
    config = """
        logger: {_target_: pytorch_lightning.loggers.WandbLogger, offline: true, entity: '${oc.env:LAB_TEAM}'}
        saving: {_target_: pytorch_lightning.callbacks.ModelCheckpoint, monitor: a, save_top_k: '${oc.env:LAB_K,3}'}
    """
    write(project, NODES + textwrap.dedent(config), "pass")
    imported = project.imported(SOURCE)
    assert imported.file["logger"]["entity"] == "${oc.env:LAB_TEAM}"
    assert imported.file["checkpoint"]["keep"] == "${oc.env:LAB_K,3}"
    assert "LAB_TEAM is not set" in imported.warnings


def test_a_node_that_the_module_reads_as_a_mapping_keeps_its_defaults(project):
    config = """
        optim: {_target_: torch.optim.Adam, lr: 0.1, weight_decay: 0}
        task: {_target_: lab.Net, _recursive_: false, head: '${optim}'}
    """
    write(project, config, "pass")
    assert project.imported(SOURCE).file["optim"]["weight_decay"] == 0


def test_trainer_settings_at_the_top_are_not_dropped_in_silence_without_a_script(project):
    project.write({"lab.py": CODE, SOURCE: NODES + "accumulate_grad_batches: 4"})
    assert "accumulate_grad_batches is left out" in project.imported(SOURCE).warnings
