"""trainer_app.run with its rank in the caller's process."""

import contextlib
import io
import os
import pickle
import re
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, default_collate

import trainer_app
from tests.api.helpers import TOY, fresh, gap, in_own_process, weights_of
from tests.harness import ROOT
from tests.oracle import Plain, arguments
from tests.project import toy


class Watcher(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, *_):
        self.seen.append((os.getpid(), trainer.global_step))


def refusal(*overrides, **objects):
    with pytest.raises(trainer_app.RunError) as caught:
        trainer_app.run(*overrides, **objects)
    assert caught.value.exit_status == 2, caught.value
    return " ".join(str(caught.value).split())


@in_own_process
def test_the_given_objects_train_here_and_serve_again():
    model, watcher, plain = fresh(), Watcher(), Plain()
    attributes = set(vars(model))
    data = {"train": toy.Points(), "val": toy.Points(7)}
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        result = trainer_app.run(*TOY, model=model, data=data, callbacks=[watcher])
    assert gap(model, plain) < 1e-9
    assert watcher.seen == [(os.getpid(), step) for step in range(1, 11)]
    assert (result.status, result.global_step) == ("finished", 10)
    assert result.metrics["val/loss"] == pytest.approx(plain.val_loss, abs=1e-9)
    assert result.run_dir.parent == Path("outputs/Net").absolute()
    assert result.checkpoint == result.run_dir / "checkpoints" / "last.ckpt"
    assert "finished at step 10" in shown.getvalue()
    assert set(vars(model)) == attributes and set(vars(watcher)) == {"seen"}
    assert not psutil.Process().children()
    folder = f"run_dir={result.run_dir}"

    other = toy.Net()
    scores = trainer_app.run("command=evaluate", folder, model=other, data=toy.Points(7)).metrics
    assert scores["val/loss"] == pytest.approx(plain.val_loss, abs=1e-9)
    assert weights_of(other).dtype == torch.float32 and gap(other, plain) > 0.01
    assert trainer_app.run(*TOY, folder, model=other, data=data).global_step == 10
    assert gap(other, plain) < 1e-9

    assert "model.lr was 0.05 and is now 0.1" in refusal(*TOY, folder, model=toy.Net(lr=0.1), data=data)
    assert "sample_count was 50 and is now 51" in refusal(*TOY, folder, model=model, data=toy.Points(51))
    assert "Give it again: trainer_app.run(..., model=...)" in refusal("command=evaluate", folder, data=data)

    trainer_app.run(*TOY, "trainer.max_epochs=3", folder, model=model, data=data)
    assert gap(model, Plain(epochs=3)) < 1e-9
    copy = pickle.loads(pickle.dumps(model))
    stock = pl.Trainer(max_steps=1, logger=False, enable_checkpointing=False, precision="64-true")
    stock.fit(model, DataLoader(toy.Points(), 12))
    assert "train/loss" in stock.callback_metrics and not weights_of(copy).equal(weights_of(model))


class Annealed(toy.Net):
    """Training changes one of its arguments."""

    def __init__(self, temperature=1.0):
        super().__init__()
        self.temperature = temperature

    def on_train_batch_end(self, *_):
        self.temperature /= 2


@in_own_process
def test_an_interrupt_saves_and_the_same_call_goes_on():
    os.environ["TOY_FAULT"] = "SIGINT:3:0"
    model, loader = fresh(Annealed), DataLoader(toy.Points(), batch_size=12, shuffle=True)
    call = ("trainer.max_epochs=2", "trainer.precision=64-true", "run_dir=run")
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        result = trainer_app.run(*call, model=model, data=loader)
    assert (result.status, result.global_step) == ("stopped", 4)
    assert "'run_dir=run', model=..., data=...)" in shown.getvalue()
    assert gap(model, Plain(steps=4)) < 1e-9
    assert trainer_app.run(*call, model=model, data=loader).status == "finished"
    assert gap(model, Plain()) < 1e-9 and model.temperature == 2**-10
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


class Impatient(Watcher):
    def on_train_batch_end(self, trainer, *rest):
        super().on_train_batch_end(trainer, *rest)
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)


@in_own_process
def test_a_second_interrupt_ends_at_once_and_leaves_the_objects_as_given():
    model, callback = fresh(), Impatient()
    result = trainer_app.run(*TOY, model=model, data=toy.Points(), callbacks=[callback])
    assert (result.status, result.checkpoint) == ("stopped", None)
    assert weights_of(model).equal(weights_of(fresh())) and not callback.seen


@in_own_process
def test_the_manuals_example():
    [code] = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / "python.md").read_text())
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        exec(code, {"__name__": "__main__"})
    assert shown.getvalue().splitlines()[-1] == code.splitlines()[-1].partition("# ")[2]


