"""Imports small Hydra projects."""

import pytest
from omegaconf import OmegaConf

from tests.harness import COMMAND
from tests.oracle import Plain

pytestmark = pytest.mark.slow

CODE = """
    import os
    import pytorch_lightning as pl
    import toy
    from omegaconf import DictConfig
    from torch.utils.data import DataLoader

    class Net(toy.Net):
        def __init__(self, optim, marker=None, **others):
            assert isinstance(optim, DictConfig), "the project's code expects Hydra's own conversion"
            super().__init__(lr=optim.lr)
            open(marker or os.devnull, "w").close()

    class Data(pl.LightningDataModule):
        def __init__(self, size, batch_size, root=None):
            super().__init__()
            self.size, self.batch_size = size, batch_size

        def train_dataloader(self):
            return DataLoader(toy.Points(self.size), batch_size=self.batch_size.train, shuffle=True)

    class Dividing(Data):
        def setup(self, stage):
            ranks = self.trainer.world_size
            self.each = self.batch_size.train // ranks

        def train_dataloader(self):
            return DataLoader(toy.Points(self.size), self.each, shuffle=True)

    class Doubling(Data):
        def train_dataloader(self):
            return DataLoader(toy.Points(self.size), batch_size=2 * self.batch_size.train)

    class Budget(Data):
        def train_dataloader(self):
            return DataLoader(toy.Points(self.size), batch_sampler=[[0, 1], [2], [3, 4, 5], [6]])
"""
FILES = {
    "lab/__init__.py": "",
    "lab/code.py": CODE,
    "lab/setup_config.py": """
        import os
        from omegaconf import OmegaConf

        os.environ["LAB_ROOT"] = os.path.dirname(__file__)
        OmegaConf.register_new_resolver("eval", eval)
    """,
    "train.py": """
        import hydra
        import lab.setup_config

        @hydra.main(config_path="conf", config_name="config", version_base="1.3")
        def main(cfg):
            learner = hydra.utils.instantiate(cfg.learner)
            hydra.utils.instantiate(cfg.trainer).fit(learner, hydra.utils.instantiate(cfg.feed))

        main()
    """,
    "conf/config.yaml": """
        defaults:
          - trainer: default
          - feed: small
          - _self_
          - experiment: null
          - override hydra/job_logging: a_plugin_that_is_not_installed
        name: their_name
        lr: 5e-2
        notify: slack
        learner:
          _target_: lab.code.Net
          optim:
            lr: ${lr}
          marker: built
    """,
    "conf/trainer/default.yaml": """
        _target_: pytorch_lightning.Trainer
        accelerator: gpu
        devices: 1
        num_nodes: 1
        accumulate_grad_batches: 1
        precision: 64
        max_epochs: 2
        strategy: {_target_: pytorch_lightning.strategies.DDPStrategy, find_unused_parameters: true}
    """,
    "conf/feed/small.yaml": """
        _target_: lab.code.Data
        size: 50
        root: ${oc.env:LAB_ROOT}/data
        batch_size: {train: 6, val: 100}
    """,
    "conf/feed/large.yaml": """
        defaults: [small]
        size: 1024
        batch_size:
          train: ${eval:'512 // ${trainer.devices}'}
    """,
}
SOURCE = "conf/config.yaml"


@pytest.fixture(autouse=True)
def files(project):
    project.write(FILES)


def experiment(project, text):
    project.write({"conf/experiment/theirs.yaml": "# @package _global_\n" + OmegaConf.to_yaml(OmegaConf.create(text))})
    return "experiment=theirs"


def test_a_project_with_its_own_trainer_group_is_imported_and_trains_the_plain_loops_weights(project):
    assert "command=import" in project.app.refused("--config-dir", "conf")
    imported = project.imported(SOURCE, "trainer.devices=2")
    assert not (project.app.cwd / "built").exists()
    assert imported.warnings == ""
    assert imported.command == "python -m trainer_app --config-dir conf experiment=x1"
    assert imported.file["source"] == SOURCE
    assert imported.file["imports"] == ["lab.setup_config"]
    assert imported.file["model"]["optim"] == {"lr": "${lr}"}
    assert imported.file["trainer"]["find_unused_parameters"] is True
    assert str(project.app.cwd) not in imported.text
    assert "left out name, notify:" in imported.said

    run = imported.train()
    assert "2 ranks" in run.said
    assert Plain(size=50, batch=12, epochs=2).gap(run) < 1e-9


