"""What kind of machine is pretended."""

from dataclasses import dataclass

import torch

NAME = "pretend"
CPU = torch.device("cpu")


@dataclass
class Settings:
    gpus: int = 2  # Each rank calls its own `pretend:0`.
    memory: int | None = None  # bytes on each GPU
    pinnable: int | None = None  # bytes that a rank can pin
    kind: str = "cuda"  # what it stands for: cuda, xpu or mps
    has_backend: bool = True  # false for a torch that is built without XCCL
    float64: bool = True
    host_collectives: bool = False  # whether the default process group may be given CPU tensors


settings = Settings()
