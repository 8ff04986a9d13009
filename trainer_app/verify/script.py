"""What `command=verify` does, in order, and what it says."""

import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from trainer_app.errors import Refused
from trainer_app.launch.agent import Agent
from trainer_app.phrases import count
from trainer_app.plan.plan import table
from trainer_app.protocol.console import Console
from trainer_app.protocol.messages import TrainTask
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs.naming import OUTPUTS
from trainer_app.verify import advice, verdict
from trainer_app.verify.runs import TOO_LARGE, Runs
from trainer_app.verify.stock.comparison import StockComparison
from trainer_app.verify.stock.report import StockReport, not_compared
from trainer_app.verify.trace import NO_DIGEST, Cause, Trace
from trainer_app.verify.verdict import Difference


def verify(agent: Agent, start: TrainTask) -> Outcome:
    """Does the short runs on every agent, and returns the first agent's verdict on them."""
    with ExitStack() as stack:

        def make_scratch() -> str:
            parent = _scratch_parent(agent)
            try:
                folder = tempfile.TemporaryDirectory(prefix="trainer_app-verify-", dir=parent)
            except OSError as error:
                raise Refused(
                    f"cannot make a temporary folder in {parent or 'TMPDIR'}: {error.strerror}.\n"
                    "Give a run_dir that all nodes can write to."
                ) from None
            return stack.enter_context(folder)

        scratch = Path(agent.rounds.share("the scratch folder", make_scratch))
        runs = Runs(agent, scratch, start)
        layout = runs.layout()
        if agent.first:
            trace = runs.read("layout")
            agent.console.line(table([("layout", trace.layout), ("batch", trace.split)]))
        reference_obstacle = runs.reference(layout)
        has_resume = runs.stop_and_resume(layout)

        @cache
        def judge() -> _Judge:
            return _Judge(runs, reference_obstacle, has_resume)

        stock = None
        if agent.rounds.share("whether a start repeats", lambda: judge().is_repeatable):
            if runs.config.trainer.shards and not runs.fits_one_device:
                stock = not_compared(TOO_LARGE)
            else:
                stock = StockComparison(agent, runs, start).run()
        return agent.rounds.share(
            "the verdict", lambda: judge().conclude(stock, agent.console), as_type=Outcome
        )


def _scratch_parent(agent: Agent) -> Path | None:
    """Returns where the runs' files go, or None for the system's temporary folder.

    Each node writes its own shards, so they go beside the run folder, which the nodes must share.
    """
    config = agent.config
    if not config.trainer.shards or agent.membership.assignment.nodes == 1:
        return None
    run_dir = Path(config.run_dir or OUTPUTS / config.name).expanduser().absolute()
    return next(parent for parent in run_dir.parents if parent.is_dir())


