// A reload, or Back from another document, restores the open details, the sort orders, the focus and
// the scroll position. Elements are identified by their index before any table is sorted.
const statefulElements = [...document.querySelectorAll("details, summary, main thead th, main a, main button")];
const stateKey = `memrepro:${location.pathname}:${statefulElements.length}`;

function saveState() {
  const listIndices = (selector) => statefulElements.flatMap((element, index) => element.matches(selector) ? [index] : []);
  sessionStorage.setItem(stateKey, JSON.stringify({
    openIndices: listIndices("[open]"),
    sortOrders: listIndices("[aria-sort]").map((index) => [index, statefulElements[index].getAttribute("aria-sort")]),
    focusIndex: statefulElements.indexOf(lastFocused),
    scrollY,
  }));
}

function restoreState({ openIndices, sortOrders, focusIndex, scrollY }) {
  statefulElements.forEach((element, index) => element.toggleAttribute("open", openIndices.includes(index)));
  for (const [index, order] of sortOrders) sortByColumn(statefulElements[index], order);
  statefulElements[focusIndex]?.focus({ preventScroll: true });
  scrollTo(0, scrollY);
}

let lastFocused = null; // while the dialog is open, `document.activeElement` is inside it
document.querySelector("main").addEventListener("focusin", ({ target }) => lastFocused = target);
try {
  const state = sessionStorage.getItem(stateKey);
  if (state && performance.getEntriesByType("navigation")[0]?.type !== "navigate") restoreState(JSON.parse(state));
  addEventListener("pagehide", saveState);
} catch (error) {
  if (error.name !== "SecurityError") throw error; // a sandboxed preview has no storage
}
