"""Finds the layers whose results depend on how a step is cut into microbatches."""

from torch import nn

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


def batch_norms(module: nn.Module) -> list[str]:
    """Returns the names of the BatchNorm layers that are in training mode."""
    layers = module.named_modules()
    return [name for name, layer in layers if isinstance(layer, _BATCH_NORMS) and layer.training]


def dropouts(module: nn.Module) -> list[str]:
    """Returns the names of the layers that are in training mode and drop something."""
    layers = module.named_modules()
    return [name for name, layer in layers if layer.training and _dropout_rate(layer) > 0]


def left_in_eval_mode(module: nn.Module) -> list[str]:
    """Returns the names of the dropout layers that are off in a part that is being trained.

    That part is in eval mode as a whole, as it is after `from_pretrained` or `model.eval()`.
    """
    is_trained = any(parameter.requires_grad for parameter in module.parameters())
    if is_trained and not module.training:
        layers = module.named_modules()
        return [name for name, layer in layers if not layer.training and _dropout_rate(layer) > 0]
    names = []
    for child_name, child in module.named_children():
        names += [f"{child_name}.{name}".rstrip(".") for name in left_in_eval_mode(child)]
    return names


def _dropout_rate(layer: nn.Module) -> float:
    if isinstance(layer, _DROPOUTS):
        return layer.p
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return layer.dropout
    return 0.0
