"""command=export, and what stock Lightning makes of a run's checkpoints."""

import fcntl
import importlib.util
import os
import shutil
import signal
import sys

import pytest
import pytorch_lightning as pl
import torch
from omegaconf import DictConfig
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from tests.harness import PROJECT, ROOT, until
from tests.launch.helpers import free_port
from tests.oracle import Plain, arguments, layout, whole
from tests.project import toy

pytestmark = pytest.mark.filterwarnings("ignore:Attribute")
TANH = "+model.activation={_target_:hydra.utils.get_class,path:torch.nn.Tanh}"


@pytest.fixture
def exported(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT)
    return importlib.import_module("exported")


def assert_is_the_trained_model(app, exported, module, step=10):
    torch.testing.assert_close(exported.predict(module), torch.load(app.cwd / f"predicted-{step}.pt"))


def export(app, *more, into="run", **options):
    return app.run("command=export", f"run_dir={into}", *more, **options).text


def weights(run):
    return torch.cat([tensor.flatten() for tensor in torch.load(run.path / "export/model.ckpt")["state_dict"].values()])


def test_a_class_argument_never_loads_as_its_default(app, exported):
    own = "+callbacks.own={_target_:pytorch_lightning.callbacks.ModelCheckpoint,filename:own,save_weights_only:true}"
    task = [*arguments(model="exported.ClassArgument", epochs=None), TANH, own, *layout("2")]
    assert "not plain data: activation" in app.train(*task, "trainer.max_epochs=1").said
    run = app.train(*task, "trainer.max_epochs=2")
    cls = exported.ClassArgument
    users_own = max(run.path.glob("checkpoints/ModelCheckpoint/*.ckpt"), key=os.path.getmtime)

    for path in run.path / "checkpoints/last.ckpt", users_own:
        assert "first.weight" in torch.load(path, weights_only=True)["state_dict"]
        with pytest.raises(Exception, match="command=export"):
            cls.load_from_checkpoint(path)
        assert_is_the_trained_model(
            app, exported, cls.load_from_checkpoint(path, activation=torch.nn.Tanh, _instantiator=None)
        )
        assert "with weights_only=False" in app.run("command=export", f"ckpt_path={path}").text
        assert_is_the_trained_model(
            app, exported, cls.load_from_checkpoint(app.cwd / "run/export/model.ckpt", weights_only=False)
        )
    assert not (app.cwd / "outputs").exists()


@pytest.mark.parametrize("scaler", ["Scaler", pytest.param("ScalerModule", marks=pytest.mark.slow)])
def test_a_normaliser_is_exported_as_it_was_fitted(app, exported, scaler):
    app.train(*arguments(model="exported.Normalising"), f"+model.normaliser._target_=exported.{scaler}")
    with pytest.raises(Exception, match="command=export ckpt_path=PATH trust_checkpoint=true"):
        exported.Normalising.load_from_checkpoint(app.cwd / "run/checkpoints/last.ckpt")
    assert "trust_checkpoint=true" in app.refused("command=export", "run_dir=run")
    export(app, "trust_checkpoint=true")
    loaded = exported.Normalising.load_from_checkpoint(app.cwd / "run/export/model.ckpt", weights_only=False)
    assert (loaded.normaliser.scale, loaded.hparams.gain) == (0.25, 0.25)
    assert_is_the_trained_model(app, exported, loaded)


@pytest.mark.slow
def test_a_network_that_is_a_hyperparameter_and_is_changed_in_setup(app, exported):
    task = [*arguments(model="exported.Wrapping"), "+model.net._target_=toy.network"]
    app.train(*task, "+model.change=compile")
    export(app)
    assert_is_the_trained_model(
        app, exported, exported.Wrapping.load_from_checkpoint(app.cwd / "run/export/model.ckpt", weights_only=False)
    )

    app.train(*task, "+model.change=append", into="longer")
    assert "lacks the values of net" in export(app, "trust_checkpoint=true", into="longer")
    with pytest.raises(Exception, match="net=VALUE"):
        exported.Wrapping.load_from_checkpoint(app.cwd / "longer/export/model.ckpt", strict=False)


