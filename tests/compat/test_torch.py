"""Fails when a private part of torch or torchmetrics moves."""

import torch
import torchmetrics

from trainer_app.compat import process_group
from trainer_app.compat import torch as torch_compat
from trainer_app.compat import torchmetrics as metric_compat


def test_a_metrics_value_for_its_last_batch():
    metric = torchmetrics.MeanMetric()
    metric(torch.tensor(2.0))
    metric(torch.tensor(4.0))
    assert metric_compat.batch_value(metric) == 4


def test_a_metrics_state_is_merged_as_a_sync_would():
    ranks = [torchmetrics.MaxMetric(), torchmetrics.MaxMetric()]
    for value, metric in enumerate(ranks):
        metric.update(value + 1)
    merged = torchmetrics.MaxMetric()
    assert metric_compat.load_metric_state(merged, [metric_compat.metric_state(metric) for metric in ranks])
    assert (merged.compute(), merged.update_count) == (2, 2)


def test_scaling_many_tensors():
    torch_compat.scale_all(tensors := [torch.ones(1), torch.ones(1).double()], 0.5)
    assert tensors == [0.5, 0.5]


def test_counting_a_modules_hooks():
    module = torch.nn.Linear(1, 1)
    for register in module.register_forward_hook, module.register_forward_pre_hook, module.register_full_backward_hook:
        register(print)
    assert len(torch_compat.hooks_of(module)) == 3


def test_what_ddp_was_told_to_ignore():
    module = torch.nn.Linear(1, 1)
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    assert torch_compat.ignored_by_ddp(module) == {"bias"}


def test_compiling_calls_back_until_that_is_undone():
    calls = []
    with torch_compat.calling_on_compile(lambda: calls.append("compiling")):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert calls == ["compiling"]
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
    assert calls == ["compiling"]


def test_copying_many_tensors():
    torch_compat.copy_all(targets := [torch.ones(1), torch.ones(1).long()], [torch.zeros(1), torch.zeros(1).long()])
    assert targets == [0, 0]


def test_a_worker_is_shown_another_data_set():
    def shown_dataset(batch):
        return torch.utils.data.get_worker_info().dataset

    options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": shown_dataset}
    loader = torch.utils.data.DataLoader(
        [0], worker_init_fn=lambda _: torch_compat.show_dataset_to_worker("x"), **options
    )
    assert list(loader) == ["x"]


def test_counting_collectives_and_broadcasting_many_tensors():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        before = process_group.collective_count(torch.distributed.group.WORLD)
        torch_compat.broadcast_all([torch.ones(1), torch.ones(2)])
        assert process_group.collective_count(torch.distributed.group.WORLD) > before
    finally:
        torch.distributed.destroy_process_group()


def test_which_buffers_are_not_persistent():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    assert not torch_compat.has_non_persistent_buffers(module)
    module[0].register_buffer("cache", None, persistent=False)
    assert torch_compat.has_non_persistent_buffers(module)
    assert list(torch_compat.own_buffers(module[0])) == ["running_mean", "running_var", "num_batches_tracked", "cache"]
    assert [torch_compat.is_persistent(module[0], name) for name in ("running_mean", "cache")] == [True, False]
