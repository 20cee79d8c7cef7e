// Keeps the page fresh, says when it is not, and asks for the key.

import {batchesPath, drawBatches, onBatchesChanged} from "./batches.js";
import {drawCaches} from "./caches.js";
import {drawCharts} from "./charts.js";
import {byId, draw} from "./dom.js";
import {drawFigures} from "./figures.js";
import {moment} from "./format.js";
import {get, hasKey, tryKey} from "./server.js";
import {drawWorkers} from "./workers.js";

const INTERVAL_MS = 2000;
const STALE_AFTER_MS = 5000;  // A frozen server leaves a request hanging, and does not fail it.

const main = document.querySelector("main");
let latestRound = 0;
let lastContactS = null;
let timer;

/** A call while another is waiting for the server takes its place. */
async function refresh() {
  const round = ++latestRound;
  after(STALE_AFTER_MS, () => showStale("the server does not answer"));
  const paths = ["stats", `stats/history?span_s=${byId("span").value}`, batchesPath(), "v1/models"];
  const [outcome] = await Promise.allSettled([Promise.all(paths.map(get))]);
  if (round !== latestRound) return;
  after(INTERVAL_MS, refresh);
  if (outcome.reason?.status === 401) askForKey();
  else if (outcome.reason) showStale(outcome.reason.message);
  else showFresh(...outcome.value);
}

function after(delayMs, action) {
  clearTimeout(timer);
  timer = setTimeout(action, delayMs);
}

function showFresh(stats, history, overview, models) {
  draw("model", models.data[0].id);
  drawFigures(stats, history);
  drawCharts(history);
  drawCaches(stats);
  drawBatches(overview);
  drawWorkers(stats.workers);
  lastContactS = Date.now() / 1000;
  main.hidden = false;
  byId("login").hidden = true;
  showContact("live");
}

function showStale(cause) {
  const since = lastContactS && `These figures are stale. Last contact was at ${moment(lastContactS, "medium")}`;
  showContact("stale", `${since || "No figures yet"}: ${cause}. Trying again.`);
}

function showContact(state, warning) {
  draw("contact", state);
  draw("stale", warning);
  byId("contact").className = `state ${state}`;
  main.classList.toggle("stale", state === "stale");
  document.title = state === "live" ? "prefill-pool" : `prefill-pool (${state})`;
}

/** The page goes on asking meanwhile, since the server may come back with the old key, or with none. */
function askForKey() {
  showContact("locked");
  if (!byId("login").hidden) return;
  draw("refusal", hasKey() && "The server no longer takes the key that it took before.");
  main.hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

async function submitKey(event) {
  event.preventDefault();
  draw("refusal");
  const refusal = await tryKey(byId("key").value).then(
    isRight => !isRight && "The key was not accepted: it is not this server's key.",
    error => `The key could not be checked: ${error.message}.`);
  if (refusal) {
    draw("refusal", refusal);
    return byId("key").select();
  }
  byId("login").reset();
  refresh();
}

byId("login").onsubmit = submitKey;
byId("span").onchange = refresh;
onBatchesChanged(refresh);
// A hidden tab's timers run as seldom as once a minute.
document.onvisibilitychange = () => document.hidden || main.hidden || refresh();
refresh();
