import re
import sys

import pytest

from trainer_app.report import show

LONG = "model.lr-0.0003_model.warmup_steps-2000_data.global_batch_size-512_seed-1"
METRICS = {"val/loss": [3, 1.25, 2.5], "train/loss": [4, 3, 0.75], "perf/samples_per_second": [12345] * 3}


@pytest.fixture
def printed(tmp_path, capsys, monkeypatch):
    """The report as a terminal of the given width gets it, or a pipe."""

    def read(width=None):
        monkeypatch.setenv("COLUMNS", str(width or 80))
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.delenv("FORCE_COLOR", raising=False)
        monkeypatch.setattr(sys.stdout, "isatty", lambda: width is not None)
        show(tmp_path, as_json=False)
        text = capsys.readouterr().out
        return re.sub(r"\x1b\[[\d;]*m", "", text) if width else text

    return read


@pytest.fixture
def wide_sweep(write_run):
    for path, n in [(LONG, 1), ("short", 2)]:
        write_run(path, METRICS, config={"model": {f"setting_{i}": 100 * n + i for i in range(9)}})


def test_a_pipe_gets_each_run_whole_on_one_line(wide_sweep, printed, tmp_path):
    text = printed()
    settings = [str(100 + i) for i in range(9)]
    expected = ["1", LONG, *settings, "finished", "30", "1.250", "2.500", "12,345", "0.7500"]
    assert expected in [line.split() for line in text.splitlines()]
    assert text.endswith(f"Curves: {tmp_path / 'report.html'}\n")


@pytest.mark.parametrize("width", [80, 120])
def test_a_terminal_gets_whole_numbers_and_the_keys_below(wide_sweep, printed, width):
    text = printed(width).partition("Curves:")[0]
    assert max(map(len, text.splitlines())) <= width
    assert len(re.findall(r"finished +30 +1\.250 +2\.500 +12,345", text)) == 2
    assert {f"model.setting_{i}={n + i}" for i in range(9) for n in (100, 200)} <= set(text.split())
    assert LONG in "".join(re.sub(r"finished.*", "", text).split())


def test_keys_that_fit_are_columns(write_run, printed):
    write_run("a", METRICS)
    write_run("b", METRICS, config={"model": {"lr": 7}})
    assert re.search(r"2 +b +7 +finished", printed(80))


@pytest.mark.parametrize("width", [None, 100])
def test_markup_and_escapes_stay_text(write_run, printed, width):
    name = "[red]:smile:\x1b]0;x\x07"
    write_run(name, {f"[/b]{name}": [1]}, config={name: name}, status="failed", error=f"[/i]{name}")
    write_run("other", {})
    text = printed(width)
    spelled = r"[red]:smile:\x1b]0;x\x07"
    assert "\x1b" not in text and "\x07" not in text
    assert f"[/b]{spelled}" in text and f"[/i]{spelled}" in text
    assert text.count(spelled) == 5


def test_a_page_that_cannot_be_written_leaves_the_table(write_run, printed, tmp_path):
    write_run("a")
    (tmp_path / "report.html").mkdir()  # Unlike permissions, this stops root too.
    text = printed()
    assert "finished" in text
    assert re.search(r"No page of curves: cannot write .*report.html: Is a directory", text)


def test_means_stay_whole_in_a_narrow_terminal(write_run, printed):
    for seed, status in enumerate(["finished", "finished", "failed"]):
        write_run(f"{LONG}{seed}", {"val/loss": [seed + 1.25]}, config={"seed": seed}, status=status)
    text = printed(80).partition("Curves:")[0]
    assert max(map(len, text.splitlines())) <= 80
    assert re.search(r" 3 +2 finished,.* 10 +2\.250 ± 1\.0", text)
