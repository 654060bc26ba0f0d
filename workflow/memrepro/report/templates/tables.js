// A click on a heading sorts by that column; a second click reverses. Cells without a number sort last.
const collator = new Intl.Collator("en", { numeric: true });
function sortByColumn(heading, order = heading.getAttribute("aria-sort") === "ascending" ? "descending" : "ascending") {
  const sign = order === "ascending" ? 1 : -1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, number: Number(cell.dataset.number), text: cell.textContent };
  });
  rows.sort((a, b) => isNaN(a.number) - isNaN(b.number)
    || sign * (isNaN(a.number) ? collator.compare(a.text, b.text) : a.number - b.number));
  body.replaceChildren();
  for (const { row } of rows) body.append(row);
}

// A table is one tab stop, and the arrow keys move the focus inside it.
const ARROW_OFFSETS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
function moveFocus(table, event) {
  if (!ARROW_OFFSETS[event.key] || event.altKey) return; // Alt+Left is the browser's Back shortcut
  const [rowOffset, columnOffset] = ARROW_OFFSETS[event.key];
  let cell = event.target.closest("th, td");
  do cell = table.rows[cell.parentNode.rowIndex + rowOffset]?.cells[cell.cellIndex + columnOffset];
  while (cell && !cell.querySelector("a, button"));
  cell?.querySelector("a, button").focus();
  event.preventDefault();
}

for (const table of document.querySelectorAll("main table")) {
  const controls = [...table.querySelectorAll("a, button")];
  let tabStop = controls[0];
  for (const control of controls) control.tabIndex = control === tabStop ? 0 : -1;
  table.addEventListener("focusin", ({ target }) => {
    tabStop.tabIndex = -1;
    tabStop = target;
    tabStop.tabIndex = 0;
  });
  table.addEventListener("keydown", (event) => moveFocus(table, event));
  table.tHead.addEventListener("click", ({ target }) => target.closest("th") && sortByColumn(target.closest("th")));
}

// Expand every <details> element while the page prints.
let collapsed = [];
addEventListener("beforeprint", () => {
  collapsed = [...document.querySelectorAll("details:not([open])")];
  for (const details of collapsed) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of collapsed) details.open = false;
});
