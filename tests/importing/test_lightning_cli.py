"""Imports small LightningCLI projects, and judges them against LightningCLI itself."""

import sys

import pytest
import torch

FILES = {
    "parts.py": """
        import enum
        from dataclasses import dataclass
        from pathlib import Path
        from typing import Callable, Optional

        import pytorch_lightning as pl
        import torch
        from pytorch_lightning.cli import OptimizerCallable
        from torch import nn

        class Loss(enum.Enum):
            SQUARE = 2
            CUBE = 3

        @dataclass
        class Scale:
            factor: float = 1.0
            shift: tuple[float, float] = (0.0, 0.0)

        class Head(nn.Linear):
            def __init__(self, width: int = 4, **kwargs):
                super().__init__(width, 1, **kwargs)

        class Net(pl.LightningModule):
            def __init__(
                self,
                features: int,
                head: nn.Module,
                samples: int = 0,
                activation: type[nn.Module] = nn.ReLU,
                squash: Callable = torch.relu,
                loss: Loss = Loss.SQUARE,
                scale: Optional[Scale] = None,
                vocabulary: str = "",
                **kwargs,
            ):
                super().__init__()
                assert samples == 48 and isinstance(scale.shift, tuple) and vocabulary == "words.json"
                self.net = nn.Sequential(nn.Linear(features, head.in_features), activation(), head)
                self.squash, self.power, self.scale, self.gain = squash, loss.value, scale, kwargs["gain"]

            def training_step(self, batch, batch_idx):
                x, y = batch
                output = self.squash(self.net(x) * self.scale.factor + self.scale.shift[1])
                loss = (self.gain * output - y).abs().pow(self.power).mean()
                self.log("loss", loss, on_epoch=True, on_step=False)
                return loss

        class Injected(pl.LightningModule):
            def __init__(self, optimizer: OptimizerCallable = torch.optim.Adam, settings: Optional[dict] = None):
                super().__init__()

        class Data(pl.LightningDataModule):
            def __init__(self, features: int = 3, batch_size: int = 32, root: Path = Path()):
                super().__init__()
                assert isinstance(root, Path)
                x = torch.rand(48, features, generator=torch.Generator().manual_seed(1))
                self.set = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
                self.samples, self.batch_size = 48, batch_size

            def train_dataloader(self):
                return torch.utils.data.DataLoader(self.set, batch_size=self.batch_size)
    """,
    "main.py": """
        from pytorch_lightning.callbacks import EarlyStopping
        from pytorch_lightning.cli import LightningCLI

        import parts
        from parts import Data

        class Cli(LightningCLI):
            def add_arguments_to_parser(self, parser):
                parser.link_arguments("data.features", "model.init_args.features")
                parser.link_arguments("data.samples", "model.init_args.samples", apply_on="instantiate")
                parser.add_lightning_class_args(EarlyStopping, "stop")
                parser.set_defaults({"stop.monitor": "loss", "stop.patience": 50})

        def cli(*args):
            defaults = {"gradient_clip_val": 0.3, "max_epochs": 99}
            return Cli(datamodule_class=Data, trainer_defaults=defaults, args=list(args) or None)

        if __name__ == "__main__":
            cli()
    """,
    "configs/fit.yaml": """
        seed_everything: 7
        trainer:
          max_epochs: 3
          accumulate_grad_batches: 2
          precision: 64
          logger: false
          callbacks:
            - class_path: ModelCheckpoint
              init_args: {monitor: loss, train_time_interval: "0:30:00"}
        model: net.yaml
        data: {batch_size: 6, root: data}
        optimizer:
          class_path: AdamW
          init_args: {lr: 1e-2, betas: [0.8, 0.9]}
        lr_scheduler:
          class_path: ReduceLROnPlateau
          init_args: {monitor: loss, mode: max, patience: 0}
    """,
    "configs/net.yaml": """
        class_path: Net
        init_args:
          head:
            class_path: parts.Head
            init_args: {width: 5, bias: false}
          activation: torch.nn.Tanh
          squash: torch.sigmoid
          loss: CUBE
          scale: {factor: 2, shift: [0, 0.5]}
          vocabulary: words.json
        dict_kwargs: {gain: 3}
    """,
}
SOURCE = "configs/fit.yaml"
STOCK = """
import contextlib, sys, torch, main
arguments, sys.argv[1:] = ["fit", *sys.argv[1:]], []
with open("printed.yaml", "w") as file, contextlib.redirect_stdout(file), contextlib.suppress(SystemExit):
    main.cli(*arguments, "--print_config")
torch.save(main.cli(*arguments).model.state_dict(), "stock.pt")
"""


