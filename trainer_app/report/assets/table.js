// The table: a line for each row, with those of a row's seeds folded away beneath it.

function tick(changedRows, ticked) {
  update({ unticked: withRows(state.unticked, changedRows, !ticked) });
}

function fillCell(cell, column, row) {
  const text = column.texts[row.index];
  if (column.kind === "status") {
    for (const part of text.split(", ")) {
      add(cell, "span", { className: `badge ${part.split(" ").at(-1)}`, textContent: part });
    }
  } else if (column.kind === "count" && row.numSeeds) {
    row.opener = add(cell, "button", { textContent: text, title: "Show or hide each seed" });
    row.opener.onclick = () => update({ opened: withRows(state.opened, [row], !isOpen(row)) });
  } else if (column.kind === "count" && row.group) {
    cell.textContent = row.isRepeat ? "repeat" : "";
  } else if (column.kind === "label" || column.kind === "setting") {
    add(cell, "div", { textContent: text });
  } else {
    cell.textContent = text;
  }
}

for (const row of rows) {
  row.line = add(find("tbody"), "tr", { className: row.group ? "seed" : "" });
  row.line.onmouseenter = () => highlight(row);
  row.line.onmouseleave = () => highlight(null);
  row.box = add(add(row.line, "td"), "input", { type: "checkbox", autocomplete: "off", ariaLabel: `Show ${row.label}` });
  row.box.style.accentColor = row.color;
  row.box.onchange = () => tick([row, ...row.seeds], row.box.checked);
  for (const column of data.columns) {
    const cell = add(row.line, "td", { className: column.kind });
    cell.classList.toggle("numeric", column.numeric);
    fillCell(cell, column, row);
  }
}

const allBox = add(add(find("thead tr"), "th"), "input", { type: "checkbox", autocomplete: "off", ariaLabel: "Show all runs" });
allBox.onchange = () => tick(rows, allBox.checked);
for (const column of data.columns) {
  column.id = `${column.kind} ${column.title}`;
  column.header = add(find("thead tr"), "th", { className: column.numeric ? "numeric" : "" });
  add(column.header, "button", { textContent: column.title });
  column.header.onclick = () => {
    const sign = column.header.ariaSort === "ascending" ? -1 : 1;
    update({ sort: { id: column.id, sign } });
  };
}

function compareCells(a, b, sign) {
  if (a === null || b === null) return (a === null) - (b === null);
  if (typeof a !== typeof b) return typeof a === "number" ? -sign : sign;
  return sign * (typeof a === "number" ? a - b : a.localeCompare(b, "en", { numeric: true }));
}

// Seeds stay beneath their row.
function sortTable() {
  const column = data.columns.find(({ id }) => id === state.sort?.id);
  if (!column) return;
  const { sign } = state.sort;
  for (const { header } of data.columns) header.ariaSort = null;
  column.header.ariaSort = sign > 0 ? "ascending" : "descending";
  const sorted = (some) => [...some].sort((a, b) => compareCells(column.order[a.index], column.order[b.index], sign));
  const order = sorted(rankedRows).flatMap((row) => [row, ...sorted(row.seeds)]);
  find("tbody").append(...order.map((row) => row.line));
}

views.push((changes) => {
  for (const row of rows) {
    row.box.checked = isTicked(row);
    row.line.classList.toggle("off", !isTicked(row));
    row.line.hidden = !isListed(row);
    if (row.opener) row.opener.ariaExpanded = isOpen(row);
  }
  allBox.checked = rows.every(isTicked);
  allBox.indeterminate = !allBox.checked && rows.some(isTicked);
  if ("sort" in changes) sortTable();
});
