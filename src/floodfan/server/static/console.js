// The behaviour that all pages share. Pages are rendered by the server, and change data only through /api.
//
//   form[data-api]         sends its fields as JSON, or as multipart if it has a file input. A name such as
//                          rain.0.total_mm nests, an empty field is omitted, and one with data-json is parsed.
//                          data-method is the verb. data-then is the page to open next, in which {key} is a value
//                          of the response; without it, the page is refreshed. data-keep keeps the fields' values.
//   [data-live][id]        is replaced when the workspace changes, unless a form in it has been edited.
//   [data-pending]         makes the page poll faster while it is present.
//   [data-dialog]          opens that dialog. data-fill, a JSON object, sets its fields and its [data-field] texts,
//                          and data-url its form's data-api.

const POLL_INTERVAL_MS = 5000;
const PENDING_POLL_INTERVAL_MS = 500;
const MAX_PAGE_AGE_MS = 30000;  // forecasts age without any change in the workspace
const POLL_TIMEOUT_MS = 15000;

let revision = null;
let refreshedAt = Date.now();
let contactedAt = Date.now();
let refreshCount = 0;
let pollTimer;

export class ApiError extends Error {
  constructor({ message, code, field }) {
    super(message);
    this.code = code;
    this.field = field;
  }
}

export async function callApi(method, url, body) {
  const isJson = body !== undefined && !(body instanceof FormData);
  const headers = isJson ? { "Content-Type": "application/json" } : {};
  const networkError = () => new ApiError({ message: document.body.dataset.networkError });
  const language = new URLSearchParams(location.search).get("lang");
  if (language) (url = new URL(url, location.href)).searchParams.set("lang", language);
  const response = await fetch(url, { method, headers, body: isJson ? JSON.stringify(body) : body }).catch(() => {
    throw networkError();
  });
  const content = await response.json().catch(() => null);
  if (!response.ok) throw content?.message ? new ApiError(content) : networkError();
  return content;
}

export function readForm(form, submitter) {
  if (form.querySelector("input[type=file]")) return new FormData(form, submitter);
  const values = {};
  for (const field of form.elements) {
    const isUnselected = (field.type === "radio" && !field.checked) || (field.type === "submit" && field !== submitter);
    if (!field.name || field.matches(":disabled") || isUnselected || field.value === "") continue;
    const keys = field.name.split(".");
    let parent = values;
    keys.slice(0, -1).forEach((key, index) => parent = parent[key] ??= /^\d+$/.test(keys[index + 1]) ? [] : {});
    parent[keys.at(-1)] = readField(field);
  }
  return JSON.parse(JSON.stringify(values), (_, value) => Array.isArray(value) ? value.filter(item => item !== null) : value);
}

function readField(field) {
  if (field.type === "checkbox") return field.checked;
  if ("json" in field.dataset) return JSON.parse(field.value);
  return ["number", "range"].includes(field.type) ? field.valueAsNumber : field.value;
}

export function showFormError(form, error) {
  form.querySelector(".form-error").textContent = error?.message ?? "";
  form.querySelectorAll("[aria-invalid]").forEach(field => field.removeAttribute("aria-invalid"));
  const field = error?.field && form.elements.namedItem(error.field);
  if (field instanceof Element) {
    field.setAttribute("aria-invalid", "true");
    field.focus();
  }
}

async function submitForm(form, submitter) {
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  showFormError(form, null);
  try {
    const body = readForm(form, submitter);
    const method = form.dataset.method || "POST";
    const content = await callApi(method, form.dataset.api, method === "DELETE" ? undefined : body);
    delete form.dataset.edited;
    if (form.dataset.then) {
      location.assign(form.dataset.then.replace(/\{(\w+)\}/g, (_, key) => encodeURIComponent(content[key])));
      return;
    }
    form.closest("dialog")?.close();
    if (!("keep" in form.dataset)) form.reset();
    form.dispatchEvent(new CustomEvent("submitted", { bubbles: true, detail: content }));
    await refreshPage().catch(() => showConnection(false));
    schedulePoll();
  } catch (error) {
    showFormError(form, error);
    form.dispatchEvent(new CustomEvent("refused", { bubbles: true, detail: error }));
  } finally {
    form.ariaBusy = null;
  }
}

