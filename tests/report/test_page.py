"""The page in headless Chromium, under a real pointer, wheel, keyboard and finger."""

import functools
import json
import math
import os
import shutil
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.report.conftest import diverged
from trainer_app.report import show

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
DEVICES = {
    "desktop": {"viewport": {"width": 1300, "height": 900}},
    "phone": {"viewport": {"width": 390, "height": 750}, "is_mobile": True, "has_touch": True},
}
FALLING = [4, 3, 2.5, 2.2, 2]
LONG = "model.lr-0.0003_model.warmup_steps-2000_data.global_batch_size-512_model.weight_decay-0.1_model.layers-"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def tabs(browser):
    """Returns the one tab of a device. A new one for each test would take most of its time."""
    return functools.cache(lambda device: browser.new_page(**DEVICES[device]))


@pytest.fixture
def open_report(tabs, tmp_path):
    """Opens the report of tmp_path. An error on the page fails the test, as does a request that its policy blocks."""
    errors = []

    def open_it(device="desktop"):
        show(tmp_path, as_json=False)
        page = tabs(device)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.mouse.move(0, 0)
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_it
    assert errors == []


def chart(page, metric="val/loss"):
    return page.locator("section", has=page.get_by_role("heading", name=metric, exact=True)).locator(".plot")


def names(page):
    return page.locator("td.label:visible").all_inner_texts()


def traces(plot):
    """Returns the bands, the lines and the marks of a chart, with None for NaN."""
    return plot.evaluate("""(plot) => JSON.parse(JSON.stringify(plot.data.map((trace) => ({
        name: trace.name, x: [...trace.x], y: [...trace.y], dash: trace.line?.dash, symbols: trace.marker?.symbol,
    }))))""")


def curves(plot):
    return [trace["name"] for trace in traces(plot) if "name" in trace]


def axis(plot, name):
    return plot.evaluate(f"(plot) => plot.layout.{name}axis.range")


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def marks(plot):
    return plot.locator(".scatterlayer .trace:last-child .point")


