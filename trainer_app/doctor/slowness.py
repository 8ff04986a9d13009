"""Finds the node that is slow, from the speeds of the links in a ring."""

from collections import defaultdict

from trainer_app.doctor.findings import Findings
from trainer_app.doctor.formatting import format_speed

Link = tuple[int, int]  # the sending node, and the receiving node
Speeds = dict[Link, float]  # bytes a second

_SENDER = 0
_RECEIVER = 1

_ALWAYS_SLOW = 15e6  # Ethernet at 100 Mbit/s
_NCCL_GAP = 3  # a link is slow if the best one is this many times faster
# Gloo's speed also depends on how busy the cores are. So only a wide gap, to below a gigabit, is
# put down to a link.
_GLOO_GAP = 8
_GLOO_FAST_ENOUGH = 60e6
_FIX = (
    "Check its link and its other traffic, set launcher.interface, "
    "or leave it out with launcher.exclude."
)


def judge(speeds: Speeds, node_names: dict[int, str], backend: str, findings: Findings) -> None:
    """Adds a fault for each slow node, and for each slow link that no such node explains."""
    best = max(speeds.values())
    best_text = format_speed(best)
    threshold = _slow_threshold(best, backend)
    if best < threshold:
        findings.add_fault(
            "every node",
            f"slow: no link carries more than {best_text}.\n"
            "Check the link speeds, or set launcher.interface to a faster network.",
        )
        return

    slow_links = {link for link, speed in speeds.items() if speed < threshold}
    unexplained = set(slow_links)
    for end, verb in (_SENDER, "sends"), (_RECEIVER, "receives"):
        for node, links in sorted(_links_by_node(speeds, end).items()):
            # With one link, either end may be the cause.
            node_is_slow = len(links) > 1 and links <= slow_links
            if node_is_slow and links & unexplained:
                unexplained -= links
                speed_text = format_speed(max(speeds[link] for link in links))
                findings.add_fault(
                    node_names[node],
                    f"slow: it {verb} at {speed_text}, where others reach {best_text}.\n{_FIX}",
                )

    for sender, receiver in sorted(unexplained):
        speed_text = format_speed(speeds[sender, receiver])
        findings.add_fault(
            node_names[sender],
            f"slow: it sends to {node_names[receiver]} at {speed_text}, "
            f"where the best link has {best_text}. Either end may be why.\n{_FIX}",
        )


def _slow_threshold(best: float, backend: str) -> float:
    """Returns the speed below which a link is slow."""
    if backend == "nccl":
        return max(_ALWAYS_SLOW, best / _NCCL_GAP)
    return max(_ALWAYS_SLOW, min(best / _GLOO_GAP, _GLOO_FAST_ENOUGH))


def _links_by_node(speeds: Speeds, end: int) -> dict[int, set[Link]]:
    """Groups the links by the node at one end: `_SENDER` or `_RECEIVER`."""
    links_by_node = defaultdict(set)
    for link in speeds:
        links_by_node[link[end]].add(link)
    return links_by_node
