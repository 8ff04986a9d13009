from unittest import mock

import torch

from trainer_app.distributed.device import Device
from trainer_app.training.checkpoint import snapshot


def test_a_copy_takes_no_new_memory_once_it_is_reserved():
    image = torch.rand(2, 3, 4, 4)
    state = {"a": image, "tied": image, "b": image.to(memory_format=torch.channels_last), "c": [torch.rand(2, 3, 4, 4)]}
    copier = snapshot.Copier(Device())
    copier.reserve([state["c"][0], state["b"], image])
    with mock.patch.object(torch, "empty_like", side_effect=AssertionError("new memory")):
        for _ in range(2):
            copy = copier.copy(state)
            torch.testing.assert_close(copy, state, rtol=0, atol=0, check_stride=True)
            assert copy["tied"] is copy["a"]
            image += 1
            assert not copy["a"].equal(image)
