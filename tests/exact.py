"""The run of `everything.Net`, and the bit-for-bit comparison of two runs."""

import torch

EVERYTHING = [
    "model=custom",
    "model._target_=everything.Net",
    "data=custom",
    "+data.module._target_=everything.Data",
    "data.global_batch_size=12",
    "data.num_workers=0",
    "+trainer.reload_dataloaders_every_n_epochs=2",
    "trainer.val_check_interval=2",
    "trainer.log_every_n_steps=1",
    "checkpoint.monitor=val/loss",
]
_STATE = ("global_step", "state_dict", "current_model_state", "optimizer_states", "lr_schedulers", "callbacks")


def _bits(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: _bits(item) for key, item in value.items()}
    return [_bits(item) for item in value] if isinstance(value, list | tuple) else value


def state(run, name="last"):
    """A checkpoint's weights, both live and averaged, and its optimizer, schedulers and callbacks."""
    checkpoint = run.checkpoint(name)
    return {key: _bits(checkpoint.get(key)) for key in _STATE}


def logged(run):
    """The text of every value in metrics.csv but the timings."""
    return [{name: text for name, text in row.items() if text and "perf/" not in name} for row in run.rows]


def outcome(run):
    """All in which a run that was interrupted must equal the run left alone."""
    metrics = {name: value for name, value in run.result["metrics"].items() if "perf/" not in name}
    return {"last": state(run), "best": state(run, "best"), "logged": logged(run), "metrics": metrics}
