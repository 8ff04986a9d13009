"""Fails when a private part of Lightning, torchmetrics or torch moves. The end-to-end tests check what each does."""

import inspect

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics

from trainer_app.training import private
from trainer_app.training.logs import Logs


@pytest.mark.parametrize("loop", [private._Loop, private._EpochLoop, private._Optimization])
def test_each_override_overrides_what_lightning_calls(loop):
    theirs = loop.__base__
    source = inspect.getsource(pl.loops._FitLoop) + inspect.getsource(theirs)
    for name, member in vars(loop).items():
        if inspect.isfunction(member):
            assert list(inspect.signature(member).parameters) == list(
                inspect.signature(getattr(theirs, name)).parameters
            )
            assert f".{name}(" in source


def test_the_attributes_exist():
    trainer = pl.Trainer(logger=False, enable_checkpointing=False)
    loop = trainer.fit_loop
    for owner, names in [
        (loop, ["_combined_loader", "_last_train_dl_reload_epoch", "_data_fetcher", "_can_stop_early", "max_batches"]),
        (loop.epoch_loop, ["_batches_that_stepped", "val_loop", "batch_progress", "automatic_optimization"]),
        (trainer._logger_connector, ["_first_loop_iter", "update_train_step_metrics"]),
        (loop.epoch_loop.automatic_optimization, ["output_result_cls"]),
        (private.ClosureResult, ["from_training_step_output"]),
        (
            trainer._checkpoint_connector,
            ["_loaded_checkpoint", "restore_model", "restore_datamodule", "restore_callbacks"],
        ),
        (private.call, ["_call_callback_hooks", "_call_lightning_module_hook"]),
        (loop.epoch_loop.val_loop, ["_combined_loader"]),
        (pl.loops._FitLoop, ["skip"]),
        (trainer._signal_connector, ["register_signal_handlers"]),
        (pl.LightningModule, ["_on_before_batch_transfer"]),
        (pl.LightningModule(), ["_current_fx_name"]),
        (torch._dynamo, ["on_compile_start"]),
    ]:
        assert [name for name in names if not hasattr(owner, name)] == []


def test_the_stand_in_for_log_takes_lightnings_arguments():
    def shape(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    assert shape(Logs._log) == shape(pl.LightningModule.log)


def test_a_metrics_value_for_its_last_batch():
    metric = torchmetrics.MeanMetric()
    metric(torch.tensor(2.0))
    metric(torch.tensor(4.0))
    assert private.batch_value(metric) == 4


def test_scaling_many_tensors():
    private.scale_all(tensors := [torch.ones(1), torch.ones(1).double()], 0.5)
    assert tensors == [0.5, 0.5]


def test_a_metrics_state_is_merged_as_a_sync_would():
    ranks = [torchmetrics.MaxMetric(), torchmetrics.MaxMetric()]
    for value, metric in enumerate(ranks):
        metric.update(value + 1)
    merged = torchmetrics.MaxMetric()
    assert private.load_metric_state(merged, [private.metric_state(metric) for metric in ranks])
    assert (merged.compute(), merged.update_count) == (2, 2)


def test_counting_a_modules_hooks():
    module = torch.nn.Linear(1, 1)
    for register in module.register_forward_hook, module.register_forward_pre_hook, module.register_full_backward_hook:
        register(print)
    assert private.hook_count(module) == 3


def test_what_ddp_was_told_to_ignore():
    module = torch.nn.Linear(1, 1)
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    assert private.ignored_by_ddp(module) == {"bias"}