def test_batch_arithmetic_over_devices_becomes_the_global_batch(project):
    imported = project.imported(SOURCE, "feed=large")
    assert imported.file["data"]["global_batch_size"] == 512
    assert "512 per step = 2 ranks" in imported.train("trainer.devices=2", "trainer.max_epochs=1").said


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("feed=large trainer.devices=3", {"global_batch_size": 512}),
        ("feed=large trainer.devices=auto", {"global_batch_size": 512}),
        ("feed=large trainer.devices=4 trainer.num_nodes=2", {"global_batch_size": 1024}),
        (
            "trainer.devices=[0,3] trainer.num_nodes=3 trainer.accumulate_grad_batches=5",
            {"global_batch_size": 180, "per_device_batch_size": 6},
        ),
        ("feed._target_=lab.code.Dividing trainer.devices=3 trainer.num_nodes=2", {"global_batch_size": 6}),
        ("feed._target_=lab.code.Budget trainer.devices=2 trainer.num_nodes=2", {"microbatches_per_step": 4}),
        ("feed._target_=lab.code.Doubling trainer.devices=2", {"microbatches_per_step": 2}),
    ],
)
def test_the_step_is_the_sources(project, overrides, expected):
    data = project.imported(SOURCE, *overrides.split()).file["data"]
    del data["module"]
    assert data == expected


def test_what_counts_batches_counts_steps_and_what_differs_is_a_warning(project):
    imported = project.imported(
        SOURCE,
        "trainer.devices=auto",
        "trainer.accumulate_grad_batches=4",
        "+trainer.val_check_interval=100",
        "+trainer.limit_train_batches=10",
        "+trainer.log_every_n_steps=8",
        "trainer.strategy=deepspeed_stage_2",
        "+trainer.auto_lr_find=true",
        "~trainer.max_epochs",
        "+ckpt_path=old.ckpt",
    )
    assert imported.file["trainer"] == {
        "precision": "64-true",
        "val_check_interval": 25,
        "limit_train_batches": 3,
        "log_every_n_steps": 8,
        "max_epochs": 1000,
    }
    for words in ("12 batches, not 10", "deepspeed_stage_2", "auto_lr_find", "as many GPUs", "starts afresh"):
        assert words in imported.warnings


def test_callbacks_and_loggers_are_mapped_and_secrets_stay_out(project):
    choice = experiment(
        project,
        """
        patience: 4
        trainer:
          callbacks:
            - {_target_: pytorch_lightning.callbacks.ModelCheckpoint, monitor: val/loss, every_n_train_steps: 5}
            - {_target_: pytorch_lightning.callbacks.ModelCheckpoint, monitor: val/acc, mode: max, dirpath: /x}
            - {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: a, patience: '${patience}', strict: true}
            - {_target_: pytorch_lightning.callbacks.RichProgressBar}
        trackers:
          one: {_target_: pytorch_lightning.loggers.WandbLogger, project: '${name}', offline: true, job_type: t}
          two: {_target_: pytorch_lightning.loggers.TensorBoardLogger, save_dir: logs}
          comet: {_target_: pytorch_lightning.loggers.CometLogger, api_key: made-up-key-1}
          flow: {_target_: pytorch_lightning.loggers.MLFlowLogger, tracking_uri: 'http://me:made-up-key-2@localhost'}
        """,
    )
    imported = project.imported(SOURCE, choice, "+learner.hub=made-up-key-3", env={"HF_TOKEN": "made-up-key-3"})
    file = imported.file
    assert file["checkpoint"] == {"monitor": "val/loss", "every_n_steps": 5}
    assert file["callbacks"]["model_checkpoint"]["dirpath"] == "${hydra:runtime.output_dir}/model_checkpoint"
    assert list(file["callbacks"]) == ["model_checkpoint", "early_stopping"]
    assert file["callbacks"]["early_stopping"]["patience"] == "${patience}"
    assert "strict" not in file["callbacks"]["early_stopping"]
    assert {"override /logger": ["wandb", "tensorboard"]} in file["defaults"]
    assert (file["logger"]["project"], file["project_name"]) == ("${project_name}", "their_name")
    assert file["logger"]["mode"] == "offline"
    assert file["logger"]["comet"]["api_key"] == "${oc.env:COMET_API_KEY}"
    assert "made-up-key" not in imported.text + imported.said
    assert "WandbLogger.job_type" in imported.said
    assert "RichProgressBar" in imported.said
    variables = {"HF_TOKEN": "a", "COMET_API_KEY": "b", "FLOW_TRACKING_URI_PASSWORD": "c"}
    project.app.run(*imported.command.split()[3:], "command=plan", env=variables)


