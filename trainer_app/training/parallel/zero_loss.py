"""A loss of zero that gives parameters a gradient, since DDP waits for each of them."""

from collections.abc import Iterable

import torch
from torch import nn


def zero_loss(module: nn.Module, parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    """Returns such a loss. Its backward pass reaches the module's `parameters` last to first."""
    sparse = {id(weight) for weight in sparse_weights(module).values()}
    zeros = []
    for parameter in parameters:
        if id(parameter) in sparse:
            no_rows = torch.empty(0, dtype=torch.long, device=parameter.device)
            nothing = nn.functional.embedding(no_rows, parameter, sparse=True)
        else:
            nothing = parameter.flatten()[:0]
        zeros.append(nothing.sum().real.float())
    return torch.stack(zeros).sum()


def sparse_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the trainable weights that get sparse gradients, by the name of their layer."""
    weights = {}
    for name, layer in module.named_modules():
        is_embedding = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        if is_embedding and layer.sparse and layer.weight.requires_grad:
            weights[name] = layer.weight
    return weights
