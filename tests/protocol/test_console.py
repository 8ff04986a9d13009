"""What the console writes to a file and to a terminal."""

import io

from trainer_app.protocol.console import Console, Progress, QuietConsole, Text
from trainer_app.protocol.outcome import Outcome


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_warning_is_indented_and_holds_no_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a-long-secret")
    out, err = io.StringIO(), io.StringIO()
    Console(out, err).warn("a-long-secret\nfix it")
    assert (out.getvalue(), err.getvalue()) == ("", "warning: ${oc.env:MY_TOKEN}\n         fix it\n")


def test_a_file_gets_the_first_and_the_last_step_of_a_short_run():
    log = io.StringIO()
    console = Console(log)
    for step in 1, 2, 3:
        console.show(Progress(step, 3, "loss 1"))
    assert log.getvalue() == "step 1 of 3 · loss 1\nstep 3 of 3 · loss 1\n"


def test_the_bar_makes_way_for_output_and_does_not_break_into_its_line():
    terminal = Terminal()
    console = Console(terminal)
    console.show(Progress(1, 3, ""))
    console.show(Text("stdout", "(Pdb) "))
    console.show(Progress(2, 3, ""))
    assert terminal.getvalue().startswith("step 1 of 3 |")
    assert terminal.getvalue().endswith("\r\x1b[K(Pdb) ")


def test_a_quiet_console_shows_at_most_the_error(capsys):
    console = QuietConsole(errors=True)
    console.line("hello")
    console.conclude(Outcome("failed", "broken", "error", trace="a long trace", text="closing"))
    console.mute()
    console.conclude(Outcome("failed", "again", "error"))
    assert tuple(capsys.readouterr()) == ("", "error: broken\n")
