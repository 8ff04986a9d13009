"""Which node is blamed for slow links."""

import pytest

from trainer_app.doctor import measure, slowness
from trainer_app.doctor.findings import Findings


@pytest.mark.parametrize("nodes", [3, 4, 7, 1000])
@pytest.mark.parametrize("ends", [(0,), (1,), (0, 1)], ids=["sending", "receiving", "both"])
def test_the_slow_node_is_told_from_its_neighbours(nodes, ends):
    rounds = measure.ring_rounds(nodes)
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in rounds)
    links = [way for pairs in rounds for a, b in pairs for way in ((a, b), (b, a))]
    assert len(set(links)) == 2 * nodes
    speeds = {link: 2e9 if any(link[end] == 2 for end in ends) else 20e9 for link in links}
    for backend, expected in ("nccl", {"2"}), ("gloo", set()):  # Gloo at 2 GB/s is as likely a busy core
        slowness.judge(speeds, {node: str(node) for node in range(nodes)}, backend, findings := Findings())
        assert {who for named in findings.faults.values() for who in named} == expected
