// The table of workers.

import {draw, element, stateLabel} from "./dom.js";
import {count} from "./format.js";

const COLUMNS = Object.entries({
  "worker": worker => worker.id,
  "state": worker => stateLabel(worker.state),
  "node": worker => worker.node,
  "device": worker => [worker.device, worker.precision].filter(Boolean).join(", "),
  "cores": worker => worker.cpus.join(", ") || "unpinned",
  "tiles encoded": worker => count(worker.tiles_encoded),
});

export function drawWorkers(workers) {
  const ready = workers.filter(worker => worker.state === "ready");
  draw("worker-counts", `${count(ready.length)} of ${count(workers.length)} ready`);
  draw("workers",
    element("tr", {}, ...COLUMNS.map(([name]) => element("th", {}, name))),
    ...workers.toSorted((a, b) => a.node.localeCompare(b.node)).map(worker =>
      element("tr", {"data-key": worker.id},
        ...COLUMNS.map(([name, cell]) => element("td", {"data-label": name}, cell(worker))))));
}