def test_the_projects_logger_file_is_not_mixed_with_the_built_in_one_of_its_name(project):
    project.write({"conf/logger/mlflow.yaml": "mlflow: {_target_: pytorch_lightning.loggers.MLFlowLogger, prefix: a}"})
    logger = project.imported(SOURCE, "+logger=mlflow").file["logger"]
    assert logger == {"mlflow": {"_target_": "pytorch_lightning.loggers.MLFlowLogger", "prefix": "a"}}


def test_every_interpolation_keeps_its_meaning(project):
    choice = experiment(
        project,
        """
        paths: {out: '${hydra:runtime.output_dir}', unused: 1}
        sizes: [3, 4]
        learner:
          by_index: ${sizes[1]}
          relative: ${..feed.size}
          selected: ${oc.select:feed.size,0}
          scaled: ${eval:'2 * ${trainer.devices}'}
          epochs: ${trainer.max_epochs}
          choice: ${hydra:runtime.choices.feed}
          folder: ${paths.out}/samples
          text: '1e-4'
          stamp: ${now:%Y}
        """,
    )
    imported = project.imported(SOURCE, choice, "trainer.devices=4")
    assert imported.file["paths"] == {"out": "${hydra:runtime.output_dir}"}
    assert imported.file["model"]["stamp"].isdecimal()
    run = imported.train("trainer.devices=1", "trainer.max_epochs=1")
    model = OmegaConf.load(run.path / "config.yaml").model
    expected = {"by_index": 4, "relative": 50, "selected": 50, "scaled": 8, "epochs": 1, "choice": "small"}
    assert {name: model[name] for name in expected} == expected
    assert imported.file["model"]["text"] == "1e-4"


def test_what_the_script_passes_by_hand_is_imported(project):
    project.write(
        {
            "plain.yaml": """
                epochs: 3
                fitting: {devices: 2, gradient_clip_val: 0.5}
                optim:
                  lr: ${times:0.01,5}
                model: {_target_: lab.code.Net}
                data: {_target_: lab.code.Data, size: 50, batch_size: {train: 4}}
            """,
            "run.py": """
                import hydra
                import pytorch_lightning as pl
                from omegaconf import OmegaConf
                from pytorch_lightning.callbacks import EarlyStopping

                @hydra.main(config_path=".", config_name="plain")
                def main(cfg):
                    pl.seed_everything(11)
                    data = hydra.utils.instantiate(cfg.data)
                    model = hydra.utils.instantiate(cfg.model, optim=cfg.optim, size=data.size, _recursive_=False)
                    stop = EarlyStopping("train/loss", patience=9)
                    trainer = pl.Trainer(**cfg.fitting, max_epochs=cfg.epochs, callbacks=[stop], min_steps=len(model))
                    trainer.fit(model, data)

                if __name__ == "__main__":
                    OmegaConf.register_new_resolver("times", lambda a, b: a * b)
                    main()
            """,
        }
    )
    imported = project.imported("plain.yaml")
    file = imported.file
    assert (file["seed"], file["epochs"], file["optim"]) == (11, 3, {"lr": 0.05})
    assert file["model"]["size"] == "${datamodule:size}"
    assert file["trainer"] == {"devices": 2, "gradient_clip_val": 0.5, "max_epochs": "${epochs}"}
    assert file["callbacks"]["early_stopping"]["patience"] == 9
    assert "min_steps=len(model)" in imported.warnings
    assert "imports" not in file
    assert imported.train("trainer.devices=1").result["global_step"] == 21


