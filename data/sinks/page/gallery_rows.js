// The gallery's data, and which of it the filters leave. A card is one item, and a row is one of its answers.

const CUT = "cut at the token limit, or in a loop";
const FAILED = "failed";  // the key of a row without an answer
const keyOf = answer => `is:${answer}`;  // Any text may be an answer, even none at all or "failed".
const labelOf = key => key === FAILED ? "(failed)" : key.slice(keyOf("").length) || "(empty)";

const blocks = [...document.querySelectorAll("script[type='application/json']")];
const [{questions, csvHeader}, ...cards] = blocks.map(block => JSON.parse(block.textContent));
const rows = cards.flatMap(card => card.rows.map(row => Object.assign(row, {
  card,
  key: "answer" in row ? keyOf(row.answer) : FAILED,
  // Rounded as a card shows it, so that "up to 57.2" keeps a card that says 57.2%.
  percent: "probability" in row ? Math.round(1000 * row.probability) / 10 : null,
  words: [card.file, ...card.cells.map(([, text]) => text), row.answer, row.error, row.cut ? CUT : ""]
    .join("\n").toLowerCase(),
})));

const alphabet = new Intl.Collator(undefined, {numeric: true});
const surestFirst = (a, b) => (b.probability ?? -1) - (a.probability ?? -1);
const ORDERS = {
  "input order": () => 0,
  "file name": (a, b) => alphabet.compare(a.card.file, b.card.file),
  "answer": (a, b) => a.place - b.place || alphabet.compare(a.key, b.key) || surestFirst(a, b),
  "most probable": surestFirst,
  "least probable": (a, b) => (a.probability ?? 2) - (b.probability ?? 2),
};

// Each filter is the text of its field, and an empty one lets everything through.
function withinSearch({search, least, most}) {
  const words = search.trim().toLowerCase();
  const isLikely = ({percent}) => percent !== null && percent >= Number(least || 0) && percent <= Number(most || 100);
  return rows.filter(row => row.words.includes(words) && (!(least || most) || isLikely(row)));
}

const toQuestion = (among, question) => question ? among.filter(row => row.place === Number(question)) : among;
const withAnswer = (among, answer) => answer ? among.filter(row => row.key === answer) : among;

// Pairs of a key and its number of rows, the commonest first. The `listed` keys are there even if no row has them.
function tally(among, listed = []) {
  const counts = new Map(listed.map(key => [key, 0]));
  for (const {key} of among) counts.set(key, (counts.get(key) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]);
}
