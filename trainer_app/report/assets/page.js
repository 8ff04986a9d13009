// The heading, the lists and the controls, and then the first drawing.

const MOST_LISTED_OPEN = 3;

// Fills a folded list with the rows for which `describe` returns some lines.
function fillList(selector, title, describe) {
  const list = find(selector);
  const described = rows.filter((row) => describe(row).length);
  const numLines = described.flatMap(describe).length;
  list.hidden = !numLines;
  list.open = numLines <= MOST_LISTED_OPEN;
  add(list, "summary", { textContent: `${title} (${numLines})` });
  const entries = add(list, "dl");
  for (const row of described) {
    add(entries, "dt", { textContent: row.label });
    for (const line of describe(row)) add(entries, "dd", { textContent: line });
  }
}

document.title = `${data.title} · report`;
find("#title").textContent = data.title;
find("#headline").textContent = data.headline;
fillList("#notes", "Notes on seeds", (row) => (row.notes ? [row.notes] : []));
fillList("#errors", "Errors", (row) => (row.error ? [row.error] : []));
fillList("#lost-nodes", "Lost nodes", (row) => row.lostNodes);
fillList("#resumes", "Resumes", (row) => row.resumes.map(
  ([step, layout, changed]) => `Step ${step.toLocaleString("en")}: ${resumeVerb(changed)} ${layout}`,
));
find("#left-out").hidden = !data.leftOut;
find("#left-out").textContent =
  `Metrics that lack some or all of their curves, to keep this page small: ${data.leftOut}. Report on fewer runs to see them.`;

const groups = rows.filter((row) => row.numSeeds);
find("#each-seed").parentNode.hidden = !groups.length;
find("#full-range").parentNode.hidden = !rows.some((row) => row.blewUp);
find("#filter").oninput = ({ target }) => update({ filter: target.value });
find("#log").onchange = ({ target }) => update({ log: target.checked });
find("#full-range").onchange = ({ target }) => update({ fullRange: target.checked });
find("#each-seed").onchange = ({ target }) => update({ opened: withRows([], groups, target.checked) });

views.push(() => {
  find("#filter").value = state.filter;
  find("#log").checked = state.log;
  find("#full-range").checked = state.fullRange;
  find("#each-seed").checked = groups.every(isOpen);
  find("#each-seed").indeterminate = !groups.every(isOpen) && groups.some(isOpen);
});
update(state);