@pytest.fixture(autouse=True)
def files(project):
    project.write(FILES)


@pytest.mark.slow
def test_the_file_and_its_printed_form_train_the_weights_of_lightning_cli(project):
    app = project.app
    overrides = ["model.init_args.head.init_args.width=6", "optimizer.lr=0.03", "trainer.accelerator=cpu"]
    app.shell(sys.executable, "-c", STOCK, "--config", SOURCE, *(f"--{each}" for each in overrides)).wait()
    stock = torch.cat([tensor.flatten() for tensor in torch.load(app.cwd / "stock.pt").values()])

    imported = project.imported(SOURCE, *overrides)
    assert imported.warnings == ""
    assert imported.file["data"]["global_batch_size"] == 12
    assert imported.file["checkpoint"] == {"monitor": "loss", "every_n_minutes": 30}
    assert imported.file["model"]["module"]["features"] == "${data.module.features}"
    assert (imported.train("trainer.devices=2").weights - stock).abs().max() < 1e-9

    printed = project.imported("printed.yaml")
    assert printed.warnings == ""
    for section in ("trainer", "checkpoint", "callbacks"):
        assert printed.file[section] == imported.file[section]
    assert printed.file["model"]["optimizer"] == imported.file["model"]["optimizer"]
    printed.train("trainer.max_epochs=1", into="printed")
    assert (printed.train(into="printed").weights - stock).abs().max() < 1e-9


def test_overrides_are_read_as_lightning_cli_reads_them(project):
    project.write({"more.yaml": "trainer: {max_epochs: 5, devices: 2}\n"})
    file = project.imported(
        SOURCE,
        "--config",
        "more.yaml",
        "--model.loss",
        "SQUARE",
        "optimizer=SGD",
        "optimizer.momentum='0.5'",
        "trainer.callbacks+=LearningRateMonitor",
        "trainer.callbacks.log_momentum=true",
        "lr_scheduler=null",
    ).file
    assert file["trainer"]["max_epochs"] == 5
    assert file["data"]["global_batch_size"] == 24
    assert file["model"]["module"]["loss"]["path"] == "parts.Loss.SQUARE"
    assert file["model"]["optimizer"] == {"_target_": "torch.optim.SGD", "_partial_": True, "lr": 0.01, "momentum": 0.5}
    assert file["callbacks"]["learning_rate_monitor"]["log_momentum"] is True
    assert "lr_scheduler" not in file["model"]


SECTIONS = """# lightning.pytorch==2.6.0
shared: &shared {batch_size: 8}  # for both commands
fit:
  model:
    class_path: parts.Injected
    init_args:
      optimizer: {class_path: SGD, init_args: {lr: 1e-4}}
      settings: {class_path: torch.optim.SGD}
  data:
    class_path: parts.Data
    init_args:
      <<: *shared
      features: ${fit.data.init_args.batch_size}
  trainer.max_steps: 4
test:
  ckpt_path: best
"""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_with_a_fit_section_is_read_as_windows_saves_it_and_without_a_script(project, encoding):
    (project.app.cwd / "main.py").unlink()
    project.write({"sections.yaml": SECTIONS.replace("\n", "\r\n").encode(encoding)})
    imported = project.imported("sections.yaml")
    assert imported.file["model"] == {
        "_target_": "parts.Injected",
        "optimizer": {"_target_": "torch.optim.SGD", "_partial_": True, "lr": 1e-4},
        "settings": {"class_path": "torch.optim.SGD"},
    }
    assert imported.file["data"]["global_batch_size"] == 8
    assert imported.file["data"]["module"]["features"] == "${data.module.batch_size}"
    assert imported.file["trainer"] == {"max_steps": 4}
    assert "left out test:" in imported.said
    assert "links and defaults are unknown" in imported.warnings


