"""On a GPU, the recipe leaves out a mask that it does not need."""

import copy
import os
from pathlib import Path

import pytest
import torch

from tests import pretend
from tests.recipes.finetune.tiny import write_tiny_model
from trainer_app.recipes.finetune.dataset import pad
from trainer_app.recipes.finetune.module import PLAIN_DECODERS, CausalLM
from trainer_app.transfer import to_device


def gradients(module, batch):
    module.zero_grad()
    module.training_step(batch, 0)["loss"].backward()
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def waits():
    return Path("pretend.0.jsonl").read_text().count('"sync"')


def compare_each_decoder():
    os.environ["USE_HUB_KERNELS"] = "NO"  # Hugging Face's refuse a device that they do not know.
    from transformers import AutoConfig, AutoModelForCausalLM

    write_tiny_model("tiny")
    module = CausalLM("tiny")
    module.log = lambda *args, **kwargs: None
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "sliding_window": None}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    on_the_right = pad([torch.arange(1, 8), torch.arange(3, 7)])
    on_the_left = {name: tensor.flip(1) for name, tensor in on_the_right.items()}
    labelled_padding = {**on_the_right, "labels": on_the_right["input_ids"]}
    two_documents = torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)).tril().bool()
    packed = {**on_the_right, "attention_mask": two_documents.repeat(2, 1, 1, 1)}
    for name in PLAIN_DECODERS:
        module.net = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes)).eval()
        on_gpu = copy.deepcopy(module).to("pretend")
        for batch in on_the_right, on_the_left, labelled_padding, packed:
            before = waits()
            found = gradients(on_gpu, to_device(batch, torch.device("pretend")))
            assert batch is not on_the_right or waits() == before, name
            torch.testing.assert_close(found.cpu(), gradients(module, batch), atol=1e-5, rtol=1e-4)


@pretend.needed
@pytest.mark.slow
def test_the_gradients_are_those_with_the_mask_and_the_host_does_not_wait(app):
    pretend.call(app, compare_each_decoder)
