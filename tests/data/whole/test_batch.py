import numpy as np
import pytest
import torch

from trainer_app.data.whole.batch import count_samples


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        ({"names": ["a", "b"], "x": torch.ones(3, 2), "y": torch.ones(5)}, 3),
        ([np.ones((7, 2)), torch.ones(3)], 3),
        ([np.ones((7, 2)), np.ones(())], 7),
        ([np.ones(()), torch.ones(())], 1),
        (["no", "array"], 1),
        (None, 1),
    ],
)
def test_a_batchs_size_is_that_of_its_first_tensor_or_else_array(batch, samples):
    assert count_samples(batch) == samples