UNGUARDED = """
    from lightning.pytorch.cli import LightningCLI
    from parts import *

    class Other(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.batch_size", "model.features", compute_fn=lambda size: size + 1)
            parser.link_arguments("model.net", "data.root", apply_on="instantiate")

        def before_fit(self):
            self.model.requires_grad_(False)

    Other(Net, Data, seed_everything_default=5)
"""


def test_a_script_is_read_without_being_run_and_what_it_hides_is_said(project):
    project.write({"other.py": UNGUARDED, "flat.yaml": "model: {head: parts.Head}\n"})
    message = project.refused("flat.yaml")
    assert "other.py links model.net to data.root" in message
    assert "data.root=VALUE" in message
    imported = project.imported("flat.yaml", "data.root=here")
    assert imported.file["model"] == {"_target_": "parts.Net", "head": {"_target_": "parts.Head"}, "features": 33}
    assert (imported.file["seed"], imported.file["data"]["global_batch_size"]) == (5, 32)
    assert "Other.before_fit in other.py will not run" in imported.warnings

    assert "script=main.py" in project.refused(SOURCE)
    assert project.imported(SOURCE, "script=main.py").file["trainer"]["gradient_clip_val"] == 0.3


ONE_FILE = """
    import pytorch_lightning as pl
    import toy
    import torch
    from jsonargparse import lazy_instance
    from pytorch_lightning.cli import LightningCLI, instantiate_class

    class Whole(toy.Net):
        def __init__(
            self,
            optimizer_init: dict,
            batch_size: int = 5,
            extra: torch.nn.Module = lazy_instance(torch.nn.Linear, in_features=2, out_features=3),
        ):
            super().__init__()
            self.save_hyperparameters(ignore="extra")

        def configure_optimizers(self):
            return instantiate_class(self.parameters(), self.hparams.optimizer_init)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(toy.Points(20), self.hparams.batch_size)

    class Linking(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_optimizer_args(torch.optim.SGD, link_to="model.init_args.optimizer_init")

    if __name__ == "__main__":
        Linking(pl.LightningModule, subclass_mode_model=True)
"""


def test_a_project_in_one_file_with_its_own_loader_and_a_linked_optimizer_trains(project):
    source = """
        model: {class_path: __main__.Whole, init_args: {extra: {init_args: {out_features: 4}}}}
        optimizer: {lr: 0.5}
        trainer: {devices: 1, max_epochs: 1, precision: 64}
    """
    project.write({"whole.py": ONE_FILE, "whole.yaml": source})
    imported = project.imported("whole.yaml", "script=whole.py")
    model = imported.file["model"]
    assert model["_target_"] == "whole.Whole"
    assert model["optimizer_init"]["init_args"] == {"lr": 0.5}
    assert (model["extra"]["in_features"], model["extra"]["out_features"]) == (2, 4)
    assert imported.train().result["global_step"] == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (f"{SOURCE} model=null", "has no LightningModule. It has:"),
        (f"{SOURCE} model=parts.Head", "model (parts.Head)"),
        (f"{SOURCE} model=Nett", "Did you mean Net?"),
        (f"{SOURCE} data.batch_sise=3", "Did you mean batch_size?"),
        (f"{SOURCE} data=gone.yaml", "names gone.yaml"),
        ("fit.yaml", "fit is [1]"),
        ("list.yaml", "init_args is [1]"),
        ("flat.yaml", "model has arguments (lr) but no class_path"),
    ],
)
def test_bad_input_is_refused_with_what_was_found(project, arguments, words):
    project.write({"flat.yaml": "model: {lr: 0.1}\n", "fit.yaml": "fit: [1]\n"})
    project.write({"list.yaml": "model: {class_path: toy.Net, init_args: [1]}\n"})
    assert words in project.refused(*arguments.split())


def test_a_seed_that_the_script_sets_counts_unless_the_file_has_one(project):
    project.write(
        {
            "seeded.py": "from pytorch_lightning import cli, seed_everything\nseed_everything(42)\ncli.LightningCLI()",
            "bare.yaml": "seed_everything: true\nmodel: {class_path: toy.Net}",
        }
    )
    assert project.imported("bare.yaml", "script=seeded.py").file["seed"] == 42
    assert project.imported("bare.yaml", "script=seeded.py", "seed_everything=0").file["seed"] == 0
