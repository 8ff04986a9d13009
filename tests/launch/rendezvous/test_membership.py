"""Which agents belong together, and their places."""

import pytest

from tests.launch.helpers import join_request
from trainer_app.errors import Refused
from trainer_app.launch.rendezvous import membership


def test_nodes_may_differ_in_paths_but_not_in_versions():
    first = join_request(0, 2, config={"run_dir": "a", "data": {"path": "/a"}}, versions={"torch": "2.6"})
    second = join_request(1, 2, config={"run_dir": "b", "data": {"path": "/b"}}, versions=first.versions)
    membership.check(second, {0: first})
    with pytest.raises(Refused, match="version of torch is 2.6 on node 0 .* and 2.7 on node 1"):
        membership.check(join_request(1, 2, config=first.config, versions={"torch": "2.7"}), {0: first})


@pytest.mark.parametrize(("per_rank", "words"), [(False, "^node rank 0 was"), (True, "^rank 0 was")])
def test_an_index_that_is_given_twice_is_refused(per_rank, words):
    request = join_request(0, 2, per_rank=per_rank)
    with pytest.raises(Refused, match=words):
        membership.check(request, {0: request})


def test_ranks_dealt_round_robin_are_placed_by_host():
    def assign(hosts):
        return membership.assign([join_request(i, 4, per_rank=True, host=host) for i, host in enumerate(hosts)])

    assert [(place.node, place.local_index) for place in assign("abab")] == [(0, 0), (1, 0), (0, 1), (1, 1)]
    with pytest.raises(Refused, match="1 ranks? on one node and 3 on another"):
        assign("aaab")
