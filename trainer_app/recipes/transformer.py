"""A decoder-only transformer over bytes, with GPT-2's layout."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

VOCABULARY = 256

Cache = list[Tensor]
"""One layer's keys and values so far, while generating: empty at first."""


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.attention_norm = nn.LayerNorm(width)
        # No bias: that of the keys has no effect, so Adam would amplify the rounding noise that is its gradient.
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        )
        continues = bool(cache)  # Then x is one new position, which sees all before it.
        if cache:
            key, value = torch.cat([cache[0], key], dim=2), torch.cat([cache[1], value], dim=2)
        if cache is not None:
            cache[:] = key, value
        attended = F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=not continues
        )
        x = x + F.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)), dropout)
        return x + F.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))), dropout)


class Transformer(nn.Module):
    """Maps bytes, shaped (samples, positions), to the logits of the byte after each."""

    def __init__(
        self,
        layers: int,
        width: int,
        heads: int,
        context: int,
        dropout: float,
        activation_checkpointing: bool,
    ) -> None:
        super().__init__()
        self.context, self.activation_checkpointing = context, activation_checkpointing
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        std = math.sqrt(
            0.4 / width
        )  # Near GPT-2's 0.02 at its width, and larger for narrow models.
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.normal_(
                    parameter,
                    std=std / math.sqrt(2 * layers) if name.endswith("_out.weight") else std,
                )
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, caches: list[Cache] | None = None) -> Tensor:
        start = caches[0][0].size(2) if caches and caches[0] else 0
        x = self.dropout(
            self.tokens(tokens) + self.positions.weight[start : start + tokens.size(1)]
        )
        for number, block in enumerate(self.blocks):
            if self.activation_checkpointing and self.training:
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x, caches[number] if caches else None)
        return self.head(self.norm(x))

    @torch.no_grad()
    def generate(self, prompt: bytes, count: int, temperature: float = 0.7, seed: int = 0) -> bytes:
        """The `count` bytes that follow a prompt of at least one. The global random state is left alone."""
        generator = torch.Generator().manual_seed(seed)
        was_training = self.training
        self.eval()
        text, used = list(prompt), self.context
        for _ in range(count):
            if used == self.context:  # No position is left: start again from the latest bytes.
                caches: list[Cache] = [[] for _ in self.blocks]
                unseen, used = text[-max(1, self.context // 2) :], 0
            logits = self(torch.tensor([unseen], device=self.head.weight.device), caches)[0, -1]
            used += len(unseen)
            odds = (logits.float().cpu() / temperature).nan_to_num().softmax(-1)
            unseen = [int(torch.multinomial(odds, 1, generator=generator))]
            text += unseen
        self.train(was_training)
        return bytes(text[len(prompt) :])
