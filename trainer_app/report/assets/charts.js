// Draws the charts, and answers the pointer and the finger on them.

const DRAWN_AT_ONCE = 4; // The other charts are drawn as they scroll into view.
const MARK_REACH = 8; // Pixels from a mark's middle within which the pointer means the mark, and not a curve.
const MOST_MARKS_TOLD = 4;

function layout(range) {
  const axis = { gridcolor: theme("--line"), zeroline: false, automargin: true };
  const yaxis = { ...axis, type: state.log ? "log" : "linear", autorangeoptions: autorangeOptions(range) };
  return {
    margin: { l: 52, r: 14, t: 26, b: 40 },
    paper_bgcolor: theme("--card"),
    plot_bgcolor: theme("--card"),
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: theme("--muted") },
    xaxis: { ...axis, title: { text: "step", standoff: 4 }, uirevision: true },
    yaxis: { ...yaxis, uirevision: `${state.log} ${state.fullRange}` },
    modebar: { bgcolor: "transparent", color: theme("--muted"), activecolor: theme("--text") },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { align: "left" },
  };
}

function draw(chart) {
  const isFirstTime = !chart.plot.data;
  const { traces, marks, range } = figure(chart);
  chart.stale = false;
  chart.marks = marks;
  chart.note.textContent = range.isCut ? describeCut(range) : "";
  const save = { name: "save", title: "Save as a picture", icon: Plotly.Icons.camera, click: () => savePicture(chart) };
  Plotly.react(chart.plot, traces, layout(range), {
    responsive: true,
    displaylogo: false,
    displayModeBar: true,
    doubleClick: "autosize",
    showTips: false,
    modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", save]],
  });
  if (isFirstTime) chart.plot.on("plotly_beforehover", (event) => preferMarks(chart, event));
}

function describeCut({ high, full }) {
  const farthest = full[1] > high ? full[1] : full[0];
  return `Values as far as ${farthest.toPrecision(2)} are off the chart.`;
}

function redraw() {
  for (const chart of data.charts) {
    chart.stale = true;
    if (chart.inView) draw(chart);
  }
}

// Plotly prefers a curve's point to a larger mark that lies on it. This shows the marks at the pointer instead, and
// then returns false, which stops Plotly's own choice.
function preferMarks(chart, { clientX, clientY }) {
  const near = [];
  for (const point of chart.plot.querySelectorAll(".scatterlayer .trace:last-child .point")) {
    const box = point.getBoundingClientRect();
    const distance = Math.hypot(box.x + box.width / 2 - clientX, box.y + box.height / 2 - clientY);
    if (distance <= MARK_REACH) near.push({ distance, pointNumber: point.__data__.i });
  }
  if (!near.length || !chart.marks.length) return true;
  near.sort((a, b) => a.distance - b.distance);
  const curveNumber = chart.plot.data.length - 1;
  Plotly.Fx.hover(chart.plot, near.slice(0, MOST_MARKS_TOLD).map(({ pointNumber }) => ({ curveNumber, pointNumber })));
  return false;
}

// Plotly takes every touch for a drag. So it gets only the one that follows a tap on its zoom or pan button, and
// any other scrolls the page.
function letTouchesScroll(plot) {
  let nextTouchDrags = false;
  plot.addEventListener("touchstart", (event) => {
    if (!nextTouchDrags) event.stopPropagation();
    nextTouchDrags = Boolean(event.target.closest("[data-attr=dragmode]"));
  }, { capture: true, passive: true });
}

// A run that diverged before it logged the metric has a mark, but no curve to put it in the legend.
function legendForLoneMarks(chart) {
  const hasCurve = (row) => chart.plot.data.some((trace) => trace.meta === row.index);
  return [...new Set(chart.marks.map((mark) => mark.row))].filter((row) => !hasCurve(row)).map((row) => ({
    type: "scatter", mode: "markers", name: wrapped(row.label), x: [null], y: [null],
    marker: { symbol: "x", color: row.color },
    showlegend: true,
    legendrank: row.index,
  }));
}

// A picture leaves the page's heading and table behind, so it gets a title and a legend of its own.
function savePicture(chart) {
  const onScreen = chart.plot.layout;
  const traces = [...chart.plot.data, ...legendForLoneMarks(chart)];
  const names = traces.filter((trace) => trace.showlegend).map((trace) => trace.name);
  const legendHeight = names.reduce((height, name) => height + 6 + 18 * name.split("<br>").length, 0);
  const explanations = [data.title, chart.note.textContent];
  if (traces.some((trace) => trace.fill)) explanations.push("Bands are the mean ± one standard deviation over seeds.");
  if (chart.marks.length) explanations.push([...find("#legend").children].map((key) => key.textContent).join("  "));
  const subtitle = { text: literal(explanations.filter(Boolean).join(" · ")) };
  const picture = {
    ...onScreen,
    title: { text: literal(chart.metric), subtitle, x: 0.01, font: { size: 18, color: theme("--text") } },
    font: { ...onScreen.font, size: 13 },
    margin: { ...onScreen.margin, t: 90 },
    showlegend: true,
    legend: { traceorder: "normal" },
  };
  Plotly.downloadImage({ data: traces, layout: picture }, {
    format: "png",
    filename: chart.metric.replace(/[^\p{L}\p{N}]+/gu, "-"),
    width: 1200,
    height: Math.max(600, legendHeight + 160),
  });
}

// Dims the SVG groups directly: Plotly.restyle would draw every curve again.
function highlight(row) {
  const kin = row && isDrawn(row) ? [row, ...row.seeds].map(({ index }) => index) : null;
  for (const { plot } of data.charts.filter((chart) => chart.inView)) {
    for (const group of plot.querySelectorAll(".scatterlayer .trace")) {
      const { meta, opacity = 1 } = plot.data[group.__data__[0].trace.index];
      const isDimmed = kin && meta !== undefined && !kin.includes(meta);
      group.style.opacity = isDimmed ? opacity * 0.12 : opacity;
    }
  }
}

data.charts.forEach((chart, index) => {
  chart.card = add(find("#charts"), "section", { className: "card" });
  const header = add(chart.card, "header");
  add(header, "h2", { textContent: chart.metric });
  chart.note = add(header, "span", { className: "cut" });
  chart.plot = add(chart.card, "div", { className: "plot" });
  chart.inView = index < DRAWN_AT_ONCE;
  letTouchesScroll(chart.plot);
  new IntersectionObserver((entries) => {
    chart.inView = entries.at(-1).isIntersecting;
    if (chart.inView && chart.stale) draw(chart);
  }, { rootMargin: "300px" }).observe(chart.card);
  new ResizeObserver(() => {
    if (chart.plot.data && !chart.card.hidden) Plotly.Plots.resize(chart.plot);
  }).observe(chart.card);
});

function applyFilter() {
  const wanted = state.filter.trim().toLowerCase();
  for (const chart of data.charts) chart.card.hidden = !chart.metric.toLowerCase().includes(wanted);
  find("#no-charts").hidden = data.charts.some((chart) => !chart.card.hidden);
  find("#no-charts").textContent = data.charts.length
    ? `No metric matches “${state.filter.trim()}”. Clear the filter to see every chart.`
    : "No run has logged a metric yet.";
}

views.push((changes) => {
  applyFilter();
  if (["unticked", "opened", "log", "fullRange"].some((key) => key in changes)) redraw();
});
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
