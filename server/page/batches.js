// The list of batches, and what an operator can do with each.

import {draw, element, small, stateLabel} from "./dom.js";
import {failures} from "./failures.js";
import {count, duration, moment} from "./format.js";
import {download, post} from "./server.js";

const FEW = 5;  // of the waiting batches, and as many of the ended ones
const MORE = 100;
const CANCELLABLE = ["waiting", "running", "retrying"];

const mishaps = new Map();  // by batch: why the last thing asked of it was not done
const underWay = new Set();  // the keys of the buttons whose action has not ended
let limit = FEW;
let overview;
let refresh;

export const batchesPath = () => `stats/batches?limit=${limit}`;

export function onBatchesChanged(listener) {
  refresh = listener;
}

export function drawBatches(latest = overview) {
  for (const [id, {isOutage}] of latest === overview ? [] : mishaps) if (isOutage) mishaps.delete(id);
  const {batches, counts} = overview = latest;
  draw("batch-counts", Object.entries(counts).map(([group, number]) => `${count(number)} ${group}`).join(", "));
  draw("batches", ...batches.map(row), footer(counts));
}

function footer({running, waiting, ended}) {
  const total = running + waiting + ended, longest = Math.max(waiting, ended);
  if (!total) return element("p", {}, small("No batches yet. Send one with prefill-pool submit."));
  const limitButton = (label, wanted) => element("button", {onclick: () => showUpTo(wanted)}, label);
  return element("p", {},
    longest > limit && limitButton(longest > limit + MORE ? "Show more" : `Show all ${count(total)}`, limit + MORE),
    longest <= limit && limit > FEW && limitButton("Show fewer", FEW));
}

async function showUpTo(wanted) {
  limit = wanted;
  await refresh();
  document.activeElement.closest("#batches button")?.scrollIntoView({block: "nearest"});  // The list has moved it.
}

function row(batch) {
  const trouble = (key, text) => element("p", {class: "trouble bad", "data-key": key}, text);
  return element("article", {class: "batch", "data-key": batch.id},
    element("div", {class: "name"}, batch.name && element("b", {}, batch.name), element("code", {}, batch.id)),
    element("div", {class: "status"}, stateLabel(batch.state), small(timing(batch))),
    element("div", {class: "progress"}, ...progress(batch)),
    element("div", {class: "actions"},
      batch.output_file_id && downloadButton(batch, "Output", batch.output_file_id, "output"),
      batch.error_file_id && downloadButton(batch, "Errors", batch.error_file_id, "error"),
      CANCELLABLE.includes(batch.state) && actionButton(batch, "Cancel", () => cancel(batch))),
    batch.cause && trouble("cause", batch.cause),
    batch.state === "retrying" && trouble("setback", `Held up: ${batch.setback?.cause}`),
    mishaps.has(batch.id) && trouble("mishap", mishaps.get(batch.id).text),
    batch.request_counts.failed && failures(batch, () => drawBatches()));
}

function timing({state, state_since: sinceS, seconds_left: leftS}) {
  if (leftS) return `about ${duration(Math.ceil(leftS))} left`;
  return `${CANCELLABLE.includes(state) ? "since " : ""}${moment(sinceS)}`;
}

/** A batch's lines are not counted until its job starts. */
function progress({state, request_counts: {total, completed, failed}}) {
  if (!total) return [];
  return [
    CANCELLABLE.includes(state) && element("progress", {max: total, value: completed + failed}),
    small(`${count(completed)} of ${count(total)} answered`),
  ];
}

function downloadButton(batch, label, fileId, kind) {
  return actionButton(batch, label, () => download(fileId, `${batch.id}_${kind}.jsonl`));
}

function actionButton(batch, label, action) {
  const key = `${batch.id} ${label}`;
  async function onclick() {
    if (underWay.has(key)) return;
    mishaps.delete(batch.id);
    underWay.add(key);
    drawBatches();
    await action().catch(error => {
      const text = `${label}: ${error.status === 404 ? "it has expired or was deleted" : error.message}.`;
      mishaps.set(batch.id, {text, isOutage: !error.status || error.status > 500});
    });
    underWay.delete(key);
    drawBatches();
  }
  return element("button", {"data-key": key, onclick}, underWay.has(key) ? `${label}…` : label);
}

async function cancel({id, name}) {
  if (!confirm(`Cancel ${name || id}? It keeps its answers so far, but cannot go on.`)) return;
  await post(`v1/batches/${id}/cancel`);
  await refresh();
}
