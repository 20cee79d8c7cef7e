// The gallery's data, and which of it the filters leave. A card is one item, and a row is one of its answers.

const CUT = "cut at the token limit, or in a loop";
const BARS = 8;  // of one question in the spread
const ANY = "";  // in place of a question's key
// A row's key is one of the first two, or stands for its answer. Any text may be an answer, even "failed".
const FAILED = "failed", SKIPPED = "skipped", OTHERS = "others";
const keyOf = answer => `is:${answer}`;
const labelOf = key => key.startsWith(keyOf("")) ? key.slice(keyOf("").length) || "(empty)" : `(${key})`;
const searchable = text => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();

const blocks = [...document.querySelectorAll("script[type='application/json']")];
const [about, ...cards] = blocks.map(block => JSON.parse(block.textContent));
const {questions} = about;
for (const card of cards) {
  for (const row of card.rows) {
    row.card = card;
    row.key = "error" in row ? FAILED : "answer" in row || about.isPerDocument ? keyOf(row.answer ?? "") : SKIPPED;
    // Rounded as a card shows it, so that "up to 57.2" keeps a card that says 57.2%.
    row.percent = "probability" in row ? Math.round(1000 * row.probability) / 10 : null;
  }
  const said = card.rows.flatMap(row => [labelOf(row.key), row.error, row.cut ? CUT : ""]);
  card.words = searchable([card.file, ...card.cells.map(([, text]) => text), ...said].join("\n"));
}

// The answers that get a bar of their own. They do not depend on the filters, so neither does what OTHERS means.
const barred = questions.map(({choices}, place) => {
  const own = cards.flatMap(card => card.rows.filter(row => row.place === place && row.key !== FAILED));
  const counts = tally(own, choices.map(keyOf));
  // Most free text, such as a caption, is given only once, and bars of one each would say nothing.
  const isTelling = ([, count]) => count > 1 || choices.length > 0 || counts.length <= 2;
  return counts.filter(isTelling).slice(0, BARS).map(([key]) => key);
});

const alphabet = new Intl.Collator(undefined, {numeric: true});
const surestFirst = (a, b) => (b.probability ?? -1) - (a.probability ?? -1);
const ORDERS = {
  "input order": () => 0,
  "file name": (a, b) => alphabet.compare(a.card.file, b.card.file),
  "answer": (a, b) => a.place - b.place || alphabet.compare(a.key, b.key) || surestFirst(a, b),
  "most probable": surestFirst,
  "least probable": (a, b) => (a.probability ?? 2) - (b.probability ?? 2),
};

const isTo = (row, question) => question === ANY || questions[row.place].key === question;
const says = (row, key) => key === OTHERS ? ![FAILED, ...barred[row.place]].includes(row.key) : row.key === key;

// The range of probabilities is about the question that the bar shows.
function isInRange({percent}, {least, most}) {
  return !(least || most) || (percent !== null && percent >= Number(least || 0) && percent <= Number(most || 100));
}

// Each filter is the text of its field, and an empty one lets everything through. `answers` has pairs of a question's
// key and an answer's. The one for `spared` is left out, so that its question's other answers can be counted.
function cardsLeft(filters, spared = null) {
  const words = searchable(filters.search).split(/\s+/);
  const chosen = filters.answers.filter(([question]) => question !== spared);
  return cards.filter(({words: own, rows}) => words.every(word => own.includes(word))
    && chosen.every(([question, key]) => rows.some(row => isTo(row, question) && says(row, key)))
    && (!(filters.least || filters.most) || rows.some(row => isTo(row, filters.question) && isInRange(row, filters))));
}

// One question's rows on those cards, whatever they say.
function rowsTo(question, filters) {
  const isRanged = [ANY, question].includes(filters.question);
  const fits = row => isTo(row, question) && (!isRanged || isInRange(row, filters));
  return cardsLeft(filters, question).flatMap(card => card.rows.filter(fits));
}

const chosenAnswer = (filters, question) => filters.answers.find(([it]) => it === question)?.[1] ?? "";
const choosing = (filters, question, key) => [
  ...filters.answers.filter(([it]) => it !== question), ...(key ? [[question, key]] : []),
];

// Pairs of a key and its number of rows, the commonest first. The `listed` keys are there even if no row has them.
function tally(among, listed = []) {
  const counts = new Map(listed.map(key => [key, 0]));
  for (const {key} of among) counts.set(key, (counts.get(key) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]);
}
