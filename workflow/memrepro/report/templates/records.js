// A click on a number opens its record in a modal dialog. Each view pushes a history entry, so Back
// returns to the number.
const records = JSON.parse(document.getElementById("records").textContent);
const dialog = document.querySelector("dialog");
const [title, view] = [dialog.querySelector("h2"), dialog.querySelector("div")];

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function flattenFields(value, path = "") {
  if (value === null || typeof value !== "object") return [[path, value]];
  return Object.entries(value).flatMap(([name, child]) => flattenFields(child, path ? `${path}.${name}` : name));
}

function selectFields(path, field) {
  return flattenFields(records[path].fields).filter(([name]) => name === field || name.startsWith(`${field}.`));
}

const formatValue = (value) => Number.isInteger(value) ? value.toLocaleString("en") : String(value);
const createRow = (name, value, className = "") =>
  createElement("tr", { className }, createElement("th", { scope: "row" }, name), createElement("td", {}, value));

// `sources` all name one record. `operands` are values that only its file has.
function renderRecord(sources, operands) {
  const [[path]] = sources;
  const { fields, sha256, isReference } = records[path];
  const selected = new Map(sources.flatMap(([, field]) => selectFields(path, field)));
  const others = flattenFields(fields).filter(([name]) => !selected.has(name));
  const nodes = [createElement("table", {},
    ...[...operands, ...selected].map(([name, value]) => createRow(name, formatValue(value), "highlighted")),
    ...others.map(([name, value]) => createRow(name, formatValue(value))))];
  if (isReference) {
    nodes.unshift(createElement("p", { className: "warning" }, "This is someone else's measurement."));
  } else if (sha256) {
    const file = hasRunFiles ? createElement("a", { href: encodeURI(path) }, "The record file") : "The record file, in the run's directory,";
    nodes.push(createElement("p", {}, file, ` also has the time series and every module. Its SHA-256 is ${sha256}.`));
  }
  return nodes;
}

function renderSourceList(sources) {
  return [createElement("table", {}, ...sources.map(([path, field]) => {
    const link = createElement("a", { href: `#${encodeURI(path)}` }, path.replace(/(?<=^|\/)scenarios\/|\.json$/g, ""));
    link.dataset.sources = JSON.stringify([[path, field]]);
    return createRow(link, selectFields(path, field).map(([name, value]) => `${name}: ${formatValue(value)}`).join("\n"));
  }))];
}

const isOneRecord = (sources) => sources.every(([path]) => path === sources[0][0]);

function renderDialog() {
  const hashPath = decodeURIComponent(location.hash.slice(1));
  const sources = history.state?.sources ?? (Object.hasOwn(records, hashPath) ? [[hashPath, ""]] : null);
  if (!sources) return dialog.close();
  const derivation = history.state?.derivation;
  title.textContent = isOneRecord(sources) ? sources[0][0] : `From ${sources.length} values in the records`;
  view.replaceChildren(...(isOneRecord(sources) ? renderRecord(sources, derivation?.operands ?? []) : renderSourceList(sources)));
  if (derivation) view.prepend(createElement("p", { className: "derivation" }, derivation.text));
  if (!dialog.open) dialog.showModal();
  dialog.querySelector("button").focus();
  dialog.scrollTop = 0;
}

function closeDialog(event) {
  event.preventDefault();
  if (history.state?.depth) return history.go(-history.state.depth);
  history.replaceState(null, "", "#"); // the page was opened on this record
  renderDialog();
}

addEventListener("click", (event) => {
  const link = event.target.closest("a[data-sources]");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  link.focus({ preventScroll: true }); // closing the dialog restores the focus to it
  const sources = JSON.parse(link.dataset.sources);
  const derivation = JSON.parse(link.dataset.derivation ?? "null");
  const fragment = isOneRecord(sources) ? `#${encodeURI(sources[0][0])}` : "#sources";
  history.pushState({ sources, derivation, depth: (history.state?.depth ?? 0) + 1 }, "", fragment);
  renderDialog();
});
dialog.addEventListener("cancel", closeDialog);
dialog.querySelector("button").addEventListener("click", closeDialog);
addEventListener("popstate", renderDialog);

// A page cannot fetch a local file, but it can load an image. If that fails, the page was copied without
// the run's files, and no link may lead to them.
let hasRunFiles = false;
const probe = createElement("img", { src: document.body.dataset.figure ?? "" });
probe.addEventListener("load", () => {
  hasRunFiles = true;
  if (dialog.open) renderDialog();
});
probe.addEventListener("error", () => {
  for (const link of document.querySelectorAll("main a[data-sources]")) link.href = `#${link.getAttribute("href")}`;
});
renderDialog();
