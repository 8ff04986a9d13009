"""Tells the process that supervises the ranks how far a step has come, and times its parts."""

from trainer_app.data.steps import Position
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.rank import Rank
from trainer_app.training.metrics.throughput import Throughput


class StepMonitor:
    """Feeds the heartbeat, by which a hang is found, and the throughput figures.

    It only observes: nothing here changes what is trained.
    """

    def __init__(self, rank: Rank, throughput: Throughput) -> None:
        self._rank = rank
        self._throughput = throughput
        self.is_first_step = True  # since this process started; it may take long, to compile

    def begin_step(self) -> None:
        """Notes that a step begins, with the loading of its first microbatch."""
        self._throughput.begin_step()
        self.begin_loading()

    def begin_loading(self) -> None:
        """Notes that the rank begins to wait for a microbatch."""
        self._rank.heartbeat.microbatches += 1
        self.enter(Phase.LOADING)
        self._throughput.begin_loading()

    def end_loading(self) -> None:
        """Notes that the microbatch has arrived."""
        self._throughput.end_loading()

    def enter(self, phase: Phase) -> None:
        """Notes what the rank is doing now."""
        self._rank.mark(phase, slow=self.is_first_step)

    def own_work_is_done(self) -> None:
        """Notes that the rank can go no further without the others. That shows which one lags."""
        self._throughput.own_work_is_done()

    def count_tokens(self, count: float) -> None:
        """Adds to the count for tokens per second."""
        self._throughput.add_tokens(count)

    def report_position(self, position: Position) -> None:
        """Publishes the steps and samples so far, so that they are known even after a crash."""
        self._rank.heartbeat.step = position.step
        self._rank.heartbeat.samples = position.samples

    def end_step(self, samples: int, wait_for_device: bool) -> None:
        """Stops the step's clock."""
        self.is_first_step = False
        self._throughput.end_step(samples, wait_for_device)