@pytest.mark.slow
def test_another_config_never_gives_another_model_in_silence(app, exported):
    app.train(*arguments(model="exported.ClassArgument"), into="other")
    app.train(*arguments(model="exported.ClassArgument"), TANH)
    export(app, "ckpt_path=run/checkpoints/last.ckpt", into="other")
    assert_is_the_trained_model(
        app,
        exported,
        exported.ClassArgument.load_from_checkpoint(app.cwd / "other/export/model.ckpt", weights_only=False),
    )
    assert "other values for model.activation.path" in export(app, "model.activation.path=torch.nn.GELU")


@pytest.mark.slow
def test_layers_that_need_the_trainer_are_exported(app):
    run = app.train(*arguments(model="exported.NeedsTrainer"))
    assert "configure_model() fails" in export(app)
    assert load_file(run.path / "export/model.safetensors").keys() == run.checkpoint()["state_dict"].keys()


@pytest.mark.parametrize("convert", [[], pytest.param(["+model._convert_=none"], marks=pytest.mark.slow)])
def test_a_config_argument_loads_back(app, exported, convert):
    app.train(*arguments(model="exported.ConfigArgument"), "+model.cfg={lr:0.05,net:{slope:0.3}}", *convert)
    export(app)
    for path, weights_only in ("checkpoints/last.ckpt", True), ("export/model.ckpt", not convert):
        loaded = exported.ConfigArgument.load_from_checkpoint(app.cwd / f"run/{path}", weights_only=weights_only)
        assert loaded.hparams.cfg.lr == 0.05
        assert isinstance(loaded.hparams.cfg, dict if weights_only else DictConfig)
        assert_is_the_trained_model(app, exported, loaded)


@pytest.mark.slow
def test_a_data_module_is_guarded_and_exported(app, exported):
    module = "+data.module={_target_:exported.Data,transform:{_target_:hydra.utils.get_method,path:torch.tanh}}"
    app.train("model=custom", "model._target_=exported.Base", "data=custom", module, "trainer.max_steps=1")
    with pytest.raises(Exception, match="transform=VALUE"):
        exported.Data.load_from_checkpoint(app.cwd / "run/checkpoints/last.ckpt")
    assert_is_the_trained_model(
        app, exported, exported.Base.load_from_checkpoint(app.cwd / "run/checkpoints/last.ckpt"), step=1
    )
    export(app)
    assert (
        exported.Data.load_from_checkpoint(app.cwd / "run/export/model.ckpt", weights_only=False).hparams.transform
        is torch.tanh
    )


