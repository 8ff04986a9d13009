// Turns a chart's curves into Plotly's traces, and chooses the range of its vertical axis.

const FEW_POINTS = 30; // A curve with fewer shows each of them.
const FLATTENING = 3; // The axis leaves values out if they would make it this many times as long.
const LINE_LENGTH = 40; // Of a name in a tooltip or a legend.

function decode(text, Type) {
  return new Type(Uint8Array.from(atob(text), (char) => char.charCodeAt(0)).buffer);
}

// Returns a chart's curves by row. A mean has the standard deviation and the number of seeds at each step.
function decodeCurves(chart) {
  return new Map(chart.curves.map(([index, steps, values, stds, counts]) => [rows[index], {
    row: rows[index],
    x: decode(steps, Uint32Array),
    y: decode(values, Float32Array),
    stds: stds && decode(stds, Float32Array),
    counts: counts && decode(counts, Uint32Array),
  }]));
}

function wrapped(text) {
  const lines = text.match(new RegExp(`.{1,${LINE_LENGTH}}`, "gu")) ?? [];
  return lines.map(literal).join("<br>");
}

const shortNumber = (value) => Number(value.toPrecision(5)).toString();
const canPlot = (value) => Number.isFinite(value) && (!state.log || value > 0);
const onAxis = (value) => (state.log ? Math.log10(value) : value);

// The vertical axis

