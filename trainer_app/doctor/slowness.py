"""From the speeds of the links in a ring, the node that is slow."""

from collections import defaultdict

from trainer_app.doctor.findings import Findings, rate

Links = dict[tuple[int, int], float]  # from, to: bytes a second
_ALWAYS_SLOW = 15e6  # Ethernet at 100 Mbit/s
# Gloo's speed also depends on how busy the cores are, so only a wide gap, to below a gigabit, is put down to a link.
_GLOO_GAP, _GLOO_ENOUGH = 8, 60e6
_NCCL_GAP = 3
_FIX = "Check its link and its other traffic, set launcher.interface, or leave it out with launcher.exclude."


def judge(links: Links, names: dict[int, str], backend: str, findings: Findings) -> None:
    best = max(links.values())
    limit = max(
        _ALWAYS_SLOW, best / _NCCL_GAP if backend == "nccl" else min(best / _GLOO_GAP, _GLOO_ENOUGH)
    )
    if best < limit:
        fix = "Check the link speeds, or set launcher.interface to a faster network."
        findings.fault("every node", f"slow: no link carries more than {rate(best)}.\n{fix}")
        return
    slow = {link for link, speed in links.items() if speed < limit}
    unexplained = set(slow)
    for end, verb in enumerate(("sends", "receives")):
        by_node = defaultdict(list)
        for link in links:
            by_node[link[end]].append(link)
        for node, own in sorted(by_node.items()):
            # With one link, either end may be the cause.
            if len(own) > 1 and slow >= set(own) and unexplained & set(own):
                unexplained -= set(own)
                speed = rate(max(links[link] for link in own))
                findings.fault(
                    names[node],
                    f"slow: it {verb} at {speed}, where others reach {rate(best)}.\n{_FIX}",
                )
    for sender, receiver in sorted(unexplained):
        speeds = f"{rate(links[sender, receiver])}, where the best link has {rate(best)}"
        findings.fault(
            names[sender],
            f"slow: it sends to {names[receiver]} at {speeds}. Either end may be why.\n{_FIX}",
        )
