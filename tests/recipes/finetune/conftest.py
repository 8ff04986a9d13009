import pytest
import torch

from tests.recipes.finetune.tiny import write_tiny_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("chat-model")
    write_tiny_chat_model(folder)
    return str(folder)
