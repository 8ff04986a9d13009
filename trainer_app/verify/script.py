"""What `command=verify` does, in order, and what it says."""

import tempfile
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from trainer_app.launch.agent import Agent
from trainer_app.plan.batch import count
from trainer_app.plan.plan import table
from trainer_app.protocol.outcome import Outcome
from trainer_app.verify import advice, verdict
from trainer_app.verify.runs import Runs
from trainer_app.verify.trace import Trace
from trainer_app.verify.verdict import Difference

Rows = list[tuple[str, str]]


def verify(agent: Agent, start: dict[str, str | None]) -> Outcome:
    with (
        tempfile.TemporaryDirectory(prefix="trainer_app-verify-")
        if agent.first
        else nullcontext("") as scratch
    ):
        runs = Runs(agent, Path(agent.share(lambda: scratch)), start)
        size, steps = runs.layout()
        if agent.first:
            layout = runs.read("layout")
            agent.console.line(table([("layout", layout.layout), ("batch", layout.split)]))
        compared = runs.reference(size, steps)
        resumed = steps > 1 and runs.stop_and_resume(steps // 2, steps)
        return Outcome(**agent.share(lambda: asdict(_Judge(runs, compared, resumed).outcome())))


class _Judge:
    def __init__(self, runs: Runs, compared: bool, resumed: bool) -> None:
        self.runs, self.trainer, self.resumed = runs, runs.config.trainer, resumed
        self.layout = layout = runs.read("layout")
        self.reference = runs.read("reference") if compared else None
        self.limit = verdict.tolerance(layout, self.trainer)
        self.exact = not layout.on_gpu or self.trainer.deterministic is True
        self.rows: Rows = []
        self.faults: list[tuple[str, Difference]] = []

    def outcome(self) -> Outcome:
        limit = 0 if self.exact else self.limit
        if len(self.layout.steps) > 1 and (
            found := verdict.of_repeat(self.layout, self.runs.read("stopped"), limit)
        ):
            # Nothing else can be told from runs that differ anyway.
            self.faults.append(("two starts on this layout are not the same run", found))
        else:
            other_layout = self._layouts()
            self._resume(limit)
        if self.rows:
            self.runs.agent.console.line(table(self.rows))
        if self.faults:
            return Outcome("failed", self._faults(), "error")
        result = (
            "the same run" if other_layout else "no fault found, but no other layout was compared"
        )
        return Outcome("finished", text=table([("result", result)]))

    def _layouts(self) -> bool:
        """Whether there were two layouts to compare."""
        layout, reference = self.layout, self.reference
        if reference is None:
            self.rows.append(
                ("against", "not compared: one device cannot hold a step of this model")
            )
            return False
        synced = layout.on_gpu and self.trainer.sync_batchnorm and layout.accumulation == 1
        other = (layout.world, layout.accumulation) != (reference.world, reference.accumulation)
        if other:
            why = ", since the whole step does not fit in memory" * (reference.accumulation > 1)
            self.rows.append(("against", f"one process · {reference.split}{why}"))
        else:
            advised = "Give trainer.devices, trainer.num_nodes or trainer.accumulate_grad_batches to compare one."
            self.rows.append(
                (
                    "against",
                    f"itself: this is one process, so no other layout is compared.\n{advised}",
                )
            )
        if found := verdict.of_layouts(layout, reference, self.limit, synced):
            self.faults.append(("this layout and one process are not the same run", found))
            return other
        self.rows += self._agreement(reference)
        causes = [
            c
            for c in reference.causes
            if c.kind != "manual" and not (synced and c.kind == "batch_norm")
        ]
        self.rows += [
            ("limit", f"another layout may differ: {advice.explain(cause)}") for cause in causes
        ]
        return other

    def _agreement(self, reference: Trace) -> Rows:
        steps = self.layout.steps
        samples = (
            f"the same {sum(len(step.samples) for step in steps):,} in {count(len(steps), 'step')}"
        )
        gaps = " · ".join(
            f"{name} {gap:.1e}"
            for name, gap in verdict.largest_gaps(self.layout, reference).items()
        )
        rows = [("samples", f"{samples}, by index and content")]
        rows.append(("gaps", f"{gaps} · tolerance {self.limit:.0e} for {self.layout.precision}"))
        if skipped := sorted({step.step for step in (*steps, *reference.steps) if step.overflowed}):
            rows.append(
                ("skipped", f"the gradients overflowed, and are not compared, in steps {skipped}")
            )
        return rows

    def _resume(self, limit: float) -> None:
        if not self.resumed:
            self.rows.append(("resume", "not compared: the run ends before it can be stopped"))
            return
        resumed = self.runs.read("resumed")
        stop = resumed.steps[0].step - 1
        if found := verdict.of_resume(self.layout, resumed, limit):
            self.faults.append(
                (f"a run that is resumed after step {stop:,} is not the same run", found)
            )
        else:
            how = (
                "bit for bit"
                if self.exact
                else "within the tolerance; trainer.deterministic=true compares the bits"
            )
            self.rows.append(
                ("resume", f"stopped after step {stop:,} and resumed: the same, {how}")
            )

    def _faults(self) -> str:
        lines, said = [], set()
        for title, found in self.faults:
            lines += [
                f"{title}. They first differ in step {found.step:,}:",
                *(f"  {what}" for what in found.what),
            ]
            for cause in found.causes:
                lines += [] if cause.kind in said else [f"Likely cause: {advice.explain(cause)}"]
                said.add(cause.kind)
        return "\n".join(lines)
