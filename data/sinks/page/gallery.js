// The filter bar, the pages and the download. The filters live in the address, so they outlast a reload.

const CARDS_A_PAGE = 120, LISTED_ANSWERS = 1000, OPTION_LETTERS = 80;
const NO_FILTERS = {search: "", question: "", answer: "", least: "", most: ""};
const FIELDS = [...Object.keys(NO_FILTERS), "order"];
const $ = id => document.getElementById(id);

let state, matching;  // the fields and the page; the rows that they leave

function readAddress() {
  const saved = new URLSearchParams(location.hash.slice(1));
  for (const field of FIELDS) $(field).value = saved.get(field) ?? "";  // A field drops what it cannot hold.
  const fields = Object.fromEntries(FIELDS.map(field => [field, $(field).value]));
  state = {...fields, answer: saved.get("answer") ?? "", page: Math.max(parseInt(saved.get("page")) || 1, 1)};
  draw();
}

function change(changes) {
  state = {...state, page: 1, ...changes};
  const saved = Object.entries(state).filter(([field, value]) => field === "page" ? value > 1 : value);
  history.replaceState(null, "", `#${new URLSearchParams(saved)}`);
  draw();
}

function draw() {
  const focusedId = document.activeElement.id;
  const found = withinSearch(state), asked = toQuestion(found, state.question);
  matching = withAnswer(asked, state.answer).toSorted(ORDERS[state.order || "input order"]);
  drawBar(asked);
  $("spread").replaceChildren(...drawSpread(found, state, goTo));
  drawResults();
  $(focusedId)?.focus({preventScroll: true});  // The spread's buttons are new.
}

function drawBar(asked) {
  // The chosen answer stays on the list even where this question never got it.
  const counts = tally(asked, state.answer ? [state.answer] : []);
  const listed = counts.filter(([key], place) => place < LISTED_ANSWERS || key === state.answer);
  const option = ([key, count]) => new Option(`${labelOf(key).slice(0, OPTION_LETTERS)} (${number(count)})`, key);
  $("answer").replaceChildren(new Option("any", ""), ...listed.map(option));
  for (const field of FIELDS) {
    if ($(field).value !== state[field]) $(field).value = state[field];  // Not while it is being typed.
  }
  const inUse = Object.keys(NO_FILTERS).filter(field => state[field]).length;
  $("unfold").textContent = inUse ? `Filters (${inUse})` : "Filters";
  $("clear").hidden = !inUse;
}

// A card stands where the first of its matching rows does.
function drawResults() {
  const left = [...new Set(matching.map(row => row.card))], marked = new Set(matching);
  const pages = Math.max(Math.ceil(left.length / CARDS_A_PAGE), 1);
  state.page = Math.min(state.page, pages);
  const shown = left.slice((state.page - 1) * CARDS_A_PAGE, state.page * CARDS_A_PAGE);
  const isMarked = row => marked.has(row) && !row.card.rows.every(other => marked.has(other));
  $("cards").replaceChildren(...shown.map(card => drawCard(card, isMarked)));
  offerFullText();

  const all = counted(cards.length, "item");
  $("count").value = left.length === cards.length ? all : `${number(left.length)} of ${all}`;
  $("download").textContent = `Download ${counted(matching.length, "row")} as CSV`;
  $("download").disabled = !matching.length;
  $("pages").hidden = pages === 1;
  $("position").textContent = `Page ${number(state.page)} of ${number(pages)}`;
  $("previous").disabled = state.page === 1;
  $("next").disabled = state.page === pages;
}

function goTo(changes) {
  change(changes);
  $("results").scrollIntoView();
}

function turnPage(step) {
  goTo({page: state.page + step});
  $("results").focus({preventScroll: true});
}

function download() {
  const file = new Blob([csvHeader, ...matching.map(row => row.csv)], {type: "text/csv"});
  element("a", {href: URL.createObjectURL(file), download: "answers-filtered.csv"}).click();
}

function onInput({target}) {
  change({[target.id]: target.value});
  if ($("results").getBoundingClientRect().top < 0) $("results").scrollIntoView();
}

// What is scrolled to, or gets the focus, must stop below the bar.
function noteBarHeight() {
  document.documentElement.style.setProperty("--bar-height", `${$("bar").offsetHeight}px`);
}

$("question").append(
  new Option("any", ""),
  ...questions.map(({text}, place) => new Option(text.slice(0, OPTION_LETTERS), place)),
);
$("order").append(...Object.keys(ORDERS).map((name, place) => new Option(name, place ? name : "")));
$("bar").oninput = onInput;
$("bar").onsubmit = event => event.preventDefault();
$("unfold").onclick = () => $("unfold").ariaExpanded = String($("bar").classList.toggle("unfolded"));
$("clear").onclick = () => {
  change(NO_FILTERS);
  $("results").focus({preventScroll: true});  // The button is gone.
};
$("download").onclick = download;
$("previous").onclick = () => turnPage(-1);
$("next").onclick = () => turnPage(1);
addEventListener("hashchange", readAddress);
addEventListener("resize", offerFullText);
new ResizeObserver(noteBarHeight).observe($("bar"));
readAddress();
