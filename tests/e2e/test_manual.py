"""Runs the manual's commands."""

import ast
import re
import shlex
import sys

import pytest

from tests.harness import ROOT
from tests.launch.helpers import free_port

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
# The pages whose examples are run. The others' need a cluster, a GPU or minutes, or only show a key.
IN_FULL = [
    "getting-started.md",
    "own-code.md",
    "loaders.md",
    "evaluating.md",
    "module.md",
    "batches.md",
    "same-run.md",
    "sharding.md",
    "resuming.md",
    "restored-state.md",
    "other-weights.md",
    "logging.md",
    "config.md",
    "repeating.md",
    "walkthrough.md",
]


def blocks(page):
    """Returns the language and the text of each fenced block."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())


def commands(text):
    """Returns the arguments of each `python -m trainer_app` in a block."""
    lines = re.findall(r"(?m)(?:^|^exec |&& )python -m trainer_app(?!\.)(.*)", text.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in lines]


def save_files(app, name):
    """Saves the page's experiment file, and each file whose first line gives its name."""
    for language, text in blocks(ROOT / "docs" / name):
        named = re.match(r"# (\w+\.(?:py|yaml))\n", text)
        if named:
            (app.cwd / named[1]).write_text(text)
        elif language == "yaml":
            (app.cwd / "conf" / "experiment").mkdir(parents=True)
            (app.cwd / "conf" / "experiment" / "mine.yaml").write_text(text)


def follow(app, name):
    """Saves the page's files, runs its commands in order, and returns the output of each."""
    assert name in IN_FULL
    save_files(app, name)
    outputs = [app.run(*command).out for _, text in blocks(ROOT / "docs" / name) for command in commands(text)]
    assert outputs
    return outputs


@pytest.mark.slow
def test_sharding(app):
    (output,) = follow(app, "sharding.md")
    (rows,) = [text for language, text in blocks(ROOT / "docs" / "sharding.md") if not language]
    assert rows in output


def test_getting_started(app):
    first, own_model, two_devices, continued = follow(app, "getting-started.md")
    plans = [text for language, text in blocks(ROOT / "docs" / "getting-started.md") if not language]
    for plan, output in zip(plans, [first, two_devices], strict=True):
        for line in plan.splitlines():
            if not line.startswith("data"):  # its samples depend on Python's version, and its workers on the machine
                assert line in output
    assert "finished at step 8" in own_model
    assert "continuing from step 20 of 30" in continued
    one_device_loss = app["runs/hello"].curve("train/loss")[20]
    assert app["runs/two"].curve("train/loss")[20] == pytest.approx(one_device_loss, rel=1e-3)


@pytest.mark.slow
def test_own_code_is_trained_evaluated_and_predicted_with(app):
    save_files(app, "getting-started.md")
    follow(app, "own-code.md")
    follow(app, "evaluating.md")
    (reader,) = [text for language, text in blocks(ROOT / "docs" / "evaluating.md") if language == "python"]
    assert app.shell(sys.executable, "-c", reader + "print(len(outputs))").wait().out == "1800\n"


@pytest.mark.slow
def test_the_walkthrough_gives_one_run_from_one_device_to_two_nodes(app):
    page = ROOT / "docs" / "walkthrough.md"
    save_files(app, page.name)
    *on_one_machine, first_node, second_node, ssh, slurm, continuing, report = [
        command for language, text in blocks(page) if language for command in commands(text)
    ]
    shown = [text for language, text in blocks(page) if not language]
    for command, lines in zip(on_one_machine, shown, strict=True):
        assert lines in app.run(*command).out

    port = f"launcher.master_port={free_port()}"
    nodes = [
        app.start(*(each.replace("HOST0", "127.0.0.1") for each in node), port) for node in (first_node, second_node)
    ]
    for node in nodes:
        node.wait()
    for name in ("two", "rehearsal", "nodes"):
        assert (app[f"runs/{name}"].weights - app["runs/one"].weights).abs().max() < 1e-4
    for command in (ssh, slurm):
        assert "2 nodes × 4 devices" in app.run(*command, "command=plan").out
    assert "continuing from step 48 of 64" in app.run(*continuing).out
    assert "rehearsal" in app.run(*report).out