class _Judge:
    """Compares the traces of the runs, and collects the rows and the faults to show."""

    def __init__(self, runs: Runs, reference_obstacle: str, has_resume: bool) -> None:
        self._runs = runs
        self._reference_obstacle = reference_obstacle
        self._has_resume = has_resume
        self._trainer = runs.config.trainer
        self._layout = runs.read("layout")
        self._tolerance = verdict.tolerance(self._layout, self._trainer)
        self._is_exact = verdict.is_exact(self._layout, self._trainer)
        self._same_layout_tolerance = 0 if self._is_exact else self._tolerance
        self._rows: list[tuple[str, str]] = []
        self._faults: list[tuple[str, Difference]] = []

    @property
    def is_repeatable(self) -> bool:
        """Whether two starts on the layout agree. Nothing can be told from runs that do not."""
        return self._difference_of_repeat() is None

    def conclude(self, stock: StockReport | None, console: Console) -> Outcome:
        """Shows what was compared, and returns the verdict."""
        compared_layouts = False
        if difference := self._difference_of_repeat():
            self._faults.append(("two starts on this layout are not the same run", difference))
        else:
            compared_layouts = self._compare_layouts()
            self._compare_resume()
        if stock:
            self._rows.append(("stock", stock.text))
        if stock and stock.fault:
            self._faults.append(
                ("this trainer and stock Lightning are not the same run", stock.fault)
            )
        if self._rows:
            console.line(table(self._rows))
        if self._faults:
            return Outcome("failed", self._describe_faults(), "error")
        result = "no fault found, but no other layout was compared"
        if compared_layouts:
            result = "the same run"
        if stock and stock.reservation:
            result += f"; {stock.reservation}"
        return Outcome("finished", text=table([("result", result)]))

    def _difference_of_repeat(self) -> Difference | None:
        """Compares the first run with the steps before the stop, which repeat it."""
        if len(self._layout.steps) <= 1:
            return None
        repeat = self._runs.read("stopped")
        return verdict.of_repeat(self._layout, repeat, self._same_layout_tolerance)

    def _compare_layouts(self) -> bool:
        """Compares the layout with one process, and returns whether those are two layouts."""
        if self._reference_obstacle:
            self._rows.append(("against", f"not compared: {self._reference_obstacle}"))
            return False
        layout = self._layout
        reference = self._runs.read("reference")
        differ = layout.world != reference.world or layout.accumulation != reference.accumulation
        self._rows.append(("against", _describe_reference(reference, differ)))

        syncs_batch_norm = (
            layout.on_gpu and self._trainer.sync_batchnorm and layout.accumulation == 1
        )
        if difference := verdict.of_layouts(layout, reference, self._tolerance, syncs_batch_norm):
            other = "one process" if reference.world == 1 else "one with smaller microbatches"
            self._faults.append((f"this layout and {other} are not the same run", difference))
        else:
            self._add_agreement(reference)
            self._add_limits(reference, syncs_batch_norm)
        return differ

    def _add_agreement(self, reference: Trace) -> None:
        """Adds the rows that say how closely the layout and one process agree."""
        steps = self._layout.steps
        self._rows.append(("samples", _describe_samples(self._layout)))

        largest_gaps = verdict.largest_gaps(self._layout, reference)
        gaps = " · ".join(f"{name} {gap:.1e}" for name, gap in largest_gaps.items())
        text = f"{gaps} · tolerance {self._tolerance:.0e} for {self._layout.precision}"
        self._rows.append(("gaps", text))

        skipped = {step.step for step in steps + reference.steps if step.overflowed}
        if skipped:
            text = f"the gradients overflowed, and are not compared, in steps {sorted(skipped)}"
            self._rows.append(("skipped", text))

    def _add_limits(self, reference: Trace, syncs_batch_norm: bool) -> None:
        """Adds a row for each trait of the module that could make yet another layout differ."""
        causes = []
        for cause in reference.causes:
            if cause.kind == "manual" or (cause.kind == "batch_norm" and syncs_batch_norm):
                continue
            causes.append(cause)
        if self._layout.keeps_batches and not self._layout.is_fixed:
            causes.append(Cause("whole_batches"))
        for cause in causes:
            self._rows.append(("limit", f"another layout may differ: {advice.explain(cause)}"))
        if recommendation := advice.on_fixed_microbatches(causes, self._layout):
            self._rows.append(("advice", recommendation))

    def _compare_resume(self) -> None:
        if not self._has_resume:
            self._rows.append(("resume", "not compared: the run ends before it can be stopped"))
            return
        resumed = self._runs.read("resumed")
        stop = resumed.steps[0].step - 1
        if difference := verdict.of_resume(self._layout, resumed, self._same_layout_tolerance):
            title = f"a run that is resumed after step {stop:,} is not the same run"
            self._faults.append((title, difference))
            return
        closeness = "within the tolerance; trainer.deterministic=true compares the bits"
        if self._is_exact:
            closeness = "bit for bit"
        text = f"stopped after step {stop:,} and resumed: the same, {closeness}"
        self._rows.append(("resume", text))

    def _describe_faults(self) -> str:
        """Returns the error. It explains each kind of cause only once."""
        lines = []
        explained = set()
        for title, difference in self._faults:
            lines.append(f"{title}. They first differ in step {difference.step:,}:")
            lines += [f"  {detail}" for detail in difference.what]
            for cause in difference.causes:
                if cause.kind not in explained:
                    explained.add(cause.kind)
                    lines.append(f"Likely cause: {advice.explain(cause)}")
            if recommendation := advice.on_fixed_microbatches(difference.causes, self._layout):
                lines.append(recommendation)
        return "\n".join(lines)


def _describe_samples(layout: Trace) -> str:
    digests = [digest for step in layout.steps for _, digest in step.samples]
    amount = f"{len(digests):,}"
    if layout.keeps_batches:
        amount = count(len(digests), "batch")
    compared_by = "index" if NO_DIGEST in digests else "index and content"
    return f"the same {amount} in {count(len(layout.steps), 'step')}, by {compared_by}"


def _describe_reference(reference: Trace, is_another_layout: bool) -> str:
    if not is_another_layout:
        keys = "trainer.devices, trainer.num_nodes or trainer.accumulate_grad_batches"
        if reference.keeps_microbatches:
            keys = "trainer.devices or trainer.num_nodes"
        return (
            "itself: this is one process, so no other layout is compared.\n"
            f"Give {keys} to compare one."
        )
    if reference.world > 1:
        return f"the same ranks · {reference.split}, since {TOO_LARGE}"
    if reference.keeps_microbatches:
        return f"one process · the same {count(reference.microbatches, 'microbatch')} per step"
    text = f"one process · {reference.split}"
    if reference.accumulation > 1:
        text += ", since the whole step does not fit in memory"
    return text
