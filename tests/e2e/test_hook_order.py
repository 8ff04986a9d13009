"""Our loop calls the user's hooks as stock Lightning's does: in the same order, with the same counters."""

import json
import warnings

import pytest
import pytorch_lightning as pl

from tests.project import hook_order


def task(name, epochs=3):
    model = ["model=custom", f"model._target_=hook_order.{name}"]
    return [*model, "data=custom", "data.num_workers=0", f"trainer.max_epochs={epochs}"]


@pytest.mark.parametrize("name", ["Automatic", "Manual", "Skipping"])
def test_hooks_run_as_under_stock_lightning(app, monkeypatch, name):
    monkeypatch.setenv("HOOKS_OUT", str(app.cwd / "stock.json"))
    monkeypatch.setattr(hook_order, "calls", [])
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pl.Trainer(accelerator="cpu", max_epochs=3, num_sanity_val_steps=0, **quiet).fit(getattr(hook_order, name)())
    app.train(*task(name), env={"HOOKS_OUT": "ours.json"})
    stock, ours = (json.loads((app.cwd / f"{side}.json").read_text()) for side in ("stock", "ours"))
    assert len(stock) > 200
    assert ours == stock


def test_a_run_that_stops_itself_at_an_epochs_start_is_saved(app):
    run = app.train(*task("StoppingAtAnEpochsStart"), "trainer.devices=2", env={"HOOKS_OUT": "ours.json"})
    assert (run.result["status"], run.result["global_step"], run.checkpoint()["global_step"]) == ("finished", 2, 2)
