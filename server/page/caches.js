// Where tiles came from, why the rest missed, and what to do about it.

import {draw, element, small} from "./dom.js";
import {count, counted, percent} from "./format.js";

export const SOURCES = {
  prefix_hits: ["prefix", "skipped with the start of their prompt"],
  local_hits: ["memory", "on the worker itself"],
  redis_hits: ["Redis", "shared by all workers"],
  disk_hits: ["disk", "in the cache folder"],
  encoded: ["encoded", "in no cache"],
};

const MISSES = {
  new: ["new", "not seen before"],
  lost: ["lost", "stored before, and gone"],
  other_settings: ["other settings", "another model, precision or detail"],
  cache_down: ["cache down", "a cache could not be reached"],
  unknown: ["unknown", "the pool cannot tell"],
};

export function drawCaches({tiles, misses, prompt_tokens: tokens, other_precisions: borrowed, advice}) {
  draw("advice", ...advice.map(text => element("p", {class: "card advice"}, text)));
  draw("sources", ...Object.entries(SOURCES).map(([name, words]) => share(words, tiles[name], tiles.total, name)),
    borrowed.tiles + borrowed.answers && element("small", {class: "footnote"},
      `From another precision: ${counted(borrowed.tiles, "tile")}, ${counted(borrowed.answers, "kept answer")}.`));
  const unshared = counted(tokens.text_before_picture, "prompt token");
  draw("misses",
    ...Object.entries(MISSES).map(([name, words]) => share(words, misses[name], tiles.encoded, "encoded")),
    tokens.text_before_picture && element("small", {class: "footnote"},
      `${unshared} could not be shared, since text came before a picture.`));
}

function share([name, meaning], part, total, colour) {
  return element("div", {class: "share", "data-key": name},
    element("span", {}, `${name} `, small(meaning)),
    element("b", {}, count(part)),
    small(percent(part, total)),
    element("svg", {"aria-hidden": true},
      element("rect", {class: colour, width: `${100 * part / (total || 1)}%`, height: "100%"})));
}
