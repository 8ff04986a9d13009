"""Runs the manual's commands."""

import re
import shlex
import sys

import pytest

from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IN_FULL = ["own-code.md", "batches.md", "resuming.md", "logging.md"]  # the others' need a cluster, a GPU or minutes


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[3:] for line in lines if line.startswith("python -m trainer_app")]


@pytest.mark.parametrize("name", IN_FULL)
def test_a_page_works_from_top_to_bottom(app, name):
    ran = 0
    for language, text in blocks(ROOT / "docs" / name):
        if text.startswith("# my.py"):
            (app.cwd / "my.py").write_text(text)
        elif language == "yaml":
            (app.cwd / "conf" / "experiment").mkdir(parents=True)
            (app.cwd / "conf" / "experiment" / "mine.yaml").write_text(text)
        elif language == "python":
            assert app.shell(sys.executable, "-c", text + "print(len(outputs))").wait().out == "1800\n"
        ran += len([app.run(*command) for command in commands(text)])
    assert ran


OTHERS = [
    pytest.param(command, id=f"{page.name}-{number}")
    for page in PAGES
    if page.name not in IN_FULL
    for number, command in enumerate(c for language, text in blocks(page) if language for c in commands(text))
    if not {"--config-dir", "--help"} & set(command) and "$" not in str(command)
]


@pytest.mark.parametrize("command", OTHERS)
def test_every_other_command_has_a_plan(app, command):
    assert "layout" in app.run(*command, "command=plan", "format=text").out


def test_links_lead_somewhere():
    for page in PAGES:
        links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        assert [link for link in links if not (page.parent / link).exists()] == [], page


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "trainer_app").rglob("*.py"))
    cells = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs" / "troubleshooting.md").read_text())
    quoted = [words for cell in cells for words in re.findall("`(.*?)`", cell)]
    assert quoted
    assert [words for words in quoted if words not in source] == []
