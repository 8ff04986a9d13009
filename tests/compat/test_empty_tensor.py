import torch

from trainer_app.compat.empty_tensor import without_memory


class Counting(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return torch.tensor(args[0].numel())


def test_a_tensor_larger_than_any_memory_has_a_shape_and_dispatches_to_its_class():
    tensor = without_memory(Counting, (2**25, 2**25), torch.bfloat16)
    assert (type(tensor), tensor.dtype, tensor.device.type) == (Counting, torch.bfloat16, "cpu")
    assert tensor.sum().item() == 2**50
