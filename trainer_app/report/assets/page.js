// Builds the table and the charts from #data. Names reach the page only as textContent, or through `literal`.
"use strict";
(() => {
  const data = JSON.parse(document.getElementById("data").textContent);
  const PALETTE = [
    "#2563eb", "#ea580c", "#16a34a", "#db2777", "#7c3aed", "#0891b2", "#ca8a04", "#dc2626", "#64748b", "#84cc16",
  ];
  const DRAWN_AT_ONCE = 4; // The other charts are drawn as they scroll into view.
  const find = (selector) => document.querySelector(selector);
  const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  const color = (run) => PALETTE[run] ?? `hsl(${Math.round(run * 137.5) % 360}, 55%, 58%)`;
  const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  const shown = data.runs.map(() => true);

  function add(parent, tag, properties = {}) {
    return parent.appendChild(Object.assign(document.createElement(tag), properties));
  }

  // The table

  const rows = data.runs.map((run, index) => {
    const row = add(find("tbody"), "tr");
    const box = add(add(row, "td"), "input", { type: "checkbox", checked: true, ariaLabel: `Show ${run.label}` });
    box.style.accentColor = color(index);
    box.onchange = () => setShown([index], box.checked);
    row.onmouseenter = () => highlight(index);
    row.onmouseleave = () => highlight(null);
    for (const column of data.columns) {
      const text = column.texts[index];
      const cell = add(row, "td", { className: column.kind, title: text });
      cell.classList.toggle("numeric", column.numeric);
      if (column.kind === "status") add(cell, "span", { className: `badge ${text}`, textContent: text });
      else cell.textContent = text;
    }
    return row;
  });

  const all = add(add(find("thead tr"), "th"), "input", { type: "checkbox", checked: true, ariaLabel: "Show all runs" });
  all.onchange = () => setShown([...shown.keys()], all.checked);
  for (const column of data.columns) {
    const header = add(find("thead tr"), "th", { className: column.numeric ? "numeric" : "" });
    add(header, "button", { textContent: column.title });
    header.onclick = () => sortBy(column, header);
  }

  function sortBy(column, header) {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentNode.children) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const compare = (a, b) => {
      if (a === null || b === null) return (a === null) - (b === null);
      if (typeof a !== typeof b) return typeof a === "number" ? -sign : sign;
      return sign * (typeof a === "number" ? a - b : a.localeCompare(b, "en", { numeric: true }));
    };
    const order = [...rows.keys()].sort((a, b) => compare(column.order[a], column.order[b]));
    find("tbody").append(...order.map((index) => rows[index]));
  }

  function setShown(indices, on) {
    for (const index of indices) {
      shown[index] = rows[index].querySelector("input").checked = on;
      rows[index].classList.toggle("off", !on);
    }
    all.checked = shown.every(Boolean);
    all.indeterminate = !all.checked && shown.some(Boolean);
    redraw();
  }

  // The charts

  function decode(text, Type) {
    return new Type(Uint8Array.from(atob(text), (char) => char.charCodeAt(0)).buffer);
  }

  // The height of a curve at a step: between its finite neighbours, or level with the only one.
  function heightAt(x, y, step) {
    const before = y.findLastIndex((value, i) => x[i] <= step && Number.isFinite(value));
    const after = y.findIndex((value, i) => x[i] > step && Number.isFinite(value));
    if (before < 0 || after < 0) return y[Math.max(before, after)] ?? 0;
    return y[before] + ((y[after] - y[before]) * (step - x[before])) / (x[after] - x[before]);
  }

  function traces([run, steps, values]) {
    const x = decode(steps, Uint32Array);
    const y = decode(values, Float32Array);
    const common = { type: "scatter", name: literal(data.runs[run].label), customRun: run };
    const line = {
      ...common, x, y,
      mode: x.length < 30 ? "lines+markers" : "lines",
      line: { color: color(run), width: 1.6 },
      marker: { size: 4 },
      hovertemplate: "%{fullData.name}<br>step %{x:,d}: <b>%{y:.5~g}</b><extra></extra>",
    };
    const marks = data.runs[run].resumes.map(([step, layout, changed]) => ({
      step, symbol: changed ? "diamond" : "circle", text: `${changed ? "changed to" : "resumed on"} ${layout}`,
    }));
    y.forEach((value, i) => {
      const first = !Number.isFinite(value) && (i === 0 || Number.isFinite(y[i - 1]));
      if (first) marks.push({ step: x[i], symbol: "x", text: String(value) });
    });
    if (!marks.length) return [line];
    return [line, {
      ...common,
      mode: "markers",
      x: marks.map((mark) => mark.step),
      y: marks.map((mark) => heightAt(x, y, mark.step)),
      text: marks.map((mark) => literal(mark.text)),
      marker: {
        symbol: marks.map((mark) => mark.symbol), size: 9, color: color(run), line: { width: 1, color: theme("--text") },
      },
      hovertemplate: "%{fullData.name}<br>step %{x:,d}: %{text}<extra></extra>",
    }];
  }

  function draw(chart) {
    chart.stale = false;
    const axis = { gridcolor: theme("--line"), zeroline: false, automargin: true };
    const scale = find("#log").checked ? "log" : "linear";
    // What is drawn last lies on top: the best run's line, then all the marks.
    const pairs = chart.curves.filter(([run]) => shown[run]).reverse().map(traces);
    Plotly.react(chart.plot, [...pairs.map(([line]) => line), ...pairs.flatMap(([, ...marks]) => marks)], {
      margin: { l: 52, r: 14, t: 22, b: 40 },
      paper_bgcolor: theme("--card"),
      plot_bgcolor: theme("--card"),
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: theme("--muted") },
      xaxis: { ...axis, title: { text: "step", standoff: 4 }, uirevision: true },
      yaxis: { ...axis, type: scale, uirevision: scale },
      showlegend: false,
      hovermode: "closest",
    }, { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]] });
  }

  function redraw() {
    for (const chart of data.charts) {
      chart.stale = true;
      if (chart.inView) draw(chart);
    }
  }

  // Dims the SVG groups directly: Plotly.restyle would draw every curve again.
  function highlight(run) {
    for (const { plot } of data.charts.filter((chart) => chart.inView)) {
      for (const group of plot.querySelectorAll(".scatterlayer .trace")) {
        const own = plot.data[group.__data__[0].trace.index].customRun;
        group.style.opacity = run === null || !shown[run] || own === run ? 1 : 0.12;
      }
    }
  }

  data.charts.forEach((chart, index) => {
    chart.card = add(find("#charts"), "section", { className: "card" });
    add(chart.card, "h2", { textContent: chart.metric });
    chart.plot = add(chart.card, "div", { className: "plot" });
    chart.inView = index < DRAWN_AT_ONCE;
    new IntersectionObserver((entries) => {
      chart.inView = entries.at(-1).isIntersecting;
      if (chart.inView && chart.stale) draw(chart);
    }, { rootMargin: "300px" }).observe(chart.card);
    new ResizeObserver(() => {
      if (chart.plot.data && !chart.card.hidden) Plotly.Plots.resize(chart.plot);
    }).observe(chart.card);
  });

  find("#log").onchange = matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
  find("#filter").oninput = ({ target }) => {
    for (const chart of data.charts) chart.card.hidden = !chart.metric.toLowerCase().includes(target.value.toLowerCase());
  };

  // The rest of the page

  document.title = `${data.title} · report`;
  find("#title").textContent = data.title;
  find("#headline").textContent = data.headline;
  const troubled = data.runs.filter((run) => run.error);
  find("#errors").hidden = !troubled.length;
  find("#errors").open = troubled.length <= 3;
  find("#errors summary").textContent = `Errors (${troubled.length})`;
  for (const run of troubled) {
    add(find("#errors dl"), "dt", { textContent: run.label });
    add(find("#errors dl"), "dd", { textContent: run.error });
  }
  find("#left-out").hidden = !data.leftOut;
  find("#left-out").textContent =
    `Metrics that lack some or all of their curves, to keep this page small: ${data.leftOut}. Report on fewer runs to see them.`;
  redraw();
})();
