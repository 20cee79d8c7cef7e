// One answer at a time beside its picture in large, to be confirmed or corrected by mouse or keyboard.

const NUMBERED_CHOICES = 9;
const KEYS = {ArrowLeft: "earlier", ArrowRight: "later", Backspace: "undo", Delete: "undo"};
let queue = [], position = 0;

function view(rows, first = 0) {
  [queue, position] = [rows, first];
  $("viewer").showModal();
  drawViewer();
}

function step(by) {
  position = Math.min(Math.max(position + by, 0), queue.length - 1);
  drawViewer();
}

function decide(answer) {
  correct(queue[position], answer);
  step(answer ? 1 : 0);
}

function drawViewer() {
  const row = queue[position], {card} = row, percent = row.percent === null ? "" : ` (${row.percent.toFixed(1)}%)`;
  $("large").replaceChildren(...[card, ...card.more ?? []].map(picture => drawLarge(picture, card.file)));
  $("viewed").replaceChildren(...breakable(card.file));
  $("viewed-cells").replaceChildren(...card.cells.map(cell => drawCell(cell, true)));
  $("asked").textContent = titleOf({...questions[row.place], text: row.question});
  $("said").textContent = row.error ?? labelOf(row.key) + percent + (row.page ? `, on page ${row.page}` : "");
  $("verdict").value = canKeep ? verdictOn(row) ?? "" : "This browser keeps nothing: download before you leave.";
  $("decision").replaceChildren(...canCorrect(row) ? drawDecision(row) : []);
  $("place").textContent = `${number(position + 1)} of ${number(queue.length)}`;
  $("earlier").disabled = position === 0;
  $("later").disabled = position === queue.length - 1;
  $("undo").hidden = !correctionOf(row);
  $("keys").hidden = !canCorrect(row) || !questions[row.place].choices.length;
  ($("decision").querySelector("[aria-pressed=true], input") ?? $("close")).focus();
}

// The file itself replaces the gallery's own picture only once it has loaded, since it may have been moved.
function drawLarge({thumbnail, link, isPlain}, name) {
  const image = element("img", {src: thumbnail, alt: name});
  if (link && isPlain) element("img", {referrerPolicy: "no-referrer", src: link, onload: () => image.src = link});
  return element("div", {},
    thumbnail ? image : element("p", {className: "placeholder"}, "No picture"),
    link && element("a", {href: link, target: "_blank", rel: "noreferrer"}, "Open the file"),
  );
}

function drawDecision(row) {
  const {choices} = questions[row.place], current = correctionOf(row) ?? row.answer ?? "";
  if (choices.length) {
    return choices.map((choice, place) => element("button",
      {ariaPressed: String(choice === current), onclick: () => decide(choice)},
      place < NUMBERED_CHOICES && element("kbd", {ariaHidden: "true"}, String(place + 1)),
      choice,
    ));
  }
  const field = element("input", {value: current, ariaLabel: "The right answer"});
  const onsubmit = event => {
    event.preventDefault();
    decide(field.value === current.replace(/[\r\n]/g, "") ? current : field.value.trim());  // A field has one line.
  };
  return [element("form", {onsubmit}, field, element("button", {}, "Save"))];
}

$("viewer").onkeydown = event => {
  if (event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
  const numbered = /^[1-9]$/.test(event.key) && $("decision").querySelectorAll(":scope > button")[event.key - 1];
  const button = numbered || $(KEYS[event.key]);
  if (button) {
    event.preventDefault();
    button.click();
  }
};
$("earlier").onclick = () => step(-1);
$("later").onclick = () => step(1);
$("undo").onclick = () => decide("");
$("close").onclick = () => $("viewer").close();
