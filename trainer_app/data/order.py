"""Computes the shuffled order of an epoch's samples."""

from trainer_app.data.seeds import derive
from trainer_app.permutation import ROUNDS, Permutation


class Shuffled(Permutation):
    """A permutation of `range(size)` that depends on the seed and the epoch alone."""

    def __init__(self, size: int, seed: int, epoch: object) -> None:
        super().__init__(size, [derive(seed, "order", epoch, number) for number in range(ROUNDS)])
