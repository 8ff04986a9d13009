"""What is known of a run from rank 0, even after that rank has crashed."""

from dataclasses import dataclass, field

from trainer_app.protocol.heartbeat import Heartbeat
from trainer_app.protocol.messages import FitStarted, LatestMetrics, Report, TrainingBegan


@dataclass
class RunFacts:
    """The latest that rank 0 has said, over all starts that were given this object.

    It is filled in only on the first agent, which is the one that starts rank 0.
    """

    fit: FitStarted | None = None
    begun: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    step: int = 0  # 0 until a rank has taken a step, or resumed from one
    samples: int = 0

    def record(self, report: Report) -> None:
        """Takes in one of rank 0's reports."""
        match report:
            case FitStarted():
                self.fit = report
            case TrainingBegan():
                self.begun = True
            case LatestMetrics():
                self.metrics = report.metrics

    def record_position(self, heartbeat: Heartbeat) -> None:
        """Takes in how far rank 0 had come when it ended."""
        if heartbeat.step:
            self.step = heartbeat.step
            self.samples = heartbeat.samples
