"""Fingerprints of the Lightning methods that trainer_app replaces, skips or does the work of.

When test_lightning.py finds one changed, read the change, and bring compat/ in line with it. Then record the installed
version with `python -m tests.compat.lightning_sources`.
"""

import ast
import hashlib
import inspect
import json
import pkgutil
import textwrap
from pathlib import Path

import pytorch_lightning as pl

KNOWN = Path(__file__).with_suffix(".json")

_BY_CLASS = {
    "loops.fit_loop:_FitLoop": "run setup_data skip on_run_start on_advance_start advance on_advance_end on_run_end",
    "loops.training_epoch_loop:_TrainingEpochLoop": (
        "run global_step done advance on_advance_end update_lr_schedulers _should_check_val_fx _build_kwargs"
    ),
    "loops.optimization.automatic:_AutomaticOptimization": "run _optimizer_step _training_step _make_zero_grad_fn",
    "loops.optimization.automatic:Closure": "closure __call__",
    "loops.optimization.automatic:ClosureResult": "from_training_step_output asdict",
    "core.module:LightningModule": "log",
    "strategies.strategy:Strategy": "training_step validation_step test_step predict_step backward "
    "load_model_state_dict load_optimizer_state_dict",
    "strategies.ddp:DDPStrategy": "setup setup_distributed configure_ddp teardown",
    "trainer.connectors.signal_connector:_SignalConnector": "register_signal_handlers",
    "trainer.connectors.checkpoint_connector:_CheckpointConnector": "restore_model restore_optimizers_and_schedulers",
    "trainer.connectors.callback_connector:_CallbackConnector": "_reorder_callbacks",
}
METHODS = [f"{owner}.{name}" for owner, names in _BY_CLASS.items() for name in names.split()]
METHODS += ["trainer.call:_call_callback_hooks", "trainer.call:_call_lightning_module_hook"]


def code_of(function):
    """Returns a function's source without its docstring, its blank lines and its lines of comment."""
    source = textwrap.dedent(inspect.getsource(getattr(function, "fget", function)))
    lines = source.splitlines()
    definition = ast.parse(source).body[0]
    if ast.get_docstring(definition):
        del lines[definition.body[0].lineno - 1 : definition.body[0].end_lineno]
    return "\n".join(line for line in lines if line.strip() and not line.strip().startswith("#"))


def fingerprint(function):
    return hashlib.sha256(code_of(function).encode()).hexdigest()[:12]


def find(method):
    return pkgutil.resolve_name(f"pytorch_lightning.{method}")


if __name__ == "__main__":
    known = json.loads(KNOWN.read_text())
    for method in METHODS:  # each fingerprint, with the version in which it was first seen
        known.setdefault(method, {}).setdefault(fingerprint(find(method)), pl.__version__)
    KNOWN.write_text(json.dumps({method: known[method] for method in METHODS}, indent=1) + "\n")