// Returns the lowest and the highest value that some curves and their bands have between two limits, or null.
function extent(curves, from = -Infinity, to = Infinity) {
  let low = Infinity;
  let high = -Infinity;
  function include(value) {
    if (!canPlot(value) || value < from || value > to) return;
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  for (const { y, stds } of curves) {
    y.forEach(include);
    stds?.forEach((std, i) => {
      include(y[i] - std);
      include(y[i] + std);
    });
  }
  return low <= high ? [low, high] : null;
}

// Returns the range that matters: that of the runs that did not blow up, or else a loss's fall from its start.
function calmExtent(chart, curves) {
  const calm = extent(curves.filter(({ row }) => !row.blewUp));
  if (calm || !chart.isLoss) return calm;
  const lowestStart = Math.min(...curves.map(({ y }) => y.find(canPlot) ?? Infinity));
  return extent(curves, -Infinity, lowestStart);
}

// Returns the lowest and the highest value to show, and whether that leaves values out.
function verticalRange(chart, curves) {
  const full = extent(curves) ?? [1, 1];
  const whole = { low: full[0], high: full[1], isCut: false };
  const calm = calmExtent(chart, curves);
  if (state.fullRange || !calm) return whole;

  const room = calm[1] - calm[0] || Math.abs(calm[1]);
  const floor = calm[0] - Math.max(room, Math.abs(calm[0]));
  const ceiling = chart.higherIsBetter ? Infinity : calm[1] + room;
  const [low, high] = extent(curves, floor, ceiling);
  const top = high > low ? high : low + room;
  if (room === 0 || onAxis(full[1]) - onAxis(full[0]) <= FLATTENING * (onAxis(top) - onAxis(low))) return whole;
  return { low, high: top, isCut: true, full };
}

// Returns Plotly's options that make a range, with a margin, the one that a double click returns to.
function autorangeOptions({ low, high, isCut }) {
  if (!isCut) return {};
  const [bottom, top] = [low, high].map(onAxis);
  const margin = (top - bottom) * 0.06;
  return { minallowed: bottom - margin, maxallowed: top + margin };
}

// Lines and bands

function lineTrace({ row, x, y }) {
  return {
    type: "scatter", meta: row.index, name: wrapped(row.label), x, y,
    mode: x.length < FEW_POINTS ? "lines+markers" : "lines",
    line: { color: row.color, width: row.group ? 0.8 : 1.6 },
    marker: { size: row.group ? 3 : 4, color: row.color },
    showlegend: !row.group || row.color !== row.group.color || !isDrawn(row.group),
    legendrank: row.index,
    hovertemplate: "%{fullData.name}<br>step %{x:,d}: <b>%{y:.5~g}</b><extra></extra>",
  };
}

// A mean is solid where every seed has a value, and dotted where it is the mean of fewer.
function meanTraces(curve) {
  const { row, y, stds, counts } = curve;
  const total = row.seeds.filter((seed) => !seed.isRepeat).length;
  const isPartial = (i) => counts[i] < total;
  const describe = (count, i) => `${count > 1 ? ` ± ${Number(stds[i].toPrecision(2))}` : ""} (${count} of ${total} seeds)`;
  const mean = {
    ...lineTrace(curve),
    text: Array.from(counts, describe),
    hovertemplate: "%{fullData.name}<br>step %{x:,d}: <b>%{y:.5~g}</b>%{text}<extra></extra>",
  };
  const solid = { ...mean, y: y.map((value, i) => (isPartial(i) ? NaN : value)), line: { ...mean.line, width: 2 } };
  if (!counts.some((count) => count < total)) return [solid];
  const dotted = {
    ...mean,
    y: y.map((value, i) => ([i - 1, i, i + 1].some(isPartial) ? value : NaN)),
    line: { ...solid.line, dash: "dot" },
    showlegend: false,
  };
  return [dotted, solid];
}

// One standard deviation to each side of the mean, as an outline that goes along the top and back along the bottom.
function bandTrace({ row, x, y, stds, counts }, range) {
  const points = [...y.keys()].filter((i) => counts[i] > 1 && Number.isFinite(y[i] + stds[i]));
  const back = [...points].reverse();
  const bottom = (i) => (canPlot(y[i] - stds[i]) ? y[i] - stds[i] : range.low);
  return {
    type: "scatter", meta: row.index, mode: "lines", hoverinfo: "skip", showlegend: false,
    x: [...points, ...back].map((i) => x[i]),
    y: [...points.map((i) => y[i] + stds[i]), ...back.map(bottom)],
    fill: "toself",
    fillcolor: row.color,
    line: { width: 0 },
    opacity: 0.18,
  };
}

// Marks

// The height of a curve at a step: between its finite neighbours, or level with the only one.
function heightAt({ x, y }, step) {
  const before = y.findLastIndex((value, i) => x[i] <= step && Number.isFinite(value));
  const after = y.findIndex((value, i) => x[i] > step && Number.isFinite(value));
  if (before < 0 || after < 0) return y[Math.max(before, after)];
  return y[before] + ((y[after] - y[before]) * (step - x[before])) / (x[after] - x[before]);
}

const resumeVerb = (changed) => (changed ? "changed to" : "resumed on");

// Returns what happened to one run, as far as it concerns a chart. The run may have no curve there.
function runEvents(chart, run, curve) {
  const events = [];
  if (curve) {
    for (const [step, layout, changed] of run.resumes) {
      const value = heightAt(curve, step);
      const detail = `${resumeVerb(changed)}<br>${literal(layout)}`;
      events.push({ step, value, symbol: changed ? "diamond" : "circle", detail });
    }
    curve.y.forEach((value, i) => {
      const isFirst = !Number.isFinite(value) && (i === 0 || Number.isFinite(curve.y[i - 1]));
      if (isFirst) events.push({ step: curve.x[i], symbol: "x", detail: String(value) });
    });
  }
  const isMarked = events.some(({ step, symbol }) => symbol === "x" && step === run.divergedAt);
  if (run.divergedAt !== null && !isMarked && (curve || chart.isLoss)) {
    events.push({ step: run.divergedAt, symbol: "x", detail: "diverged: the loss is not finite" });
  }
  return events;
}

// Returns the marks of all runs. A seed's marks lie on the mean while its own curve is not drawn.
// A mark that has no height, or one outside the range, lies at the edge.
function chartMarks(chart, curves, range) {
  const marks = [];
  for (const run of rows.filter((row) => !row.numSeeds && isTicked(row))) {
    const row = isListed(run) ? run : run.group;
    if (!isDrawn(row) || (run.isRepeat && row !== run)) continue;
    for (const { step, value, symbol, detail } of runEvents(chart, run, curves.get(run))) {
      const height = curves.has(row) ? heightAt(curves.get(row), step) : undefined;
      const y = Math.min(Math.max(height ?? range.high, range.low), range.high);
      const reading = value === undefined ? "" : ` <b>${shortNumber(value)}</b>`;
      const lines = [wrapped(run.label), `step ${step.toLocaleString("en")}:${reading} ${detail}`];
      marks.push({ row, step, y, symbol, text: lines.join("<br>") });
    }
  }
  return marks;
}

function marksTrace(marks) {
  return {
    type: "scatter", mode: "markers", showlegend: false, cliponaxis: false,
    x: marks.map((mark) => mark.step),
    y: marks.map((mark) => mark.y),
    text: marks.map((mark) => mark.text),
    marker: {
      symbol: marks.map((mark) => mark.symbol),
      color: marks.map((mark) => mark.row.color),
      size: 10,
      line: { width: 1, color: theme("--text") },
    },
    hovertemplate: "%{text}<extra></extra>",
  };
}

// Returns a chart's traces, its marks and its range. What comes last lies on top: the best row, then the marks.
function figure(chart) {
  const curves = decodeCurves(chart);
  const drawn = [...curves.values()].filter(({ row }) => isDrawn(row)).reverse();
  const range = verticalRange(chart, drawn);
  const marks = chartMarks(chart, curves, range);
  const bands = drawn.filter((curve) => curve.stds).map((curve) => bandTrace(curve, range));
  const lines = drawn.flatMap((curve) => (curve.stds ? meanTraces(curve) : [lineTrace(curve)]));
  return { traces: [...bands, ...lines, marksTrace(marks)], marks, range };
}
