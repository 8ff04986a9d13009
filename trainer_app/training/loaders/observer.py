"""A hook around the user's code that builds a loader or draws an order of samples."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class BuildObserver:
    """Only makes the calls. Training uses a subclass, which can repeat them after a resume."""

    def building(self) -> AbstractContextManager[None]:
        """Returns a context for all the work on a split's loaders."""
        return nullcontext()

    def make_loader(self, split: str, make: Callable[[], Any]) -> Any:
        """Calls `make`, which is the user's `train_dataloader` or its like."""
        return make()

    def epoch_of_training_loader(self) -> int:
        """Returns the epoch in which the run made the training loader that was built last."""
        return 0

    def draw_order(self, samplers: dict[str, Any], draw: Callable[[], Any]) -> Any:
        """Calls `draw`, which goes through the user's training samplers, given by their paths."""
        return draw()

    def open_iterator(self, loaders: dict[str, Any], catch_up: Callable[[], None]) -> None:
        """Calls `catch_up`, which iterates over those loaders up to the position in the epoch."""
        catch_up()

    def note_in_use(self, name: str, data_object: Any) -> None:
        """Is told of a loader that was built last, or of its data set or sampler."""

    def forget_loaders(self) -> None:
        """Is told that the loaders are about to be built again."""