export async function refreshPage() {
  const count = ++refreshCount;
  const response = await fetch(location.href, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
  if (!response.ok || response.redirected) throw new Error(`status=${response.status}`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (count !== refreshCount) return;  // a later request has been made, whose page is newer
  for (const region of document.querySelectorAll("[data-live][id]")) {
    const replacement = page.getElementById(region.id);
    if (replacement && !region.querySelector("[data-edited], dialog[open]")) replaceRegion(region, replacement);
  }
  document.title = page.title;
  refreshedAt = Date.now();
  document.dispatchEvent(new Event("refreshed"));
}

// Keeps the focus, the open details and the scroll positions.
function replaceRegion(region, replacement) {
  const html = replacement.outerHTML;
  if (html === region.renderedHtml) return;
  const focusable = "a, button, input, select, textarea, summary, [tabindex]";
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  const focusIndex = [...region.querySelectorAll(focusable)].indexOf(focused);
  const openStates = [...region.querySelectorAll("details")].map(details => details.open);
  const positions = [...region.querySelectorAll(".scroll")].map(box => [box.scrollLeft, box.scrollTop]);
  region.replaceWith(replacement);
  replacement.renderedHtml = html;
  replacement.querySelectorAll("details").forEach((details, index) => details.open = openStates[index] ?? details.open);
  replacement.querySelectorAll(".scroll").forEach((box, index) => box.scrollTo(...positions[index] ?? [0, 0]));
  if (focused) {
    const successor = focused.id ? document.getElementById(focused.id) : replacement.querySelectorAll(focusable)[focusIndex];
    successor?.focus({ preventScroll: true });
  }
}

function showConnection(isConnected) {
  const banner = document.getElementById("offline");
  if (isConnected) contactedAt = Date.now();
  banner.querySelector("time").textContent = new Date(contactedAt).toLocaleString(document.documentElement.lang);
  banner.hidden = isConnected;
  document.body.classList.toggle("is-offline", !isConnected);
}

async function pollRevision() {
  try {
    const response = await fetch(document.body.dataset.revisionUrl, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
    // The session has ended, and a reload shows the sign-in page. It would discard what has been typed.
    if (response.status === 401 && !document.querySelector("[data-edited]")) return location.reload();
    if (!response.ok) throw new Error(`status=${response.status}`);
    const latest = await response.text();
    if (latest !== revision || Date.now() - refreshedAt > MAX_PAGE_AGE_MS) await refreshPage();
    revision = latest;
    showConnection(true);
  } catch {
    showConnection(false);
  }
  schedulePoll();
}

function schedulePoll() {
  clearTimeout(pollTimer);
  if (!document.body.dataset.revisionUrl) return;
  pollTimer = setTimeout(pollRevision, document.querySelector("[data-pending]") ? PENDING_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
}

function openDialog(button) {
  const dialog = document.getElementById(button.dataset.dialog);
  const form = dialog.querySelector("form");
  form.reset();
  showFormError(form, null);
  if (button.dataset.url) form.dataset.api = button.dataset.url;
  for (const [name, value] of Object.entries(JSON.parse(button.dataset.fill ?? "{}"))) {
    const field = form.elements.namedItem(name);
    if (field) field.value = value ?? "";
    dialog.querySelectorAll(`[data-field="${name}"]`).forEach(element => element.textContent = value);
  }
  dialog.dispatchEvent(new CustomEvent("opening", { bubbles: true, detail: button }));
  dialog.showModal();
}

function showReadout(plot, selectIndex) {
  plot.readouts ??= JSON.parse(plot.dataset.readouts);
  plot.readoutIndex = Math.min(Math.max(selectIndex(plot.readouts), 0), plot.readouts.length - 1);
  const [percent, text] = plot.readouts[plot.readoutIndex];
  const cursor = plot.querySelector(".cursor");
  cursor.hidden = false;
  cursor.style.left = `${percent}%`;
  plot.closest("figure").querySelector("output").textContent = text;
}

document.addEventListener("submit", event => {
  if (!event.target.dataset.api) return;
  event.preventDefault();
  submitForm(event.target, event.submitter);
});
document.addEventListener("input", ({ target }) => {
  if (target.form?.dataset.api) target.form.dataset.edited = "";
});
document.addEventListener("close", ({ target }) => target.querySelector("form")?.removeAttribute("data-edited"), true);
document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  if (button.dataset.dialog) openDialog(button);
  if ("close" in button.dataset) button.closest("dialog").close();
  if ("print" in button.dataset) print();
  if (button.dataset.language) {
    document.cookie = `floodfan_language=${button.dataset.language}; path=/; max-age=31536000; samesite=strict`;
    const url = new URL(location.href);
    url.searchParams.delete("lang");
    history.replaceState(null, "", url);
    location.reload();
  }
});
document.addEventListener("pointermove", ({ target, clientX }) => {
  const plot = target.closest?.("[data-readouts]");
  if (!plot) return;
  const { left, width } = plot.getBoundingClientRect();
  const measureDistance = ([percent]) => Math.abs(percent - 100 * (clientX - left) / width);
  showReadout(plot, readouts => readouts.indexOf(readouts.reduce((a, b) => measureDistance(a) <= measureDistance(b) ? a : b)));
});
document.addEventListener("keydown", event => {
  const plot = event.target.closest?.("[data-readouts]");
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!plot || !step) return;
  event.preventDefault();
  showReadout(plot, readouts => (plot.readoutIndex ?? readouts.length >> 1) + step);
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && document.body.dataset.revisionUrl) pollRevision();
});
schedulePoll();
