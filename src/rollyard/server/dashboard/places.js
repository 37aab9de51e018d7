// Where the reader was in each view, so that going back leads to the same row.

import { linkWith, viewOf } from "./links.js";

const main = document.querySelector("main");
/** By address, with the one that was left last at the end. */
const places = new Map();
const MOST_PLACES = 100;
let shownAddress = null;

// The browser would scroll before the view has been loaded.
history.scrollRestoration = "manual";

const linksTo = (href) => [...main.querySelectorAll("a")].filter((anchor) => anchor.getAttribute("href") === href);

/** Call it while the view that is being left is still on the page. */
export function rememberPlace() {
  if (!shownAddress) return;
  const place = { top: scrollY };
  const focused = document.activeElement;
  if (focused?.matches("main a[href]")) {
    const href = focused.getAttribute("href");
    place.row = { href, index: linksTo(href).indexOf(focused), top: focused.getBoundingClientRect().top };
  }
  places.delete(shownAddress);
  places.set(shownAddress, place);
  if (places.size > MOST_PLACES) places.delete(places.keys().next().value);
  shownAddress = null;
}

/** Call it when a view has arrived. Returns whether the reader has come back to it, and was put in the old place. */
export function restorePlace() {
  shownAddress = linkWith({});
  // An entry of the history has a state only if it has been shown before.
  const place = history.state?.seen && places.get(shownAddress);
  history.replaceState({ seen: true }, "");
  if (!place) return false;
  scrollTo(0, place.top);
  const row = place.row && linksTo(place.row.href)[place.row.index];
  if (row) {
    row.closest("details")?.setAttribute("open", "");
    row.focus();
    // Rows may have been added above it.
    scrollBy(0, row.getBoundingClientRect().top - place.row.top);
  }
  return true;
}

/** The address at which the view of this link was last left, with its filters and its page. */
function lastAddressOf(href) {
  const wanted = viewOf(href);
  return [...places.keys()].findLast((address) => {
    const { kind, name } = viewOf(address);
    return kind === wanted.kind && name === wanted.name;
  });
}

main.addEventListener("click", (event) => {
  const anchor = event.target.closest("a[href]");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  // Safari gives no focus to a link that is clicked.
  anchor.focus({ preventScroll: true });
  const address = anchor.matches(".crumbs a") && lastAddressOf(anchor.getAttribute("href"));
  if (!address) return;
  event.preventDefault();
  history.pushState({ seen: true }, "", address);
  dispatchEvent(new Event("hashchange"));
});
