// Numbers and times, for reading.

export const count = (value) => value.toLocaleString("en");

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function figure(value) {
  if (value === null || value === undefined) return "–";
  const number = Number(value.rawJSON ?? value);
  const size = Math.abs(number);
  if (size >= 1e9) return number.toExponential(2);
  return size >= 1000 ? count(Math.round(number)) : String(Number(number.toPrecision(4)));
}

/** The rule of common/rewards.py: they differ only by the rounding of floats. */
export const sameReward = (first, second) => Math.abs(first - second) <= 1e-12 * Math.max(Math.abs(first), Math.abs(second));

export function duration(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${(seconds / size).toFixed(1)} ${unit}`;
  }
  return seconds >= 1 ? `${seconds.toFixed(1)} s` : `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
}

/** Up to now, if there is no end yet. */
export const elapsed = (start, end) => duration(((end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000);

export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });

export const asText = (value, indent = 0) => (typeof value === "string" ? value : JSON.stringify(value, null, indent));

export const brief = (text, most = 160) => (text.length > most ? `${text.slice(0, most)}…` : text);

/** Cuts a long id in the middle, since ids often differ only at their end. */
export function briefId(id, most = 100) {
  const characters = [...id];
  const half = Math.floor(most / 2);
  return characters.length > most ? `${characters.slice(0, half).join("")}…${characters.slice(-half).join("")}` : id;
}

export const firstLine = (error) => error.message.split("\n", 1)[0];
