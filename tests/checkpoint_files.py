"""Reads a checkpoint of either format without the product's code, as docs/sharded-checkpoints.md describes it."""

import base64
import json
import zlib
from collections import OrderedDict
from pathlib import Path

import safetensors.torch
import torch


def load(path):
    """Returns the checkpoint, with whole and ordinary tensors. A sharded one's Python objects become None."""
    path = Path(path)
    if not path.is_dir():
        return torch.load(path, weights_only=True)
    files = {}
    for role, file in json.loads((path / "manifest.json").read_bytes())["files"].items():
        files[role] = (path / file["name"]).read_bytes()
        assert (len(files[role]), zlib.crc32(files[role])) == (file["size"], file["crc32"]), f"{file} is damaged"
    shards = [safetensors.torch.load(files[role]) for role in sorted(files) if role.startswith("shard-")]
    tree = json.loads(files["tree"])
    tensors = {name: _join(name, entry, shards) for name, entry in tree["tensors"].items()}
    return _decode(tree["checkpoint"], tensors)


def _join(name, entry, shards):
    dtype = getattr(torch, entry["dtype"])
    chunks = [shard[name].flatten() for shard in shards if name in shard]
    if not chunks:
        return torch.empty(entry["shape"], dtype=dtype)
    return torch.cat(chunks).view(dtype).view(entry["shape"])


def _decode(node, tensors):
    if isinstance(node, list):
        return [_decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "ordered_dict":
        return OrderedDict(_decode(content["items"], tensors))
    builders = {
        "tensor": tensors.__getitem__,
        "variable": lambda parts: parts[0],
        "object": lambda number: None,
        "float": float,
        "tuple": tuple,
        "set": set,
        "size": torch.Size,
        "dict": dict,
        "counter": dict,
        "bytes": base64.b64decode,
        "bytearray": base64.b64decode,
        "complex": lambda parts: complex(*parts),
        "torch": lambda name: getattr(torch, name),
        "device": torch.device,
    }
    return builders[kind](_decode(content, tensors))
