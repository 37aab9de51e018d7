// Reading from the server, and the key for that.

import { queryOf } from "./links.js";

const KEY = "rollyard-key";
// A connection can stay open for ever with nobody at its other end.
const PATIENCE_MS = 120_000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const currentKey = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export function forgetKey() {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
}

/** A key that can only read is kept for other tabs. Any other could do harm, so it goes with this tab. */
export function keepKey(key) {
  forgetKey();
  (key.startsWith("view-") ? localStorage : sessionStorage).setItem(KEY, key);
}

export async function request(path, parameters = {}, signal = null) {
  const key = currentKey();
  // fetch throws on what cannot be in a header, and no right key has that.
  const headers = key ? { authorization: `Bearer ${key.replace(/[^ -~]/g, "?")}` } : {};
  const url = `../v1/${path.map(encodeURIComponent).join("/")}${queryOf(parameters)}`;
  const response = await fetch(url, { headers, signal }).catch(unreachable);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Refusal(response.status, reply?.error?.message ?? `the server answered with status ${response.status}`);
}

export async function getJson(path, parameters, signal) {
  const limited = AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]);
  const text = await (await request(path, parameters, limited)).text().catch(unreachable);
  return JSON.parse(text, /[:,[]-?\d{16}/.test(text) ? keepLongIntegers : undefined);
}

function unreachable() {
  throw new Refusal(0, "the server cannot be reached");
}

function keepLongIntegers(_, value, { source = "" } = {}) {
  return /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value;
}
