// The fields of the pages of schemes and level rules that console.js cannot read by itself.

function parseList(field) {
  const isNumeric = field.dataset.list === "number";
  const items = field.value.split(isNumeric ? /[,，、;；\s]/ : /[,，、;；\t]/).map(item => item.trim()).filter(Boolean);
  // An item that is no number stays text, so that the server refuses it.
  return items.map(item => isNumeric && Number.isFinite(Number(item)) ? Number(item) : item);
}

document.addEventListener("input", ({ target }) => {
  if (target.dataset.list) {
    const items = parseList(target);
    target.nextElementSibling.value = items.length ? JSON.stringify(items) : "";
  }
  if (target.matches("[data-column] select")) {
    target.closest("tr").querySelectorAll("input").forEach(field => field.disabled = !target.value);
  }
  // A fit uses the options of the last reading, so it must wait until the edited ones have been read.
  if (target.form?.id === "options") document.querySelector("#fit button")?.setAttribute("disabled", "");
});
