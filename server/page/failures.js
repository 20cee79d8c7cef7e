// Why a batch's lines failed. The server reads a file to tell, so it is asked only while someone looks.

import {element, small} from "./dom.js";
import {count, counted} from "./format.js";
import {get} from "./server.js";

const ASK_AGAIN_AFTER_MS = 10_000;

const opened = new Map();  // by batch: the latest answer, when it was asked for, and at how many failed lines

export function failures({id, request_counts: {failed}}, redraw) {
  async function ask() {
    const view = {...opened.get(id), failed, askedAtMs: Date.now()};
    opened.set(id, view);
    view.answer = await get(`stats/batches/${id}/failures`).catch(error => ({error}));
    redraw();
  }
  const view = opened.get(id);
  const isOutdated = view && (view.failed !== failed || view.answer?.error);
  if (isOutdated && Date.now() - view.askedAtMs > ASK_AGAIN_AFTER_MS) ask();
  return element("details", {class: "trouble", ontoggle: event => event.target.open ? ask() : opened.delete(id)},
    element("summary", {}, `${counted(failed, "line")} failed`),
    ...view?.answer ? explain(view.answer, view.failed) : [small("Reading…")]);
}

function explain({error, reasons, counted: read}, failed) {
  if (error?.status === 404) return [small("The file of errors has expired or was deleted.")];
  if (error) return [small(`No reasons: ${error.message}.`)];
  const others = reasons.reduce((rest, reason) => rest - reason.count, read);
  return [
    ...reasons.map(({count: number, message, lines}) => {
      const places = `${lines.join(", ")}${number > lines.length ? " and more" : ""}`;
      return reason(number, message, number > 1 ? `and similar, on lines ${places}` : `on line ${places}`);
    }),
    others && reason(others, "other reasons", "The file of errors has them all."),
    read < failed && reason(failed - read, "not looked at", "Only the start of a long file is read."),
  ];
}

function reason(number, message, note) {
  return element("div", {class: "reason", "data-key": message},
    element("b", {}, `${count(number)} ×`), element("span", {}, message), small(note));
}