@pytest.mark.slow
def test_an_export_holds_no_secret(app):
    env = {"MY_TOKEN": "s3cret-for-this-test"}
    run = app.train(*arguments(model="exported.Anything", value=env["MY_TOKEN"]), env=env)
    assert "holds a secret" in export(app, env=env)
    assert not [path for path in run.path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


@pytest.mark.slow
def test_awkward_weights(app, exported):
    run = app.train(*arguments(model="exported.Awkward"))
    assert "second._orig_mod.weight" in run.checkpoint()["state_dict"]
    assert "lacks counter._extra_state" in export(app)

    loaded = exported.Awkward.load_from_checkpoint(app.cwd / "run/export/model.ckpt")
    assert loaded.counter.calls == 7
    assert_is_the_trained_model(app, exported, loaded)
    state_dict = torch.load(app.cwd / "run/export/model.ckpt")["state_dict"]
    assert state_dict["tied.weight"].data_ptr() == state_dict["first.weight"].data_ptr()
    assert not state_dict["transposed"].is_contiguous()
    del state_dict["counter._extra_state"]
    torch.testing.assert_close(load_file(app.cwd / "run/export/model.safetensors"), state_dict, rtol=0, atol=0)
    assert len({path.stat().st_mode for path in (run.path / "export").iterdir()}) == 1


@pytest.mark.slow
def test_the_averaged_weights_are_exported_as_evaluate_scores_them(app):
    run = app.train(*arguments(), "+callbacks.ema={_target_:pytorch_lightning.callbacks.EMAWeightAveraging,decay:0.8}")
    app.run("command=evaluate", "run_dir=run")
    export(app)
    module = toy.Net().double()
    module.load_state_dict(load_file(run.path / "export/model.safetensors"))
    loss = toy.mean_loss(module.net, whole(toy.Points(7), range(7))).item()
    assert loss == pytest.approx(run.json("evaluate-val")["metrics"]["val/loss"], abs=1e-12)
    assert loss != pytest.approx(Plain().val_loss, abs=1e-3)


@pytest.fixture(scope="module")
def trained(module_app):
    return module_app.train(*arguments(), "checkpoint.every_n_steps=5", *layout("2")).path


@pytest.fixture
def run(app, trained):
    shutil.copytree(trained, app.cwd / "run")
    return app["run"]


def test_any_checkpoint_is_exported_and_no_earlier_export_is_lost(app, run):
    export(app, "ckpt_path=run/checkpoints/step-00000005.ckpt")
    assert (weights(run) - Plain(epochs=1).weights).abs().max() < 1e-9
    assert "moved to run/set-aside/export-1" in export(app, "ckpt_path=last")
    assert (weights(run) - Plain().weights).abs().max() < 1e-9
    assert torch.load(run.path / "set-aside/export-1/model.ckpt")["global_step"] == 5
    assert run.json("export/source")["global_step"] == 10

    assert "moved" not in export(app)
    (run.path / "export/notes.txt").write_text("mine")
    export(app)
    assert (run.path / "set-aside/export-2/notes.txt").exists()
    assert sorted(path.name for path in run.path.glob("*export*")) == ["export"]


def test_an_export_is_evaluated_with_the_config_of_its_run(app, run):
    export(app)
    scored = app.run("command=evaluate", "ckpt_path=run/export/model.ckpt")
    assert f"val/loss {run.result['metrics']['val/loss']:.6g}" in scored.out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_stock_lightning_trains_on_from_an_export(app, run):
    export(app)
    path = run.path / "export/model.ckpt"
    assert not [key for key in torch.load(path) if "trainer_app" in key]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=3, **quiet)
    trainer.fit(toy.Net(), DataLoader(toy.Points(), batch_size=12), ckpt_path=path)
    assert trainer.global_step == 15


def test_the_training_command_exports_here_whatever_its_launcher(app, run):
    export(app, *arguments(), "launcher=slurm", "trainer.devices=8", "trainer.num_nodes=4", "trainer.accelerator=gpu")
    assert weights(run).equal(run.weights)


@pytest.mark.slow
def test_only_the_first_process_of_a_launcher_exports(app, run):
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    export(app, env=env | {"RANK": 1})
    assert not (run.path / "export").exists()
    export(app, env=env | {"RANK": 0})
    assert weights(run).equal(run.weights)


@pytest.mark.slow
def test_a_run_is_exported_while_it_trains(app):
    task = [*arguments(epochs=1000), "checkpoint.every_n_steps=2", "run_dir=run"]
    training = app.start(*task, env={"TOY_DELAY": 0.1})
    until((app.cwd / "run/checkpoints/last.ckpt").exists)
    export(app)
    os.kill(training.pid, signal.SIGTERM)
    training.wait(143)
    step = app["run"].json("export/source")["global_step"]
    assert (weights(app["run"]) - Plain(steps=step, epochs=None).weights).abs().max() < 1e-9


@pytest.mark.slow
def test_an_export_that_fails_leaves_the_earlier_one(app, run):
    export(app)
    before = {path: path.read_bytes() for path in (run.path / "export").iterdir()}
    (app.cwd / "small_disk.py").write_text(
        "import resource, signal\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))\n"
    )
    assert "cannot write the export" in export(app, "imports=[small_disk]", expect=1)
    assert {path: path.read_bytes() for path in (run.path / "export").iterdir()} == before
    assert not (run.path / ".export").exists()


