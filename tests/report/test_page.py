"""The page in headless Chromium."""

import html
import json
import math
import os
import re
import shutil
import subprocess

import pytest

from trainer_app.report import show

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
ERRORS = """<script>
const errors = [];
addEventListener("error", (event) => errors.push(event.message));
addEventListener("unhandledrejection", (event) => errors.push(String(event.reason)));
addEventListener("securitypolicyviolation", (event) => errors.push(event.blockedURI));
</script>"""
PROBE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
const sort = (title) => (all("th button").find((b) => b.textContent === title).click(), texts("td.label").join(""));
const pause = () => new Promise((resolve) => setTimeout(resolve, 200));
const plot = document.querySelector(".plot");
pause().then(async () => { BODY }).catch((error) => errors.push(String(error))).then((answer) => {
  document.body.replaceChildren(JSON.stringify({ answer, errors }));
});
</script>"""


@pytest.fixture
def in_browser(tmp_path, tmp_path_factory):
    """Opens the report of tmp_path, runs the body of an async function in it, and gives what that returns."""
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")

    def run(body):
        show(tmp_path, as_json=False)
        scratch = tmp_path_factory.mktemp("browser")
        page = (tmp_path / "report.html").read_text(encoding="utf-8").replace("<head>", "<head>" + ERRORS, 1)
        (scratch / "page.html").write_text(page + PROBE.replace("BODY", body), encoding="utf-8")
        command = ["chromium", *FLAGS, *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={scratch}/profile"]
        command += ["--window-size=1400,1000", "--virtual-time-budget=5000", "--dump-dom"]
        dom = subprocess.run(
            [*command, (scratch / "page.html").as_uri()], capture_output=True, encoding="utf-8", timeout=60, check=True
        ).stdout
        outcome = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
        assert outcome["errors"] == []
        return outcome["answer"]

    return run


def test_the_table_sorts_by_value_with_missing_cells_last(write_run, in_browser):
    write_run("a", {"val/loss": [10]}, config={"model": {"lr": 0.5}})
    write_run("b", {"val/loss": [9]}, config={"model": {"lr": 1e-5}})
    write_run("c", {"val/loss": [math.nan]}, config={"model": {"lr": 0.01}})
    write_run("d", {"val/loss": [2000]}, config={"model": {}})
    clicks = ["run", "run", "last val/loss", "last val/loss", "model.lr", "model.lr"]
    orders = in_browser(f"return [texts('td.label').join(''), ...{clicks}.map(sort)]")
    assert orders == ["badc", "abcd", "dcba", "badc", "dabc", "bcad", "acbd"]


def test_curves_are_overlaid_with_their_marks_and_follow_the_controls(write_run, in_browser):
    starts = [(0, 1, 1, 4), (15, 1, 1, 4), (30, 2, 2, 1)]
    write_run("a", {"val/loss": [4, 2, 1], "train/loss": [1, None, 1]}, starts=starts)
    write_run("b", {"val/loss": [5, 6, math.nan]})
    seen = in_browser("""
        const lines = () => plot.querySelectorAll(".js-line").length;
        const seen = { titles: texts("h2"), lines: lines() };
        seen.traces = plot.data.map((t) => [t.name, [...t.x], [...t.y], t.marker.symbol ?? "line"]);
        all("tbody tr")[0].dispatchEvent(new Event("mouseenter"));
        seen.opacity = [...plot.querySelectorAll(".scatterlayer .trace")].map((group) => +group.style.opacity);
        all("tbody input")[0].click();
        document.querySelector("#log").click();
        Object.assign(document.querySelector("#filter"), { value: "VAL" }).dispatchEvent(new Event("input"));
        await pause();
        seen.after = [lines(), plot.data[0].name, plot.layout.yaxis.type, texts("section:not([hidden]) h2")];
        return seen;
    """)
    assert seen == {
        "titles": ["val/loss", "train/loss"],
        "lines": 2,
        "traces": [
            ["b", [10, 20, 30], [5, 6, None], "line"],
            ["a", [10, 20, 30], [4, 2, 1], "line"],
            ["b", [30], [6], ["x"]],
            ["a", [15, 30], [3, 1], ["circle", "diamond"]],
        ],
        "opacity": [0.12, 1, 0.12, 1],
        "after": [1, "b", "log", ["val/loss"]],
    }


def test_names_stay_text(write_run, in_browser):
    name = """</script><script>errors.push(1)</script><!--<b>"q'</b>&amp;%{x}$data[red]"""
    write_run(name, {name: [1, 2, 3]}, config={name: name}, status="failed", error=name)
    write_run("other", {"x\x1b[2J": [1]}, config={"objective": name})
    seen = in_browser("""
        Plotly.Fx.hover(plot, [{ curveNumber: 0, pointNumber: 1 }]);
        await pause();
        return [".label", ".setting", "h2", "dt", "dd", "th", ".hovertext .line"].map(texts);
    """)
    assert [name in texts for texts in seen] == [True] * 7
    assert seen[2] == [name, r"x\x1b[2J"]


def test_the_page_says_when_curves_are_left_out(write_run, in_browser, monkeypatch):
    monkeypatch.setattr("trainer_app.report.POINTS_PER_PAGE", 64)
    write_run("a", {name: [1] for name in "abcde"})
    titles, (notice,) = in_browser("return [texts('h2'), texts('#left-out:not([hidden])')]")
    assert titles == ["a", "b"]
    assert ": 3." in notice
