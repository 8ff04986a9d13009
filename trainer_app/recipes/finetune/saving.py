"""Writes the trained model, or its adapter, for `from_pretrained`."""

import shutil
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch import Tensor
from torch.distributed.tensor import DTensor


def save_for_transformers(
    trainer: pl.Trainer, net: Any, tokenizer: Any, only_adapter: bool
) -> Path:
    """Writes `model/` in the run's folder, and returns its path. Every rank calls it."""
    folder = Path(trainer.default_root_dir) / "model"
    tensors = net.state_dict(keep_vars=True)
    options = {}
    if only_adapter:
        tensors = {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
        options["save_embedding_layers"] = False  # PEFT would ask the hub whether to.
    weights = _gathered(trainer, tensors)
    if not trainer.is_global_zero:
        return folder

    # They go to another folder first, so that model/ is never half written.
    partial_folder = folder.with_name("model.partial")
    shutil.rmtree(partial_folder, ignore_errors=True)
    net.save_pretrained(partial_folder, state_dict=weights, **options)
    tokenizer.save_pretrained(partial_folder)
    shutil.rmtree(folder, ignore_errors=True)
    partial_folder.rename(folder)
    return folder


def _gathered(trainer: pl.Trainer, tensors: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Returns sharded tensors whole, in rank 0's host memory, and None if none is sharded."""
    if not any(isinstance(tensor, DTensor) for tensor in tensors.values()):
        return None
    trainer.strategy.barrier()
    gathered = {}  # by identity, so that tied weights stay one tensor
    for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
        whole = tensor.detach()
        if isinstance(whole, DTensor):
            whole = whole.full_tensor()
        if trainer.is_global_zero:
            gathered[key] = whole.cpu()
    return {name: gathered[id(each)] for name, each in tensors.items() if id(each) in gathered}
