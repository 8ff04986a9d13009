"""Turns the ranks' reports of the trial all-reduce into findings, and into rows to show."""

from dataclasses import dataclass

from trainer_app.doctor import slowness
from trainer_app.doctor.findings import Findings
from trainer_app.doctor.formatting import format_size, format_speed
from trainer_app.doctor.progress import STUCK_SECONDS, RankProgress
from trainer_app.phrases import count

_SUSPECT_SECONDS = 8.0  # with less, a stage that has not ended may only have lacked time
# The stages in which a rank waits for the others, in order, and what it means if one never ends.
_FAULT_BY_STAGE = {
    "connecting": "the ranks do not connect",
    "reducing": "the all-reduce does not end",
}
_FIX = (
    "Set launcher.interface, and open the high ports between all nodes.\n"
    "On GPUs, +launcher.env.NCCL_DEBUG=INFO with command=train shows why.\n"
    "Try +launcher.env.NCCL_IB_DISABLE=1 or +launcher.env.NCCL_P2P_DISABLE=1."
)


@dataclass(frozen=True)
class RankReport:
    """A rank's progress, and the node that it ran on."""

    node: int
    node_name: str
    progress: RankProgress


def judge(reports: list[RankReport], findings: Findings) -> None:
    """Adds to `findings` why the ranks did not finish, and which nodes are slow."""
    _judge_progress(reports, findings)
    if speeds := _link_speeds(reports):
        node_names = {report.node: report.node_name for report in reports}
        slowness.judge(speeds, node_names, reports[0].progress.backend, findings)


def table_rows(reports: list[RankReport]) -> list[tuple[str, str]]:
    """Returns the rows that show what was measured, which may be nothing."""
    rows = []
    first = reports[0].progress
    if first.latency is not None:
        parts = [
            f"{count(first.world_size, 'rank')} over {first.backend}",
            f"latency {first.latency * 1e3:.3g} ms",
        ]
        if bandwidth := first.bus_bandwidth:
            speed = format_speed(bandwidth.bytes_per_second)
            parts.append(f"bus bandwidth {speed} at {format_size(bandwidth.size)}")
        rows.append(("reduce", " · ".join(parts)))
    if speeds := _link_speeds(reports):
        slowest = format_speed(min(speeds.values()))
        fastest = format_speed(max(speeds.values()))
        rows.append(("links", f"{slowest} to {fastest} between neighbouring nodes"))
    return rows


def _judge_progress(reports: list[RankReport], findings: Findings) -> None:
    """Blames only the earliest cause, since the other ranks wait for a rank that is behind."""
    failed = [report for report in reports if report.progress.error]
    importing = [report for report in reports if report.progress.stage == "importing"]
    waiting = [report for report in reports if report.progress.stage in _FAULT_BY_STAGE]
    if failed:
        first = failed[0]
        text = f"the all-reduce failed: {first.progress.error}\n{_FIX}"
        findings.add_fault(first.node_name, text)
    elif importing:
        _judge_importing(importing, findings)
    elif waiting:
        _judge_waiting(waiting, findings)
    elif any(report.progress.stage != "done" for report in reports):
        findings.add_unchecked("the bandwidth")


def _judge_importing(reports: list[RankReport], findings: Findings) -> None:
    findings.add_unchecked("the all-reduce")
    stuck = [report for report in reports if report.progress.seconds_in_stage >= STUCK_SECONDS]
    text = f"importing torch takes over {STUCK_SECONDS:g} s.\nInstall it on a faster file system."
    _blame_nodes(stuck, text, findings)


def _judge_waiting(reports: list[RankReport], findings: Findings) -> None:
    if any(report.progress.seconds_in_stage < _SUSPECT_SECONDS for report in reports):
        findings.add_unchecked("the all-reduce")
        return
    for stage, fault in _FAULT_BY_STAGE.items():
        in_stage = [report for report in reports if report.progress.stage == stage]
        if in_stage:
            _blame_nodes(in_stage, f"{fault}.\n{_FIX}", findings)
            return


def _blame_nodes(reports: list[RankReport], fault: str, findings: Findings) -> None:
    """Adds the fault once for each node that has one of these ranks."""
    for node_name in dict.fromkeys(report.node_name for report in reports):
        findings.add_fault(node_name, fault)


def _link_speeds(reports: list[RankReport]) -> slowness.Speeds:
    speeds = {}
    for report in reports:
        for link in report.progress.links:
            speeds[link.sender, link.receiver] = link.bytes_per_second
    return speeds
