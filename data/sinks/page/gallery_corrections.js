// The right answers that a person has given. The browser keeps them, each under a name of its own, so tabs can share them.

const FORMULA = /^(?:[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])/;
const storedName = row => JSON.stringify([location.pathname, row.card.file, questions[row.place].key, row.question]);

// A browser that keeps nothing throws here. The corrections then last as long as the page.
const corrections = new Map();
let canKeep = true;

function readCorrections() {
  try {
    const stored = Object.entries(localStorage);
    corrections.clear();
    for (const [name, answer] of stored) corrections.set(name, answer);
  } catch {
    canKeep = false;
  }
}

const correctionOf = row => corrections.size ? corrections.get(storedName(row)) : undefined;
const canCorrect = row => about.takesCorrections && ![FAILED, SKIPPED].includes(row.key);
const reviewedRows = () => corrections.size ? cards.flatMap(card => card.rows.filter(correctionOf)) : [];

// An empty answer takes the correction back.
function correct(row, answer) {
  if (answer) corrections.set(storedName(row), answer);
  else corrections.delete(storedName(row));
  try {
    if (answer) localStorage.setItem(storedName(row), answer);
    else localStorage.removeItem(storedName(row));
  } catch {
    canKeep = false;
  }
}

function verdictOn(row) {
  const answer = correctionOf(row);
  return answer && (keyOf(answer) === row.key ? "Confirmed" : `Corrected to ${answer}`);
}

// A download lands in another folder, so it names each file by its whole address.
function addressOf({source}, name) {
  if (!source || /^\w+:\/\//.test(source)) return source ?? name;
  const [path] = source.split("#");
  return new URL(path, location).href + source.slice(path.length);
}

// It has only what a person has looked at, since the model's own answers would score as right.
function correctionsAsCsv() {
  const truths = questions.map(({name}) => questions.length > 1 ? `truth_${name}` : "truth");
  const carried = about.columns.filter(column => !["file", ...truths].includes(column));
  const lines = [...new Set(reviewedRows().map(row => row.card))].map(card => {
    const addresses = [card, ...card.more ?? []].map(picture => addressOf(picture, card.file));
    const cells = new Map(card.cells), rows = questions.map((_, place) => card.rows.find(it => it.place === place));
    const file = addresses.length > 1 ? JSON.stringify(addresses) : addresses[0];
    return [file, ...carried.map(column => cells.get(column)), ...rows.map(row => row && correctionOf(row))];
  });
  const guarded = text => FORMULA.test(text) && !/^[+-]?\d+(\.\d+)?$/.test(text) ? `'${text}` : text;
  const line = cells => `${cells.map(text => `"${guarded(text ?? "").replaceAll('"', '""')}"`).join(",")}\r\n`;
  return ["\ufeff", ...[["file", ...carried, ...truths], ...lines].map(line)];
}
