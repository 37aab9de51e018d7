// Sampled tokens, shaded by their probability. An element for each token of a long rollout would take seconds to draw,
// so they are plain text, in pieces, and only the pieces near the screen are shaded.

import { h, morph } from "./dom.js";
import { figure } from "./format.js";

// A token's shade is how many of these its probability is below.
const PROBABILITIES = [0.9, 0.5, 0.1, 0.01];
const PIECE_TOKENS = 500;

/** Those of the latest drawing. An element's `data-piece` is its place here. */
let pieces = [];
/** Places in `pieces`. They outlast a refresh, so that a token keeps the focus. */
const nearScreen = new Set();

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) setShaded(target, isIntersecting || target.matches(":focus-within"));
}, { rootMargin: "50%" });

// The keyboard can be quicker than the observer.
addEventListener("focusin", ({ target }) => target.matches?.("[data-piece]") && setShaded(target, true));

/** Call it before each drawing of the tokens. */
export function startShading() {
  pieces = [];
  observer.disconnect();
  // By the next frame the drawing is on the page.
  requestAnimationFrame(() => {
    for (const element of document.querySelectorAll("[data-piece]")) observer.observe(element);
  });
}

export const legend = (trained) => h("p.legend",
  trained ? "Mask 1, by probability" : "Sampled but not trained, by probability",
  [...PROBABILITIES.map((least) => `≥ ${least}`), `< ${PROBABILITIES.at(-1)}`].map((text, shade) => h(`span.token.shade-${shade}`, text)),
  h("span.token.masked", "Mask 0"));

/** `start` is the run's position in its sequence. */
export function sampledTokens(run, start, trained) {
  const texts = run.token_ids.map((id, at) => (run.texts?.[at] ? run.texts[at].replaceAll("\n", "↵\n") : `⟨${id}⟩`));
  const elements = [];
  let from = 0;
  for (const [at, text] of texts.entries()) {
    const size = at + 1 - from;
    // At the end of a line, if one comes soon enough.
    const isFull = size >= (text.endsWith("\n") ? PIECE_TOKENS : 2 * PIECE_TOKENS);
    if (!isFull && at < texts.length - 1) continue;
    pieces.push({ run, start, trained, from, texts: texts.slice(from, at + 1) });
    elements.push(drawPiece(pieces.length - 1));
    from = at + 1;
  }
  return elements;
}

function setShaded(element, shaded) {
  const place = Number(element.dataset.piece);
  if (!pieces[place] || shaded === nearScreen.has(place)) return;
  if (shaded) nearScreen.add(place);
  else nearScreen.delete(place);
  morph(element, drawPiece(place));
}

function drawPiece(place) {
  const piece = pieces[place];
  const attributes = { tabindex: 0, role: "group", "aria-label": "Sampled tokens", "data-roving": "", "data-piece": place };
  const content = nearScreen.has(place) ? piece.texts.map((text, at) => token(piece, piece.from + at, text)) : piece.texts.join("");
  return h("div.text.code", attributes, content);
}

function token({ run: { token_ids, logprobs }, start, trained }, at, text) {
  const probability = Math.exp(logprobs[at]);
  const shade = PROBABILITIES.filter((least) => probability < least).length;
  const figures = `logprob ${figure(logprobs[at])} · probability ${figure(probability)}`;
  const tip = `id ${token_ids[at]} at ${start + at} · ${figures} · ${trained ? "mask 1" : "not trained"}`;
  return h(`span.token.shade-${shade}`, { "data-tip": tip }, text);
}
