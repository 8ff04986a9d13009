"""What keeps InfiniBand from being used, on a made-up /sys and /dev."""

import pytest

from trainer_app.doctor import infiniband


@pytest.mark.parametrize(
    ("state", "device", "verbs", "locked", "words"),
    [
        ("4: ACTIVE", True, True, None, None),
        (None, False, False, 65536, None),
        ("1: DOWN", True, True, None, "mlx5_0:1 is DOWN"),
        ("4: ACTIVE", False, True, None, "give the container /dev/infiniband"),
        ("4: ACTIVE", True, False, None, "rdma-core"),
        ("4: ACTIVE", True, True, 65536, "ulimit -l unlimited"),
    ],
)
def test_infiniband(tmp_path, state, device, verbs, locked, words):
    for adapter, each in (("mlx5_0", state), ("mlx5_1", "1: DOWN")) if state else ():
        (port := tmp_path / "sys/class/infiniband" / adapter / "ports/1").mkdir(parents=True)
        (port / "state").write_text(each + "\n")
    if device:
        (tmp_path / "dev/infiniband").mkdir(parents=True)
        (tmp_path / "dev/infiniband/uverbs0").touch()
    said = infiniband.find_fault(tmp_path, verbs, locked)
    assert said is None if words is None else words in said and "NCCL_IB_DISABLE=1" in said
