import psutil
import pytest

from trainer_app.errors import Failed, Refused
from trainer_app.recipes.gpt.dataset import ByteWindows, FileBytes


def test_a_folder_is_its_visible_files_in_order(tmp_path):
    files = {"b/é x.txt": b"\r\n\xff", "a": b"one", "b/0": b"", "c": b"two", ".git/x": b"no", "b/.hidden": b"no"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    text, expected = FileBytes(tmp_path), b"one\r\n\xfftwo"
    assert len(text) == len(expected)
    assert all(text[start:stop] == expected[start:stop] for start in range(10) for stop in range(11))


def test_each_byte_is_a_target_in_one_split(tmp_path):
    (tmp_path / "text").write_bytes(bytes(range(241)))
    samples = [sample for split in ("train", "val", "test") for sample in ByteWindows(tmp_path, split, context=8)]
    assert all((targets == inputs + 1).all() for inputs, targets in samples)
    assert sorted(byte for _, targets in samples for byte in targets.tolist()) == list(range(1, 241))


def test_ten_gigabytes_take_no_memory_and_no_descriptor(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(10**10)
    process = psutil.Process()
    ByteWindows()[0]
    memory, descriptors = process.memory_info().rss, process.num_fds()
    windows = ByteWindows(tmp_path, context=1024)
    for index in range(0, len(windows), len(windows) // 500):
        windows[index]
    assert process.memory_info().rss - memory < 5 * 2**20
    assert process.num_fds() <= descriptors
    assert len(ByteWindows(tmp_path, "val")) == 2048


@pytest.mark.parametrize(("content", "cause"), [(None, "does not exist"), (b"", "is empty"), (b"x" * 99, "too short")])
def test_unusable_text_is_refused(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(Refused, match=f"data.path=.*{cause}"):
        ByteWindows(tmp_path / "text")


def test_a_file_that_shrinks_is_named(tmp_path):
    (tmp_path / "text").write_bytes(b"x" * 1000)
    windows = ByteWindows(tmp_path)
    (tmp_path / "text").write_bytes(b"x")
    with pytest.raises(Failed, match="text has shrunk"):
        windows[0]
