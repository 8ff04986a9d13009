"""A decoder-only transformer over bytes or other tokens, with GPT-2's layout."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

VOCABULARY = 256  # of a model over bytes

Cache = list[Tensor]
"""One layer's `[keys, values]` so far, while generating. It is empty at first."""


class Block(nn.Module):
    """One layer: causal self-attention and an MLP, each after a LayerNorm and with a residual."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.attention_norm = nn.LayerNorm(width)
        # There is no bias, because that of the keys has no effect. Its gradient would be rounding
        # noise, which Adam would amplify.
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        """Transforms `x`, shaped (samples, positions, width), and extends the cache if given."""
        dropout = 0.0
        if self.training:
            dropout = self.dropout
        attended = self._attend(self.attention_norm(x), cache, dropout)
        x = x + F.dropout(self.attention_out(attended), dropout)
        hidden = F.gelu(self.mlp_in(self.mlp_norm(x)))
        return x + F.dropout(self.mlp_out(hidden), dropout)

    def _attend(self, x: Tensor, cache: Cache | None, dropout: float) -> Tensor:
        query, key, value = (self._split_heads(part) for part in self.qkv(x).chunk(3, dim=-1))
        is_causal = True
        if cache:  # Then x is one new position, which sees all before it.
            is_causal = False
            key = torch.cat([cache[0], key], dim=2)
            value = torch.cat([cache[1], value], dim=2)
        if cache is not None:
            cache[:] = [key, value]
        attended = F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=is_causal
        )
        return attended.transpose(1, 2).flatten(2)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshapes (samples, positions, width) to (samples, heads, positions, width of a head)."""
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class Transformer(nn.Module):
    """Maps tokens, shaped (samples, positions), to the logits of the token after each."""

    def __init__(
        self,
        layers: int,
        width: int,
        heads: int,
        context: int,
        dropout: float,
        activation_checkpointing: bool,
        vocab_size: int = VOCABULARY,
    ) -> None:
        super().__init__()
        self.context = context
        self.activation_checkpointing = activation_checkpointing
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self._initialize(layers, width)

    def _initialize(self, layers: int, width: int) -> None:
        # This is near GPT-2's 0.02 at its width, and larger for narrow models.
        std = math.sqrt(0.4 / width)
        for name, parameter in self.named_parameters():
            if name.endswith("_out.weight"):  # Each layer adds two of these to the residual.
                nn.init.normal_(parameter, std=std / math.sqrt(2 * layers))
            elif parameter.ndim > 1:
                nn.init.normal_(parameter, std=std)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, caches: list[Cache] | None = None) -> Tensor:
        """Returns the logits. With `caches`, one per layer, the tokens continue those in them."""
        start = 0
        if caches and caches[0]:
            cached_keys = caches[0][0]
            start = cached_keys.size(2)
        x = self.tokens(tokens) + self.positions.weight[start : start + tokens.size(1)]
        x = self.dropout(x)
        for number, block in enumerate(self.blocks):
            if self.activation_checkpointing and self.training:
                x = checkpoint(block, x, use_reentrant=False)
            elif caches:
                x = block(x, caches[number])
            else:
                x = block(x, None)
        return self.head(self.norm(x))

    def generate(self, prompt: bytes, count: int, temperature: float = 0.7, seed: int = 0) -> bytes:
        """Does what `generate_tokens` does, for a model over bytes."""
        return bytes(self.generate_tokens(list(prompt), count, temperature, seed))

    @torch.no_grad()
    def generate_tokens(
        self, prompt: list[int], count: int, temperature: float = 0.7, seed: int = 0
    ) -> list[int]:
        """Returns `count` tokens that continue a prompt of at least one token.

        It leaves the global random state alone.
        """
        generator = torch.Generator().manual_seed(seed)
        was_training = self.training
        self.eval()
        text = list(prompt)
        used_positions = self.context  # This makes the first round start the caches.
        for _ in range(count):
            if used_positions == self.context:  # None is left: start again from the latest ones.
                caches: list[Cache] = [[] for _ in self.blocks]
                new_tokens = text[-max(1, self.context // 2) :]
                used_positions = 0
            tokens = torch.tensor([new_tokens], device=self.head.weight.device)
            logits = self(tokens, caches)[0, -1]
            used_positions += len(new_tokens)
            probabilities = (logits.float().cpu() / temperature).nan_to_num().softmax(-1)
            new_tokens = [int(torch.multinomial(probabilities, 1, generator=generator))]
            text += new_tokens
        self.train(was_training)
        return text[len(prompt) :]