def test_refusals(app, run):
    assert "run_dir, or ckpt_path" in app.refused("command=export")
    assert "holds no checkpoint" in app.refused("command=export", "run_dir=nowhere")
    shutil.copy(run.path / "checkpoints/last.ckpt", app.cwd / "loose.ckpt")
    assert "of another model" in app.refused("command=export", "ckpt_path=loose.ckpt", "run_dir=out")
    (run.path / ".export").mkdir()
    with open(run.path / ".export/.lock", "w") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        assert "in use" in app.refused("command=export", "run_dir=run")


@pytest.mark.slow
def test_a_run_of_the_first_release_is_exported_to_another_folder(app):
    shutil.copytree(ROOT / "tests/stored/format-1", app.cwd / "run")
    for _ in range(2):
        export(app, "ckpt_path=run/checkpoints/last.ckpt", into="out")
    assert weights(app["out"]).equal(app["run"].weights)


@pytest.mark.slow
def test_an_export_opens_without_this_package(app):
    app.train(*arguments(model="exported.Keywords"), TANH, "+model.cfg.lr=0.05")
    export(app)
    script = (
        "import sys; sys.modules['trainer_app'] = None; import exported\n"
        "hparams = exported.Keywords.load_from_checkpoint('run/export/model.ckpt', weights_only=False).hparams\n"
        "print(hparams.activation.__name__, hparams.cfg.lr)"
    )
    assert app.shell(sys.executable, "-c", script).wait().out == "Tanh 0.05\n"


@pytest.mark.slow
def test_a_hugging_face_model_gets_a_folder_with_its_tokenizer(app):
    torch.set_num_threads(1)
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    vocabulary = {letter: number for number, letter in enumerate("abcdefgh")}
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, []))).save_pretrained(app.cwd / "tiny")
    config = GPT2Config(vocab_size=8, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(app.cwd / "tiny")
    task = arguments(model="exported.Language", folder="tiny")

    run = app.train(*task)
    export(app)
    assert AutoTokenizer.from_pretrained(run.path / "export/pretrained")("cab").input_ids == [2, 0, 1]
    loaded = AutoModelForCausalLM.from_pretrained(run.path / "export/pretrained").state_dict()
    saved = run.checkpoint()["state_dict"]
    torch.testing.assert_close(loaded, {name: saved[f"parts.text.{name}"] for name in loaded}, rtol=0, atol=0)

    resized = app.train(*task, into="resized", env={"RESIZE": 1})
    assert "parts.text gets no folder" in export(app, into="resized")
    assert not (resized.path / "export/pretrained").exists()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("pytorch_forecasting"), reason="needs pytorch-forecasting")
def test_a_temporal_fusion_transformer_predicts_from_what_we_saved(app):
    model = ["model=custom", "model._target_=pytorch_forecasting.TemporalFusionTransformer.from_dataset"]
    model += ["+model.dataset=${datamodule:training}", "+model.hidden_size=4", "+model.attention_head_size=1"]
    data = ["data=custom", "+data.module._target_=forecasting.Sales", "data.num_workers=0"]
    recording = "+callbacks.forecast._target_=forecasting.RecordsForecast"
    app.train(*model, *data, recording, "trainer.max_epochs=1", "trainer.find_unused_parameters=true", *layout("2"))
    export(app, "trust_checkpoint=true")

    paths = ["run/checkpoints/last.ckpt", "run/export/model.ckpt"]
    said = app.shell(sys.executable, PROJECT / "forecasting.py", *paths).wait().out
    forecasts = [line.split()[1:] for line in said.splitlines() if line.startswith("sales:")]
    assert len(forecasts) == 2
    for forecast in forecasts:  # Each shop's scale comes from the normaliser alone.
        assert list(map(float, forecast)) == pytest.approx([20, 1000, 6000], rel=0.7)