class Cramped(toy.Net):
    """It has memory for 5 samples, and counts those that it has trained on."""

    def __init__(self):
        super().__init__()
        self.counts = []

    def training_step(self, batch, batch_idx):
        self.counts.append(len(batch[0]))
        if len(batch[0]) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().training_step(batch, batch_idx)


@in_own_process
def test_restarts_and_the_memory_search_begin_from_the_objects_as_given():
    os.environ["TOY_FAULT"] = "raise:3:0"
    model, watcher = fresh(Cramped), Watcher()
    net, counts = model.net, model.counts
    trainer_app.run(*TOY, "launcher.max_restarts=1", model=model, data=toy.Points(), callbacks=[watcher])
    assert Path("fault-raise-3-0").exists()
    assert gap(model, Plain()) < 1e-9
    assert model.net is net and sum(counts) == 100 and len(watcher.seen) == 10


@in_own_process
def test_a_failure_is_raised_with_its_cause_and_leaves_the_model_as_given():
    os.environ["TOY_FAULT"] = "raise:3:0"
    model = fresh()
    with pytest.raises(trainer_app.RunError, match="raised ValueError: planted fault") as caught:
        trainer_app.run(*TOY, model=model, data=toy.Points())
    assert caught.value.exit_status == 1 and isinstance(caught.value.__cause__, ValueError)
    assert "planted fault" in (caught.value.run_dir / "logs" / "rank-0.log").read_text()
    assert weights_of(model).equal(weights_of(fresh()))


@in_own_process
def test_bad_input_is_refused_in_one_message_and_leaves_nothing():
    model, data = fresh(), toy.Points()
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert "seed=x is not valid" in refusal("seed=x")
        assert "trainer.max_steps" in refusal("trainer.max_step=3")
        assert "must be a text" in refusal(["seed=1"])
        assert "Call it in a loop" in refusal("-m", "seed=1,2")
        assert "takes no --help" in refusal("--help")
        assert "model is a Linear" in refusal(model=torch.nn.Linear(1, 1))
        assert "the class Net, and not an instance" in refusal(model=toy.Net)
        assert "callbacks holds a int" in refusal(callbacks=[1])
        assert "data holds a str" in refusal(model=model, data="train.csv")
        assert "model.lr is set, but model is given" in refusal("model.lr=1", model=model, data=data)
        assert "start this script itself" in refusal(*TOY, "launcher=slurm", model=model, data=data)
        assert "from the command line" in refusal("command=doctor")
        model.lock = threading.Lock()
        assert "the given model cannot be sent" in refusal(*TOY, "trainer.devices=2", model=model, data=data)
    assert errors.getvalue() == "" and os.listdir() == []


class Debugged(toy.Net):
    def on_train_end(self):
        secret = 6 * 7  # noqa: F841
        breakpoint()


@in_own_process
def test_a_breakpoint_reads_the_callers_input():
    sys.stdin = io.StringIO("p secret + 1\ncontinue\n")
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        trainer_app.run(*TOY, model=Debugged(), data=toy.Points())
    assert "(Pdb) 43" in shown.getvalue()


@in_own_process
def test_overrides_alone_work_from_a_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(trainer_app.run(*arguments())))
    thread.start()
    thread.join()
    model = toy.Net.load_from_checkpoint(results[0].checkpoint)
    assert gap(model, Plain()) < 1e-6  # it loads as float32


def doubled(samples):
    x, *rest = default_collate(samples)
    return 2 * x, *rest


@in_own_process
def test_given_data_keeps_the_data_settings_of_the_run_that_is_scored_or_repeated():
    model, data = fresh(), {"train": toy.Points(), "val": toy.Points(7)}
    trained = trainer_app.run(*TOY, f"data.collate_fn={__name__}.doubled", "run_dir=run", model=model, data=data)
    scored = trainer_app.run("command=evaluate", "run_dir=run", model=model, data=data["val"])
    assert scored.metrics["val/loss"] == pytest.approx(trained.metrics["val/loss"], abs=1e-9)

    loader = DataLoader(toy.Points(), 5, shuffle=True, collate_fn=doubled)
    for same_data in data, loader:
        again = fresh()
        trainer_app.run("config_from=run", model=again, data=same_data)
        assert torch.equal(weights_of(again), weights_of(model))


@in_own_process
def test_a_misspelt_split_is_refused_and_one_that_is_none_is_left_out():
    loader = DataLoader(toy.Points(), 12)
    assert "'valid', but the splits are" in refusal(model=fresh(), data={"train": loader, "valid": loader})
    assert trainer_app.run(*TOY, model=fresh(), data={"train": toy.Points(), "val": None}).global_step == 10


@in_own_process
def test_the_callers_autocast_does_not_reach_the_rank():
    model = fresh()
    with torch.autocast("cpu"):
        trainer_app.run(*TOY, "trainer.precision=32-true", model=model, data=toy.Points())
        assert torch.is_autocast_enabled("cpu")
    assert gap(model, Plain()) < 1e-5