def swipe(page, start, dx, dy):
    session = page.context.new_cdp_session(page)
    for n in range(11):
        point = {"x": start[0] + dx * n / 10, "y": start[1] + dy * n / 10}
        session.send("Input.dispatchTouchEvent", {"type": "touchMove" if n else "touchStart", "touchPoints": [point]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_the_table_sorts_by_value_with_missing_cells_last(write_run, open_report):
    write_run("a", {"val/loss": [10]}, config={"model": {"lr": 0.5}})
    write_run("b", {"val/loss": [9]}, config={"model": {"lr": 1e-5}})
    write_run("c", {"val/loss": [math.nan]}, config={"model": {"lr": 0.01}})
    write_run("d", {"val/loss": [2000]}, config={"model": {}})
    page = open_report()
    orders = ["".join(names(page))]
    for title in ["run", "run", "last val/loss", "last val/loss", "model.lr", "model.lr"]:
        page.locator("th", has_text=title).click()
        orders.append("".join(names(page)))
    assert orders == ["badc", "abcd", "dcba", "badc", "dabc", "bcad", "acbd"]


def test_curves_are_overlaid_with_their_marks_and_follow_the_controls(write_run, open_report):
    starts = [(0, 1, 1, 4), (15, 1, 1, 4), (30, 2, 2, 1)]
    write_run("a", {"val/loss": [4, 2, 1], "train/loss": [1, None, 1]}, starts=starts)
    write_run("b", {"val/loss": [5, 6, math.nan]})
    page = open_report()
    plot = chart(page)
    assert page.locator("h2").all_inner_texts() == ["val/loss", "train/loss"]
    assert traces(plot) == [
        {"name": "b", "x": [10, 20, 30], "y": [5, 6, None]},
        {"name": "a", "x": [10, 20, 30], "y": [4, 2, 1]},
        {"x": [15, 30, 30], "y": [3, 1, 6], "symbols": ["circle", "diamond", "x"]},
    ]
    page.locator("td.label").first.hover()
    assert plot.locator(".trace").evaluate_all("(all) => all.map((g) => +g.style.opacity)") == [0.12, 1, 1]

    page.get_by_label("Show a", exact=True).click()
    page.get_by_label("Log scale").click()
    assert curves(plot) == ["b"]
    assert plot.evaluate("(plot) => plot.layout.yaxis.type") == "log"


def test_names_stay_text(write_run, open_report):
    name = """</script><script>fail()</script><!--<b>"q'</b>&amp;%{x}$data[red]"""
    starts = [(0, 1, 1, 1), (30, 1, 1, 1)]
    write_run(name, {name: [1, 2, 3]}, config={name: name}, status="failed", error=name, starts=starts)
    write_run("other", {"x\x1b[2J": [1]}, config={"objective": name})
    page = open_report()
    for selector in ".label", ".setting", "#errors dt", "#errors dd", "#resumes dt", "th":
        assert name in page.locator(selector).all_text_contents()
    assert page.locator("h2").all_text_contents() == [name, r"x\x1b[2J"]
    plot = page.locator(".plot").first
    for point, words in (plot.locator(".point").first, "step 10"), (marks(plot), "step 30"):
        page.mouse.move(*middle(point))
        expect(plot.locator(".hovertext")).to_contain_text(name + words)


def test_the_page_says_when_curves_are_left_out(write_run, open_report, monkeypatch):
    monkeypatch.setattr("trainer_app.report.POINTS_PER_PAGE", 64)
    write_run("a", {name: [1] for name in "abcde"})
    page = open_report()
    assert page.locator("h2").all_inner_texts() == ["a", "b"]
    assert ": 3." in page.locator("#left-out:visible").inner_text()


def test_seeds_are_one_row_and_one_curve_with_a_band_until_they_are_opened(write_run, open_report):
    for seed, losses in enumerate([[5, 3, 2], [7, 4, 2], [9, 5]]):
        write_run(f"steady-{seed}", {"val/loss": losses}, config={"seed": seed})
    for seed, losses in enumerate([[5, 3, 1], [9, 8, 7]]):
        write_run(f"lucky-{seed}", {"val/loss": losses}, config={"seed": seed, "model": {"lr": 1}})
    page = open_report()
    plot = chart(page)
    assert names(page) == ["steady-*", "lucky-*"]
    assert page.locator("tbody tr").first.locator("td").all_inner_texts()[2:6] == [
        "3",
        "finished",
        "20–30",
        "3.000 ± 1.7",
    ]
    _, band, _, dotted, solid, _ = traces(plot)
    assert band == {"x": [10, 20, 30, 30, 20, 10], "y": [9, 5, 2, 2, 3, 5]}
    assert (solid["y"], dotted["y"], dotted["dash"]) == ([7, 4, None], [None, 4, 2], "dot")
    page.mouse.move(*middle(plot.locator(".trace").nth(4).locator(".point").last))
    expect(plot.locator(".hovertext")).to_have_text("steady-*step 20: 4 ± 1 (3 of 3 seeds)")

    page.get_by_title("Show or hide each seed").last.click()
    assert names(page) == ["steady-*", "lucky-*", "lucky-0", "lucky-1"]
    assert {"name": "lucky-0", "x": [10, 20, 30], "y": [5, 3, 1]} in traces(plot)
    page.get_by_label("Each seed").click()
    page.locator("th", has_text="run").click()
    assert names(page) == ["lucky-*", "lucky-0", "lucky-1", "steady-*", "steady-0", "steady-1", "steady-2"]
    page.get_by_label("Show steady-*").click()
    assert sorted(curves(plot)) == ["lucky-*", "lucky-0", "lucky-1"]


@pytest.mark.slow
def test_a_diverged_seed_is_marked_on_the_mean_and_named(write_run, open_report):
    write_run("seed-0", {"val/loss": FALLING})
    write_run("seed-1", {"val/loss": FALLING[:2]}, config={"seed": 1}, **diverged(25))
    page = open_report()
    assert traces(chart(page))[-1] == {"x": [25], "y": [2.75], "symbols": ["x"]}
    assert "Seed 1 diverged at step 25." in page.locator("#notes").inner_text()


@pytest.mark.parametrize("device", ["desktop", pytest.param("phone", marks=pytest.mark.slow)])
def test_a_resume_mark_tells_its_layout_and_resumes_are_listed(write_run, open_report, device):
    losses = [4 - row / 1000 for row in range(1000)]
    write_run("a", {"val/loss": losses}, starts=[(0, 1, 1, 4), (3000, 1, 1, 4), (7000, 2, 2, 1)])
    page = open_report(device)
    plot = chart(page)
    point_at = page.touchscreen.tap if device == "phone" else page.mouse.move
    told = [
        "3.701 resumed on devices 1 × nodes 1 × accumulation 4",
        "3.301 changed to devices 2 × nodes 2 × accumulation 1",
    ]
    for offset in 0, 4:
        for mark, text in zip(marks(plot).all(), told, strict=True):
            x, y = middle(mark)
            point_at(x + offset, y)
            expect(plot.locator(".hovertext")).to_contain_text(text.replace(" devices", "devices"))
    assert page.locator("#resumes dd:visible").all_inner_texts() == [
        "Step 3,000: resumed on devices 1 × nodes 1 × accumulation 4",
        "Step 7,000: changed to devices 2 × nodes 2 × accumulation 1",
    ]


def test_after_back_and_a_reload_the_charts_agree_with_the_controls(write_run, open_report):
    for name, seed, lr in ("a-0", 0, 1), ("a-1", 1, 1), ("b", 0, 2):
        write_run(name, {"val/loss": FALLING, "train/loss": FALLING}, config={"seed": seed, "model": {"lr": lr}})
    page = open_report()
    for label in "Show b", "Log scale", "Each seed":
        page.get_by_label(label).click()
    page.get_by_label("Filter metrics").press_sequentially("TRAIN")

    page.goto("about:blank")
    for come_back in page.go_back, page.reload:
        come_back()
        expect(page.get_by_label("Filter metrics")).to_have_value("TRAIN")
        assert page.locator("h2:visible").all_inner_texts() == ["train/loss"]
        assert [page.get_by_label(label).is_checked() for label in ("Show b", "Log scale", "Each seed")] == [
            False,
            True,
            True,
        ]
        plot = chart(page, "train/loss")
        assert sorted(curves(plot)) == ["a-*", "a-0", "a-1"]
        assert plot.evaluate("(plot) => plot.layout.yaxis.type") == "log"


# Whether the last character of an element's text is on the screen, with nothing on top of it.
END_IS_SEEN = """(element) => {
    const range = document.createRange();
    range.setStart(element.firstChild, element.textContent.length - 1);
    range.setEnd(element.firstChild, element.textContent.length);
    const box = range.getBoundingClientRect();
    return document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2) === element;
}"""


@pytest.mark.parametrize("device", ["desktop", pytest.param("phone", marks=pytest.mark.slow)])
def test_long_names_stay_whole_and_in_view_while_the_table_scrolls(write_run, open_report, device):
    for n in 1, 2:
        settings = {f"setting_{i}": n for i in range(20)} | {"text": "x" * 300 + str(n)}
        write_run(f"{LONG}{n}", config={"model": settings})
    page = open_report(device)
    x, y = middle(page.locator("#runs"))
    if device == "phone":
        swipe(page, (x + 150, y), -300, 0)
    else:
        page.mouse.move(x, y)
        page.mouse.wheel(900, 0)
    page.wait_for_function("() => document.querySelector('#runs').scrollLeft > 250")
    assert names(page) == [LONG + "1", LONG + "2"]
    assert [name.evaluate(END_IS_SEEN) for name in page.locator("td.label div").all()] == [True, True]
    assert page.locator("td.label").first.bounding_box()["width"] < page.viewport_size["width"] / 2
    assert [text[-2:] for text in page.locator("td.setting", has_text="xxx").all_inner_texts()] == ["x1", "x2"]


def test_diverged_runs_leave_the_rest_readable_and_are_marked_at_their_step(write_run, open_report):
    write_run("good", {"val/loss": FALLING})
    write_run("slow", {"val/loss": [5, 4.5, 4, 3.5, 3]})
    write_run("late", {"val/loss": [4, 900, 4e12]}, **diverged(34))
    write_run("early", {"val/loss": [2e6]}, **diverged(12))
    write_run("at-once", {}, **diverged(3))
    write_run("finite", {"val/loss": [3e5] * 5})
    page = open_report()
    plot = chart(page)
    fitted = axis(plot, "y")
    assert 1.5 < fitted[0] < 2 and 5 < fitted[1] < 5.5
    assert "4.0e+12" in page.locator(".cut").inner_text()
    crosses = traces(plot)[-1]
    assert (crosses["x"], crosses["symbols"]) == ([34, 12, 3], ["x"] * 3)
    for mark, name, step in zip(marks(plot).all(), ["late", "early", "at-once"], crosses["x"], strict=True):
        page.mouse.move(*middle(mark))
        expect(plot.locator(".hovertext")).to_contain_text(f"{name}step {step}: diverged")

    x, y = middle(plot)
    page.mouse.move(x - 100, y - 40)
    page.mouse.down()
    page.mouse.move(x + 100, y + 40, steps=3)
    page.mouse.up()
    page.wait_for_function("(plot) => !plot.layout.yaxis.autorange", arg=plot.element_handle())
    assert axis(plot, "y")[1] < 5
    page.mouse.dblclick(x, y, delay=20)
    page.wait_for_function("(plot) => plot.layout.yaxis.autorange", arg=plot.element_handle())
    assert axis(plot, "y") == fitted

    page.get_by_label("Log scale").click()
    assert [10**end for end in axis(plot, "y")] == pytest.approx([2, 5], rel=0.1)
    page.get_by_label("Full range").click()
    assert 10 ** axis(plot, "y")[1] > 4e12
    assert page.locator(".cut").inner_text() == ""


@pytest.mark.slow
def test_the_axis_fits_the_start_if_every_run_diverged_and_never_cuts_a_metric_that_just_rises(write_run, open_report):
    for name in "ab":
        write_run(name, {"val/loss": [4, 3, 2, 4e12], "tokens": [1, 1e3, 1e6, 1e9]}, **diverged(45))
    page = open_report()
    assert axis(chart(page), "y") == pytest.approx([2, 4], abs=0.3)
    assert axis(chart(page, "tokens"), "y")[1] > 1e9


def test_a_swipe_over_a_chart_scrolls_unless_zoom_was_tapped(write_run, open_report):
    write_run("a", dict.fromkeys(["val/loss", *"abcde"], FALLING))
    page = open_report("phone")
    plot = chart(page)
    whole = axis(plot, "x"), axis(plot, "y")
    plot.locator("[data-val=zoom]").tap()
    swipe(page, middle(plot), 80, -60)
    page.wait_for_function("(plot) => !plot.layout.xaxis.autorange", arg=plot.element_handle())
    assert page.evaluate("() => scrollY") == 0
    plot.locator("[data-val=auto]").tap()
    page.wait_for_function("(plot) => plot.layout.xaxis.autorange", arg=plot.element_handle())

    swipe(page, middle(plot), 10, -150)
    page.wait_for_function("() => scrollY > 100")
    assert (axis(plot, "x"), axis(plot, "y")) == whole


def test_the_wheel_scrolls_over_a_chart_and_a_filter_with_no_match_says_so(write_run, open_report):
    write_run("a", dict.fromkeys(["val/loss", *"abcdefg"], FALLING))
    page = open_report()
    page.mouse.move(*middle(chart(page)))
    page.mouse.wheel(0, 200)
    page.wait_for_function("() => scrollY > 100")
    assert chart(page).evaluate("(plot) => plot.layout.xaxis.autorange")

    page.get_by_label("Filter metrics").press_sequentially("<b>x")
    expect(page.get_by_role("status")).to_contain_text("No metric matches “<b>x”")
    page.get_by_label("Filter metrics").clear()
    expect(page.get_by_role("status")).to_be_hidden()
    assert page.locator("h2:visible").count() == 8


# Keeps the address of the drawing that Plotly turns into a PNG.
KEEP_DRAWING = """() => {
    const { set } = Object.getOwnPropertyDescriptor(HTMLImageElement.prototype, "src");
    const create = URL.createObjectURL;
    URL.createObjectURL = (blob) => ((window.drawing ??= blob.text()), create(blob));
    Object.defineProperty(HTMLImageElement.prototype, "src", {
        set(url) { window.drawing ??= url; set.call(this, url); },
    });
}"""


def test_a_saved_picture_has_a_title_and_a_legend(write_run, open_report):
    for n in range(40):
        write_run(f"run-{n}", {"val/loss": [n + 1, n]})
    write_run("run-40", {}, **diverged(3))
    page = open_report()
    page.get_by_label("Show run-0").click()
    page.evaluate(KEEP_DRAWING)
    with page.expect_download() as download:
        chart(page).get_by_label("Save as a picture").click()
    assert download.value.suggested_filename == "val-loss.png"
    picture = Image.open(download.value.path())

    drawing = ElementTree.fromstring(unquote(page.evaluate("() => drawing").removeprefix("data:image/svg+xml,")))
    assert [node.text for node in drawing.iterfind(".//*[@class='gtitle']")] == ["val/loss"]
    assert [node.text for node in drawing.iterfind(".//*[@class='legendtext']")] == [f"run-{n}" for n in range(1, 41)]
    assert float(drawing.find(".//*[@class='scrollbar']").get("height")) == 0  # No entry is scrolled out of sight.
    assert picture.size == (int(drawing.get("width")), int(drawing.get("height")))
    assert chart(page).locator(".legend").count() == 0


def test_lost_nodes_are_listed(write_run, open_report):
    plan = write_run("a") / "plan.json"
    lost = [{"node": 1, "host": "<b>gpu2", "time": "2026-03-01T04:10:27+01:00"}]
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"lost_nodes": lost}))
    listed = open_report("desktop").locator("#lost-nodes dd:visible").all_inner_texts()
    assert listed == ["node 1 (<b>gpu2) at 2026-03-01 04:10:27+01:00"]
