// The page's data, and what the reader has chosen. Names reach the page only as textContent, or through `literal`.

const data = JSON.parse(document.getElementById("data").textContent);
const PALETTE = [
  "#2563eb", "#ea580c", "#16a34a", "#db2777", "#7c3aed", "#0891b2", "#ca8a04", "#dc2626", "#64748b", "#84cc16",
];

const find = (selector) => document.querySelector(selector);
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// A row is one run, or the mean of the `seeds` that follow it, whose `group` it is.
const rows = data.rows;
rows.forEach((row, index) => {
  row.index = index;
  row.seeds = rows.slice(index + 1, index + 1 + row.numSeeds);
  for (const seed of row.seeds) seed.group = row;
});
const rankedRows = rows.filter((row) => !row.group);

// Seeds have the color of their row, unless there is no other row to tell it from.
(rankedRows.length > 1 ? rankedRows : rows).forEach((row, place) => {
  const color = PALETTE[place] ?? `hsl(${Math.round(place * 137.5) % 360}, 55%, 58%)`;
  for (const each of [row, ...row.seeds]) each.color = color;
});

// The table, the controls and the charts are all drawn from this. It is kept in the browser's history, so Back and
// a reload restore it. It names rows and columns by their text, which outlasts a report that is written again.
const state = { unticked: [], opened: [], sort: null, filter: "", log: false, fullRange: false, ...history.state };
const views = [];

function update(changes) {
  Object.assign(state, changes);
  for (const render of views) render(changes);
  history.replaceState(state, "");
}

// Returns a list of labels with those of some rows put in, or taken out.
function withRows(labels, changedRows, included) {
  const changed = changedRows.map((row) => row.label);
  const others = labels.filter((label) => !changed.includes(label));
  return included ? [...others, ...changed] : others;
}

const isTicked = (row) => !state.unticked.includes(row.label);
const isOpen = (row) => state.opened.includes(row.label);
const isListed = (row) => !row.group || isOpen(row.group);
const isDrawn = (row) => isTicked(row) && isListed(row);
