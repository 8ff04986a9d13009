"""Fails when one of the private parts of torch's tensors in compat/torch.py moves."""

from unittest import mock

import torch

from trainer_app.compat.torch import RNN_WEIGHT_ATTRIBUTES, SCHEDULER_PROGRESS_KEYS, edit_count, pin_memory


def test_the_edit_count_rises_with_a_change_in_place_even_through_a_view():
    tensor = torch.zeros(4)
    before = edit_count(tensor)
    tensor.add(1)
    assert edit_count(tensor) == before
    tensor[:2].add_(1)
    assert edit_count(tensor) > before


def test_pinning_reaches_every_tensor_of_a_batch():
    batch = {"pair": [torch.ones(2), torch.ones(3)], "name": "a"}
    with mock.patch.object(torch.Tensor, "pin_memory", return_value="pinned"):
        assert pin_memory(batch) == {"pair": ["pinned", "pinned"], "name": "a"}


def test_a_recurrent_layer_has_the_attributes_that_refer_to_its_weights():
    assert vars(torch.nn.GRU(2, 2)).keys() >= RNN_WEIGHT_ATTRIBUTES


def test_a_step_of_a_scheduler_changes_its_progress_keys_and_no_other():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    before = scheduler.state_dict()
    optimizer.step()
    scheduler.step()
    changed = {key for key, value in scheduler.state_dict().items() if value != before[key]}
    assert changed == set(SCHEDULER_PROGRESS_KEYS)
