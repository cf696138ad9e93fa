// The forms of a station's pages, and its table of observations.

// A select[data-switch] enables the one fieldset[data-case] beside it that has its value.
function applySwitch(select) {
  for (const fieldset of select.closest("label").parentElement.querySelectorAll(":scope > [data-case]")) {
    fieldset.hidden = fieldset.disabled = fieldset.dataset.case !== select.value;
  }
}

const applySwitches = root => root.querySelectorAll("[data-switch]").forEach(applySwitch);

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-switch]")) applySwitch(target);
});

// A cell's series and time come from its headers, which keeps a table of many gauges small.
document.addEventListener("opening", ({ target: dialog, detail: button }) => {
  applySwitches(dialog);
  const cell = button.closest(".observed-values td");
  if (!cell) return;
  const column = cell.closest("table").rows[0].cells[cell.cellIndex];
  const row = cell.parentElement.cells[0];
  const fields = dialog.querySelector("form").elements;
  fields.series.value = column.dataset.series;
  fields.time.value = row.dataset.time;
  dialog.querySelector("[data-field=label]").textContent = `${column.textContent}, ${row.textContent}: ${button.textContent}`;
});

// The table is one tab stop, within which the arrow keys move.
document.addEventListener("keydown", event => {
  const table = event.target.closest?.(".observed-values")?.querySelector("table");
  const offsets = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!offsets || !table?.querySelector("button")) return;
  event.preventDefault();
  const cell = event.target.closest("td");
  const next = cell ? table.rows[cell.parentElement.rowIndex + offsets[0]]?.cells[cell.cellIndex + offsets[1]] : table;
  next?.querySelector("button")?.focus();
});

applySwitches(document);
addEventListener("pageshow", () => applySwitches(document));  // the browser may have restored a select
