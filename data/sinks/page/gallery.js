// The filter bar, the pages and the downloads. The view lives in the address, so it outlasts a reload, and Back works.

const CARDS_A_PAGE = 120, LISTED_ANSWERS = 1000, OPTION_LETTERS = 80;
const NO_FILTERS = {search: "", question: ANY, least: "", most: "", answers: []};
const FIELDS = ["search", "question", "least", "most", "order"];
const answerField = question => question === ANY ? "answer" : `answer.${question}`;

let state, matching;  // the fields, the answers, the columns and the page; the rows that they leave
let typedField = null;  // Its next letters join the same step of the history.

function readAddress() {
  const saved = new URLSearchParams(location.hash.slice(1));
  for (const field of FIELDS) $(field).value = saved.get(field) ?? "";  // A field drops what it cannot hold.
  state = {
    ...Object.fromEntries(FIELDS.map(field => [field, $(field).value])),
    answers: [ANY, ...questions.map(it => it.key)].map(it => [it, saved.get(answerField(it))]).filter(([, key]) => key),
    columns: saved.has("column") ? saved.getAll("column") : null,
    page: Math.max(parseInt(saved.get("page")) || 1, 1),
  };
  typedField = null;
  $("viewer").close();
  draw();
}

function change(changes, typed = null) {
  state = {...state, page: 1, ...changes};
  const saved = [
    ...FIELDS.filter(field => state[field]).map(field => [field, state[field]]),
    ...state.answers.map(([question, key]) => [answerField(question), key]),
    ...(state.columns?.length === 0 ? [""] : state.columns ?? []).map(column => ["column", column]),
    ...(state.page > 1 ? [["page", state.page]] : []),
  ];
  history[typed && typed === typedField ? "replaceState" : "pushState"](null, "", `#${new URLSearchParams(saved)}`);
  typedField = typed;
  draw();
}

function draw() {
  const focusedId = document.activeElement.id, columns = state.columns ?? about.columns.slice(0, CELLS_AT_FIRST);
  const asked = rowsTo(state.question, state), answer = chosenAnswer(state, state.question);
  matching = asked.filter(row => !answer || says(row, answer)).toSorted(ORDERS[state.order || "input order"]);
  drawBar(asked, answer);
  const chooseColumns = chosen => change({columns: chosen, page: state.page});
  $("spread").replaceChildren(...drawSpread(state, goTo), ...drawColumns(columns, chooseColumns));
  drawResults(columns);
  $(focusedId)?.focus({preventScroll: true});  // The spread's buttons and the cards are new.
}

function drawBar(asked, answer) {
  // The chosen answer stays on the list even where this question never got it.
  const counts = tally(asked, answer ? [answer] : []).map(it => it[0] === OTHERS ? [OTHERS, matching.length] : it);
  const listed = counts.filter(([key], place) => place < LISTED_ANSWERS || key === answer);
  const option = ([key, count]) => new Option(`${shortened(labelOf(key), OPTION_LETTERS)} (${number(count)})`, key);
  $("answer").replaceChildren(new Option("any", ""), ...listed.map(option));
  $("answer").value = answer;
  for (const field of FIELDS) {
    if ($(field).value !== state[field]) $(field).value = state[field];  // Not while it is being typed.
  }
  const inUse = ["search", "question", "least", "most"].filter(field => state[field]).length + state.answers.length;
  $("unfold").textContent = inUse ? `Filters (${inUse})` : "Filters";
  $("clear").hidden = !inUse;
}

// A card stands where the first of its matching rows does.
function drawResults(columns) {
  const left = [...new Set(matching.map(row => row.card))], marked = new Set(matching);
  const pages = Math.max(Math.ceil(left.length / CARDS_A_PAGE), 1);
  state.page = Math.min(state.page, pages);
  const shown = left.slice((state.page - 1) * CARDS_A_PAGE, state.page * CARDS_A_PAGE);
  const isFiltered = row => marked.has(row) || chosenAnswer(state, questions[row.place].key);
  const isMarked = row => isFiltered(row) && !row.card.rows.every(isFiltered);
  $("cards").replaceChildren(...shown.map((card, place) => drawCard(card, place, columns, isMarked)));
  offerFullText();

  const all = counted(cards.length, "item"), reviewed = reviewedRows().length;
  $("count").value = left.length === cards.length ? all : `${number(left.length)} of ${all}`;
  $("download").textContent = `Download ${counted(matching.length, "row")} as CSV`;
  $("download").disabled = !matching.length;
  $("review").hidden = !matching.some(canCorrect);
  $("corrections").textContent = `Download ${counted(reviewed, "correction")}`;
  $("corrections").hidden = !reviewed;
  for (const paging of document.querySelectorAll(".pages")) {
    const [previous, position, next] = paging.children;
    paging.hidden = pages === 1;
    position.textContent = `Page ${number(state.page)} of ${number(pages)}`;
    Object.assign(previous, {disabled: state.page === 1, onclick: () => turnPage(-1)});
    Object.assign(next, {disabled: state.page === pages, onclick: () => turnPage(1)});
  }
}

function goTo(changes) {
  change(changes);
  $("results").scrollIntoView();
}

function turnPage(by) {
  goTo({page: state.page + by});
  $("results").focus({preventScroll: true});
}

function review() {
  const rows = matching.filter(canCorrect).toSorted(ORDERS["least probable"]);
  view(rows, Math.max(rows.findIndex(row => !correctionOf(row)), 0));
}

function download(kind, lines) {
  const file = new Blob(lines, {type: "text/csv"});
  element("a", {href: URL.createObjectURL(file), download: `${about.stem}-${kind}.csv`}).click();
}

function onInput({target}) {
  const changes = target.id === "answer" ? {answers: choosing(state, state.question, target.value)} : {};
  change({[target.id]: target.value, ...changes}, target.matches("input") ? target.id : null);
  if ($("results").getBoundingClientRect().top < 0) $("results").scrollIntoView();
}

// What is scrolled to, or gets the focus, must stop below the bar.
function noteBarHeight() {
  document.documentElement.style.setProperty("--bar-height", `${$("bar").offsetHeight}px`);
}

document.title = $("title").textContent = about.title;
$("missing").textContent = $("written-last").textContent;
$("question").append(
  new Option("any", ANY),
  ...questions.map(it => new Option(shortened(titleOf(it), OPTION_LETTERS), it.key)),
);
$("order").append(...Object.keys(ORDERS).map((name, place) => new Option(name, place ? name : "")));
$("bar").oninput = onInput;
$("bar").onsubmit = event => event.preventDefault();
$("unfold").onclick = () => $("unfold").ariaExpanded = String($("bar").classList.toggle("unfolded"));
$("clear").onclick = () => {
  change(NO_FILTERS);
  $("results").focus({preventScroll: true});  // The button is gone.
};
$("review").onclick = review;
$("viewer").onclose = draw;
$("download").onclick = () => download("filtered", [about.csvHeader, ...matching.map(row => row.csv)]);
$("corrections").onclick = () => download("corrections", correctionsAsCsv());
addEventListener("hashchange", readAddress);
addEventListener("storage", () => {
  readCorrections();
  draw();
});
addEventListener("resize", offerFullText);
new ResizeObserver(noteBarHeight).observe($("bar"));
readCorrections();
readAddress();