def test_structured_configs_and_a_source_folder_are_found(project):
    project.write(
        {
            "src/zoo.py": """
                from dataclasses import dataclass
                from hydra.core.config_store import ConfigStore
                import toy

                class Net(toy.Net):
                    pass

                @dataclass
                class NetConfig:
                    _target_: str = "zoo.Net"
                    lr: float = 0.25

                ConfigStore.instance().store(group="net", name="zoo", node=NetConfig)
            """,
            "conf/typed.yaml": "defaults: [{net: zoo}]\n",
        }
    )
    imported = project.imported("conf/typed.yaml")
    assert imported.file["model"] == {"_target_": "zoo.Net", "lr": 0.25}
    assert imported.command.startswith("PYTHONPATH=src:")
    assert "no train_dataloader()" in imported.warnings


def test_a_resolver_is_found_in_code_that_lies_elsewhere_and_only_the_chosen_callback_is_taken(project, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    registering = (
        "from omegaconf import OmegaConf as O\ngetattr(O, 'register_new' + '_resolver')('half', lambda x: x / 2)"
    )
    (tmp_path / "elsewhere" / "far.py").write_text(f"from toy import Net\n{registering}")
    project.write(
        {
            "far.yaml": """
                model: {_target_: far.Net, lr: '${half:${train.lr}}'}
                stock:
                  timer: {_target_: pytorch_lightning.callbacks.Timer}
                  stop: {_target_: pytorch_lightning.callbacks.EarlyStopping, monitor: a}
                train: {lr: 1, max_steps: 5, precision: bf16, callbacks: ['${stock.timer}']}
            """
        }
    )
    env = {"PYTHONPATH": f"{tmp_path / 'elsewhere'}:{project.app.env()['PYTHONPATH']}"}
    started = project.app.shell(*COMMAND, "command=import", "source=far.yaml", env=env).wait()
    file = OmegaConf.to_container(OmegaConf.load(project.app.cwd / "conf/experiment/far.yaml"))
    assert (file["imports"], list(file["callbacks"]), file["train"]) == (["far"], ["timer"], {"lr": 1})
    assert "left out stock.stop:" in started.out


def test_files_as_windows_saves_them_give_the_same_experiment(project):
    experiment(project, "lr: 1e-4")
    clean = project.imported(SOURCE, "experiment=theirs")
    project.write({"conf/experiment/theirs.yaml": "# @package _global_\nx: &x {lr: 1e-4}  # rate\n<<: *x\n"})
    for path in (project.app.cwd / "conf").rglob("*.yaml"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert project.imported(SOURCE, "experiment=theirs").file == clean.file | {"name": "x2"}
    assert clean.file["lr"] == 1e-4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("conf/confg.yaml", "does not exist. There is conf/config.yaml"),
        ("conf", "is a folder"),
        ("train.py", "is not a YAML file"),
        ("environment.yaml", "It has: name, dependencies"),
        ("broken.yaml", "not valid YAML"),
        (f"{SOURCE} ~learner", "no LightningModule. It has: feed (lab.code.Data), trainer"),
        (f"{SOURCE} learner._target_=lab.code.Nett", "lab.code.Nett, which does not import"),
        (f"{SOURCE} +other._target_=toy.Net", "2 LightningModules: learner (lab.code.Net) and other (toy.Net)"),
        (f"{SOURCE} feed=huge", "Available options in 'feed': large small"),
        (f"{SOURCE} lr=???", "lr has no value"),
        (f"{SOURCE} lr=${{unheard_of:1}}", "imports=[my.module]"),
        (f"{SOURCE} ~learner.optim", "needs optim"),
        (f"{SOURCE} name=../x", "cannot be the name"),
        (f"{SOURCE} name=images", "is built in"),
        (f"{SOURCE} -m", "not the flag -m"),
    ],
)
def test_bad_input_is_refused_with_what_was_found(project, arguments, words):
    project.write({"environment.yaml": "name: lab\ndependencies: [pip]\n", "broken.yaml": "a: [1\n"})
    assert words in project.refused(*arguments.split())


def test_nothing_is_overwritten(project):
    project.write({"conf/experiment/x.yaml": "mine"})
    assert "exists already" in project.refused(SOURCE)
    assert (project.app.cwd / "conf/experiment/x.yaml").read_text() == "mine"
