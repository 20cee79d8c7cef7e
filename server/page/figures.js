// The notices, and the row of headline figures.

import {draw, element, small} from "./dom.js";
import {count, counted, duration, megabytes, percent, rate} from "./format.js";

export function drawFigures({requests, tiles, prompt_tokens: tokens, saved, redis, notices}, history) {
  draw("notices", ...notices.map(text => element("p", {class: "banner", "data-key": text}, text)));
  const load = [`${count(requests.running)} running`, `${count(requests.queued)} queued`];
  draw("figures",
    figure("Answered", count(requests.completed), `${count(requests.failed)} failed`),
    figure("Throughput", `${rate(history.answered_a_second)}/s`, ...load),
    hitsFigure("Encoding saved", tiles.total - tiles.encoded, tiles.total, "tile"),
    hitsFigure("Prefill saved", tokens.total - tokens.computed, tokens.total, "token"),
    savedFigure(saved),
    redisFigure(redis));
}

function figure(name, value, ...notes) {
  return element("div", {class: "card", "data-key": name}, small(name), element("b", {}, value), ...notes.map(small));
}

function hitsFigure(name, hits, total, noun) {
  return figure(name, total ? percent(hits, total) : "–", counted(hits, noun), `of ${count(total)}`);
}

/** A part is null until the pool has measured what such work costs. */
function savedFigure({encoding_s: encodingS, prefill_s: prefillS}) {
  const part = (name, seconds) => `${name} ${seconds === null ? "unknown" : duration(seconds)}`;
  const total = encodingS === null && prefillS === null ? "–" : duration(encodingS + prefillS);
  return figure("Compute time saved", total, part("encoding", encodingS), part("prefill", prefillS));
}

function redisFigure({in_use: isInUse, up, bytes, max_bytes: maxBytes, evictions, errors}) {
  if (!isInUse) return figure("Redis", "Not in use");
  if (!up) return figure("Redis", "down", counted(errors, "error"));
  const cap = maxBytes ? `of ${megabytes(maxBytes)}` : "no cap";
  const troubles = [counted(evictions, "eviction"), ...errors ? [counted(errors, "error")] : []];
  return figure("Redis", megabytes(bytes), cap, ...troubles);
}
