// The page of a bulletin displays one revision. This tells the reader when there is a later one.

import { refreshPage } from "./console.js";

const form = document.getElementById("edit");
const getRevision = id => document.getElementById(id).dataset.revision;

function showState() {
  const isOutdated = getRevision("bulletin-records") !== getRevision("document");
  const isEdited = Boolean(form && "edited" in form.dataset);
  document.getElementById("outdated").hidden = !isOutdated;
  if (form) document.getElementById("conflict").hidden = !(isOutdated && isEdited);
  // An action applies to the stored revision, which would be neither the displayed one nor the form's.
  document.querySelectorAll("#bulletin-actions [data-dialog]").forEach(button => button.disabled = isOutdated || isEdited);
}

document.addEventListener("refreshed", showState);
document.addEventListener("input", showState);
// A region with an open dialog is not replaced, so it is refreshed when that closes. The poll reports a lost connection.
for (const type of ["refused", "close"]) document.addEventListener(type, () => refreshPage().catch(() => {}), true);
document.getElementById("overwrite")?.addEventListener("click", () => {
  form.elements.revision.value = getRevision("bulletin-records");
  form.requestSubmit();
});
