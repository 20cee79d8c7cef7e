// The server's history as two charts of stacked bars. The axes are HTML, so their text keeps its size at any width.

import {SOURCES} from "./caches.js";
import {draw, element} from "./dom.js";
import {clock, count, rate} from "./format.js";

const RATES = {answered_a_second: "answered", failed_a_second: "failed"};
const TIERS = Object.fromEntries(Object.entries(SOURCES).map(([source, [name]]) => [source, name]));
const GRID = [1, 0.5, 0];

const sum = numbers => numbers.reduce((total, number) => total + number, 0);

let history;
let chosen = null;  // the step whose values show below both charts

export function drawCharts(latest = history) {
  history = latest;
  const top = roundUp(Math.max(...history.steps.map(step => step ? step.answered_a_second + step.failed_a_second : 0)));
  draw("rates", ...chart(history, RATES, share => rate(share * top),
    (step, series) => [step[series] / top, `${rate(step[series])}/s`]));
  draw("tiers", ...chart(history, TIERS, share => `${100 * share}%`,
    ({tiles}, series) => [tiles[series] / (sum(Object.values(tiles)) || 1), count(tiles[series])]));
}

/** To a number whose half is round too. */
function roundUp(peak) {
  const unit = 10 ** Math.floor(Math.log10(peak || 1));
  return unit * [1, 2, 4, 6, 8, 10].find(multiple => multiple * unit >= peak || multiple === 10);
}

/** `measure` gives a series' height in a step, from 0 to 1, and its value in words. */
function chart({steps, start_s: startS, step_s: stepS}, names, labelAt, measure) {
  const timeAt = (index, style) => clock(startS + index * stepS, style);
  const partsOf = step => step && Object.entries(names).map(([key, name]) => [key, name, ...measure(step, key)]);
  const wordsAt = index => `${timeAt(index, "medium")}: ${inWords(partsOf(steps[index]))}`;
  const bars = steps.map((step, index) => bar(index, wordsAt(index), partsOf(step)));
  const style = stepS < 10 ? "medium" : "short";
  const plot = {viewBox: `0 0 ${steps.length} 1`, preserveAspectRatio: "none", role: "img", tabindex: 0};
  return [
    element("div", {class: "chart"},
      axis("y", GRID.map(labelAt)),
      element("svg", {...plot, "aria-label": `${Object.values(names).join(", ")}, over time`, onclick, onkeydown},
        ...GRID.map(y => element("line", {x2: steps.length, y1: y, y2: y})), ...bars,
        chosen !== null && element("line", {class: "chosen", x1: chosen + 0.4, x2: chosen + 0.4, y2: 1})),
      axis("x", [0, 0.5, 1].map(share => timeAt(share * steps.length, style)))),
    element("div", {class: "legend"},
      ...Object.entries(names).map(([series, name]) => element("span", {class: `swatch ${series}`}, name)),
      element("span", {class: "swatch unsampled"}, "no figures")),
    element("small", {role: "status"}, chosen === null ? "Tap a bar, or use the arrow keys." : wordsAt(chosen)),
  ];
}

function onclick({clientX, currentTarget}) {
  const {left, width} = currentTarget.getBoundingClientRect();
  choose(Math.floor(history.steps.length * (clientX - left) / width));
}

function onkeydown({key}) {
  if (key === "ArrowLeft" || key === "ArrowRight") choose((chosen ?? history.steps.length) + (key === "ArrowLeft" ? -1 : 1));
}

function choose(index) {
  chosen = Math.min(Math.max(index, 0), history.steps.length - 1);
  drawCharts();
}

function inWords(parts) {
  const drawn = parts?.filter(([, , height]) => height).map(([, name, , value]) => `${name} ${value}`);
  return parts ? drawn.join(", ") || "none" : "no figures";
}

function bar(x, words, parts) {
  let y = 1;
  const shading = {class: "unsampled", x, width: 1, height: 1, "shape-rendering": "crispEdges"};
  const rects = parts?.filter(([, , height]) => height)
    .map(([series, , height]) => element("rect", {class: series, x, y: y -= height, width: 0.85, height}));
  return element("g", {}, element("title", {}, words), ...rects ?? [element("rect", shading)]);
}

function axis(direction, labels) {
  return element("div", {class: `axis ${direction}`}, ...labels.map(label => element("span", {}, label)));
}
