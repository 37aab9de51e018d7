// Shortcuts, and the tooltip that follows the pointer or the focus.

const tip = document.getElementById("tip");
/** The element that the tooltip tells of. */
let source = null;

function showTip({ target }) {
  source = target.closest?.("[data-tip]");
  tip.hidden = !source;
  if (!source) return;
  tip.textContent = source.dataset.tip;
  placeTip();
}

function placeTip() {
  if (tip.hidden || !source.isConnected) return hideTip();
  const { left, width, top, bottom } = source.getClientRects()[0] ?? source.getBoundingClientRect();
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${scrollX + Math.max(Math.min(left + (width - tip.offsetWidth) / 2, room), 8)}px`;
  tip.style.top = `${scrollY + (top > tip.offsetHeight + 12 ? top - tip.offsetHeight - 6 : bottom + 6)}px`;
}

export function hideTip() {
  tip.hidden = true;
}

function moveFocus(candidates, by) {
  const stops = [...candidates];
  const at = stops.indexOf(document.activeElement);
  // With none in focus, a single step goes to the first.
  const wanted = at < 0 && Number.isFinite(by) ? 0 : at + by;
  const next = stops[Math.max(Math.min(wanted, stops.length - 1), 0)];
  if (next && !next.matches("a[href], [tabindex]")) next.setAttribute("tabindex", -1);
  next?.focus();
}

function onKey(event) {
  const { key, target } = event;
  if (key === "Escape") hideTip();
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input, select")) return;
  const along = { ArrowRight: 1, ArrowLeft: -1, End: Infinity, Home: -Infinity }[key];
  const marks = along && target.closest("[data-roving]")?.querySelectorAll("[data-tip]");
  const rows = () => [...document.querySelectorAll("[data-row]")].filter((row) => row.checkVisibility());
  if (marks) moveFocus(marks, along);
  else if (key === "j" || key === "k") moveFocus(rows(), key === "j" ? 1 : -1);
  else if (key === "/") document.getElementById("go").focus();
  else return;
  event.preventDefault();
}

addEventListener("keydown", onKey);
// Not pointerover, which also comes when the page scrolls under a resting mouse, and would hide the focus's tooltip.
addEventListener("pointermove", showTip);
addEventListener("pointerdown", showTip);
addEventListener("focusin", showTip);
// A long rollout is laid out as it comes into view, which moves the source.
new ResizeObserver(placeTip).observe(document.querySelector("main"));