@pytest.mark.slow
def test_the_walkthroughs_project_trains_under_stock_lightning(app):
    save_files(app, "walkthrough.md")
    (command,) = [text for _, text in blocks(ROOT / "docs" / "walkthrough.md") if text.startswith("python rings.py")]
    app.shell(sys.executable, *shlex.split(command)[1:]).wait()
    assert [path.name for path in app.cwd.rglob("*.ckpt")] == ["epoch=2-step=48.ckpt"]


def test_bash_completes_keys_and_the_users_own_experiments(app, tmp_path):
    (install,) = [text for _, text in blocks(ROOT / "docs" / "getting-started.md") if "install=bash" in text]
    save_files(app, "own-code.md")
    program = tmp_path / "bin" / "trainer-app"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable}\nfrom trainer_app.__main__ import main\nmain()\n")
    program.chmod(0o755)
    # This is what bash does at a tab: it calls the function that `complete` has for the program.
    script = (
        install
        + """
        for COMP_LINE in "$@"; do
            COMP_POINT=${#COMP_LINE} COMP_CWORD=$(($(wc -w <<<"$COMP_LINE") - 1))
            $(complete -p trainer-app | sed 's/.*-F \\([^ ]*\\).*/\\1/')
            echo "${COMPREPLY[@]}"
        done
    """
    )
    lines = ["trainer-app data.glo", "trainer-app --config-dir conf experiment=m"]
    started = app.shell("bash", "-c", script, "bash", *lines, env={"PATH": f"{program.parent}:{app.env()['PATH']}"})
    assert started.wait().out.split() == ["data.global_batch_size=", "experiment=mine"]


def test_the_example_callback_keeps_its_count_across_a_resume(app):
    assert "counted 3 steps" in follow(app, "restored-state.md")[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "module.md",
        "loaders.md",
        "batches.md",
        "same-run.md",
        "resuming.md",
        "other-weights.md",
        "logging.md",
        "config.md",
        "repeating.md",
    ],
)
def test_a_page_works_from_top_to_bottom(app, name):
    save_files(app, "getting-started.md")
    follow(app, name)


OTHERS = [
    pytest.param(command, id=f"{page.name}-{number}")
    for page in PAGES
    if page.name not in IN_FULL
    for number, command in enumerate(c for language, text in blocks(page) if language for c in commands(text))
    if not {"--config-dir", "--help", "command=import"} & set(command) and "$" not in str(command)
]


@pytest.mark.slow
@pytest.mark.parametrize("command", OTHERS)
def test_every_other_command_has_a_plan(app, command):
    if "--cfg" in command:
        command = command[: command.index("--cfg")]
    assert "layout" in app.run(*command, "command=plan", "format=text", env={"HF_TOKEN": "a-made-up-token"}).out


def test_the_readme_has_two_commands_that_need_nothing_before_them():
    train, test = [text for language, text in blocks(README) if language]
    environment = "python3 -m venv .venv && . .venv/bin/activate"
    job = "python -m trainer_app trainer.devices=4 trainer.num_nodes=2"
    assert train == f"{environment} && pip install -e . && {job}\n"
    assert test == f'{environment} && pip install -e ".[test]" && python -m pytest -n 2\n'


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in README.read_text()] == []


def anchors(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)


def strings(path):
    """Returns a module's string literals, in which the parts of a message that spans lines are joined."""
    constants = [node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)]
    return [value for value in constants if isinstance(value, str)]


def test_troubleshooting_quotes_real_messages():
    source = "\n".join(text for path in (ROOT / "trainer_app").rglob("*.py") for text in strings(path))
    cells = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs" / "troubleshooting.md").read_text())
    quoted = [words for cell in cells for words in re.findall("`(.*?)`", cell)]
    assert quoted
    assert [words for words in quoted if words not in source] == []
