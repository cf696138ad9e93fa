// The page of sliders. At most one request is in flight, and of the changes made meanwhile only the latest is sent.

import { callApi, readForm } from "./console.js";

const POSITION_COUNT = 200;

const root = document.getElementById("tuning");
const form = document.getElementById("parameters");
const start = JSON.parse(root.dataset.start);
const texts = JSON.parse(root.dataset.texts);
const figures = [...root.querySelectorAll(".floods figure")];
const sliders = [...form.querySelectorAll(".slider")].map(createSlider);

let isRequesting = false;
let isOutdated = false;

function createSlider(element) {
  const [range, number] = element.querySelectorAll("input");
  const [transform, invert] = element.dataset.scale === "log" ? [Math.log, Math.exp] : [Number, Number];
  const low = transform(Number(element.dataset.low));
  const span = transform(Number(element.dataset.high)) - low;
  const showValue = () => {
    range.ariaValueText = number.value;
    element.classList.toggle("is-changed", number.valueAsNumber !== Number(number.defaultValue));
  };
  const moveRange = () => {
    range.value = POSITION_COUNT * (transform(number.valueAsNumber) - low) / span;
    showValue();
  };
  range.addEventListener("input", () => {
    number.value = Number(invert(low + span * range.valueAsNumber / POSITION_COUNT).toPrecision(4));
    showValue();
  });
  number.addEventListener("input", moveRange);
  moveRange();
  return { number, moveRange };
}

function formatPath(values) {
  return values.map((value, index) => {
    if (value === null) return "";
    return index && values[index - 1] !== null ? `L${index} ${-value}` : `M${index} ${-value}h0`;
  }).join("");
}

function showScores(row, result) {
  for (const cell of row.querySelectorAll("[data-item]")) {
    const { item } = cell.dataset;
    const { value, grade } = result.scores[item] ?? { grade: result.grade };
    const number = value == null ? "" : item === "nse" ? value.toFixed(2) : `${Math.round(100 * value)}%`;
    const label = Object.assign(document.createElement(number ? "small" : "span"), { textContent: texts[grade] });
    cell.replaceChildren(number, " ", label);
  }
}

function showResult(result) {
  showScores(document.getElementById("scores-tuned"), result);
  result.floods.forEach(({ simulated_m3s, peak_error, failed_items }, index) => {
    const figure = figures[index];
    const observed = start.floods[index].observed_m3s;
    const top = 1.05 * Math.max(1.25 * Math.max(...observed), ...simulated_m3s);
    figure.querySelector("svg").setAttribute("viewBox", `0 ${-top} ${observed.length - 1} ${top}`);
    figure.querySelector(".adjusted").setAttribute("d", formatPath(simulated_m3s));
    figure.classList.toggle("is-failed", failed_items.length > 0);
    const error = peak_error === null ? "" : `${peak_error > 0 ? "+" : ""}${Math.round(100 * peak_error)}% `;
    const outcome = failed_items.length ? `✗ ${failed_items.map(item => texts[item]).join(" · ")}` : `✓ ${texts.passed}`;
    figure.querySelector(".outcome").textContent = error + outcome;
  });
}

// While the values are invalid, the last result is dimmed, since it is of other values.
function showError(text) {
  document.getElementById("tuning-error").textContent = text;
  root.classList.toggle("is-invalid", Boolean(text));
}

async function requestResult() {
  isOutdated = true;
  if (isRequesting) return;
  isRequesting = true;
  root.classList.add("is-loading");
  while (isOutdated) {
    isOutdated = false;
    try {
      const invalid = sliders.find(({ number }) => !number.validity.valid)?.number;
      if (invalid) throw new Error(`${invalid.name.split(".")[1]}: ${invalid.validationMessage}`);
      const { station, parameters } = readForm(form);
      showResult(await callApi("POST", root.dataset.url, { station, parameters }));
      showError("");
    } catch (error) {
      showError(error.message);
    }
  }
  root.classList.remove("is-loading");
  isRequesting = false;
}

form.addEventListener("input", ({ target }) => target.closest(".slider") && requestResult());
document.getElementById("reset").addEventListener("click", () => {
  for (const { number, moveRange } of sliders) {
    number.value = number.defaultValue;
    moveRange();
  }
  requestResult();
});
figures.forEach((figure, index) => {
  figure.querySelector(".observed").setAttribute("d", formatPath(start.floods[index].observed_m3s));
  figure.querySelector(".earlier").setAttribute("d", formatPath(start.result.floods[index].simulated_m3s));
});
showScores(document.getElementById("scores-start"), start.result);
showResult(start.result);
