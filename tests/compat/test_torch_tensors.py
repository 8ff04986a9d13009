"""Fails when one of the private parts of torch's tensors in compat/torch.py moves."""

from unittest import mock

import torch

from trainer_app.compat.torch import edit_count, pin_memory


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
