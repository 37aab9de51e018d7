// A job's charts. Places are percentages, so they fit any width with no measuring.

import { h } from "./dom.js";
import { clock, count, duration, figure, plural, sameReward } from "./format.js";
import { note } from "./parts.js";

const SERIES_COLOURS = 4;
const TIME_PARTS = {
  queue: "Waiting for a turn",
  start: "Starting a pod or a process, setup, and reporting",
  model: "Waiting for the model",
  environment: "The rest of the agent's run",
  verifier: "Scoring",
};

export function rewardByVersion(splits, filtered) {
  const all = Object.values(splits).flatMap(({ bins }) => bins);
  if (!all.length) return note("No rollout with a reward has called a model.");
  const x = axis(all.flatMap(({ low, high }) => [low, high]), 1);
  const means = all.map(({ mean }) => mean);
  // A flat line has no range of its own to show.
  const flat = sameReward(Math.min(...means), Math.max(...means));
  const y = axis(flat ? [0, means[0] || 1] : means, 0, true);
  const lines = Object.entries(splits).map(([split, { bins }], index) => {
    const points = bins.map((bin) => [x.across((bin.low + bin.high) / 2), y.up(bin.mean)]);
    return h(`g.series-${index % SERIES_COLOURS}`,
      points.slice(1).map(([x2, y2], at) => h("line", { x1: points[at][0], y1: points[at][1], x2, y2 })),
      bins.map((bin, at) => mark(
        `${split}, version ${range(bin)}: mean reward ${figure(bin.mean)} over ${plural(bin.count, "rollout")}`,
        filtered({ split, min_policy_version: bin.low, max_policy_version: bin.high }),
        h("circle", { cx: points[at][0], cy: points[at][1], r: 3 }))));
  });
  const legend = Object.keys(splits).map((split, index) => h(`span.key.series-${index % SERIES_COLOURS}`, split));
  return plot("Mean reward by policy version", x, y, lines, legend);
}

export function rewardHistogram({ width, bins }, filtered) {
  if (!bins.length) return note("No rollout has a reward.");
  // Rewards such as 0 and 1 stand on their own value, and not to the right of it.
  const exact = bins.every(({ low, high }) => sameReward(low, high));
  const size = bins.length === 1 && exact ? Math.max(Math.abs(bins[0].low), 1) / 16 : width;
  const left = ({ low }) => (exact ? low - size / 2 : Math.floor(low / width) * width);
  const margin = bins.length === 1 ? 8 * size : 0;
  const x = axis([left(bins[0]) - margin, left(bins.at(-1)) + size + margin]);
  const y = axis([0, ...bins.map((bin) => bin.count)], 1, true);
  const bars = bins.map((bin) => mark(
    `Reward ${range(bin)}: ${plural(bin.count, "rollout")}`,
    filtered({ min_reward: bin.low, max_reward: bin.high }),
    bar("series-0", x, y, left(bin), size, bin.count)));
  return plot("Rollouts by reward", x, y, bars, "Rollouts by reward");
}

export function throughput({ width, bins }) {
  if (!bins.length) return note("No rollout has finished.");
  const [unit, seconds] = bins.some((bin) => bin.count >= width) ? ["second", 1] : ["minute", 60];
  const left = ({ low }) => Math.floor(low / width) * width;
  const rate = (bin) => (bin.count / width) * seconds;
  const start = left(bins[0]);
  const end = Math.max(left(bins.at(-1)) + width, start + 12 * width);
  const x = { ...axis([start, end]), ticks: [0.15, 0.5, 0.85].map((share) => start + share * (end - start)), text: clock };
  const y = axis([0, ...bins.map(rate)], 0, true);
  const bars = bins.map((bin) => mark(
    `${duration(width)} from ${clock(left(bin))}: ${count(bin.count)} finished, ${count(Math.round(bin.mean * bin.count))} failed`,
    null,
    [bar("series-0", x, y, left(bin), width, rate(bin)), bar("failed", x, y, left(bin), width, rate(bin) * bin.mean)]));
  const legend = [`Rollouts a ${unit}`, h("span.key.series-0", "succeeded"), h("span.key.failed", "failed")];
  return plot("Rollouts finished over time", x, y, bars, legend);
}

export function timeSpent(spent) {
  // In a large job the queue dwarfs the rest, so it does not set the scale.
  const longest = Math.max(spent.start, spent.model, spent.environment, spent.verifier);
  if (!longest) return note("No rollout has run.");
  const rows = Object.entries(TIME_PARTS).map(([part, meaning]) => {
    const width = `${Math.min((100 * spent[part]) / longest, 100)}%`;
    const rect = h(part === "queue" ? "rect.queued" : "rect.series-0", { width, height: "100%", rx: 2 });
    return h("div", { "data-tip": meaning }, h("dt", part), h("dd", h("svg", rect)), h("dd.number", duration(spent[part])));
  });
  return [h("dl.spent", rows), h("p.legend", "Mean for a rollout, with its retries")];
}

const range = ({ low, high }) => (low === high ? figure(low) : `${figure(low)} to ${figure(high)}`);

/** Round ticks over the values, at least `finest` apart. With `whole`, the axis runs from a tick to a tick. */
function axis(values, finest = 0, whole = false) {
  let low = Math.min(...values);
  let high = Math.max(...values);
  if (low === high) {
    const margin = Math.max(Math.abs(low) / 8, 0.5);
    low -= margin;
    high += margin;
  }
  const rough = Math.max(high / 5 - low / 5, finest, Number.MIN_VALUE * 10);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => power * factor >= rough) ?? 10);
  if (whole) {
    low = Math.floor(low / step) * step;
    high = Math.ceil(high / step) * step;
  }
  const ticks = Array.from({ length: 8 }, (_, index) => (Math.ceil(low / step - 1e-9) + index) * step);
  const percent = (value) => (100 * (value - low)) / (high - low) || 0;
  return {
    ticks: ticks.filter((tick) => tick <= high + step * 1e-9),
    text: figure,
    percent,
    across: (value) => `${percent(value)}%`,
    up: (value) => `${100 - percent(value)}%`,
  };
}

function bar(kind, x, y, left, width, value) {
  const from = x.percent(left);
  const span = x.percent(left + width) - from;
  // One rollout among thousands still shows.
  const height = value === 0 ? 0 : Math.max(y.percent(value), 1);
  return h(`rect.${kind}`, { x: `${from + span * 0.08}%`, width: `${span * 0.84}%`, y: `${100 - height}%`, height: `${height}%` });
}

const mark = (tip, href, shape) =>
  h(href ? "svg-a" : "g", { href, tabindex: -1, role: href ? null : "img", "aria-label": tip, "data-tip": tip }, shape);

function plot(label, x, y, marks, legend) {
  const axes = h("g.axes", { "aria-hidden": true },
    y.ticks.map((tick) => [
      h("line", { x2: "100%", y1: y.up(tick), y2: y.up(tick) }),
      h("text", { x: -6, y: y.up(tick), dy: 4, "text-anchor": "end" }, y.text(tick)),
    ]),
    x.ticks.map((tick) => h("text", { x: x.across(tick), y: "100%", dy: 16, "text-anchor": "middle" }, x.text(tick))));
  const frame = { tabindex: 0, role: "group", "aria-label": label, "data-roving": "" };
  return [h("div.plot", frame, h("svg", axes, marks)), h("p.legend", legend)];
}
