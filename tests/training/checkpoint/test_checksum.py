import pytest
import torch

from trainer_app.training.checkpoint.checksum import checksum


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64])
def test_a_checksum_sees_one_bit_a_sign_and_an_order_and_not_the_memory_layout(dtype):
    tensor = torch.randn(200, 102, generator=torch.Generator().manual_seed(0)).to(dtype)
    flipped = tensor.clone()
    flipped.view(torch.uint8)[77, 8] ^= 1
    assert len({checksum(each) for each in (tensor, flipped, -tensor, tensor.flip(0), tensor.flip(1))}) == 5
    shifted = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:]
    assert checksum(tensor) == checksum(tensor.t().contiguous().t()) == checksum(shifted)
    assert checksum(tensor[0, 0]) != checksum(tensor[:0])
