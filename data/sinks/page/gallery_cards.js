// One card an item. Users' text only ever becomes a text node, never markup.

const CELLS_AT_FIRST = 3;  // of a manifest's columns, until the reader chooses
const unfolded = new Set();  // the cards that show in full

const $ = id => document.getElementById(id);
const number = count => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
// Texts often differ only at their ends.
const shortened = (text, most) => text.length > most ? `${text.slice(0, most / 2)}…${text.slice(-most / 2)}` : text;

// A child that is false or missing is left out.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// A long name wraps between its parts, and not in the middle of one.
const breakable = name => name.split(/(?<=[_/])|(?=[.#])/).flatMap(part => [part, element("wbr")]);

function drawCard(card, place, columns, isMarked) {
  const [{error}] = card.rows, nameStart = card.file.lastIndexOf("/") + 1;
  const failedWhole = error && card.rows.every(row => row.error === error);
  const more = element("button", {className: "more", hidden: !unfolded.has(card)});
  const figure = element("figure", {},
    drawPicture(card, place),
    element("figcaption", {className: "file"},
      nameStart > 0 && element("span", {className: "folder clipped"}, ...breakable(card.file.slice(0, nameStart))),
      ...breakable(card.file.slice(nameStart)),
    ),
    element("dl", {className: "cells"}, ...card.cells.map(cell => drawCell(cell, columns.includes(cell[0])))),
    failedWhole
      ? element("p", {className: "error clipped"}, error)
      : element("dl", {className: "rows"}, ...card.rows.map(row => drawRow(row, isMarked(row)))),
    more,
  );
  function show(isFull) {
    unfolded[isFull ? "add" : "delete"](card);
    figure.classList.toggle("full", isFull);
    Object.assign(more, {ariaExpanded: String(isFull), textContent: isFull ? "Show less" : "Show in full"});
  }
  more.onclick = () => show(!unfolded.has(card));
  show(unfolded.has(card));
  return figure;
}

function drawPicture(card, place) {
  const images = [card, ...card.more ?? []].map(({thumbnail}) => thumbnail
    ? element("img", {src: thumbnail, alt: card.file})
    : element("span", {className: "placeholder"}, "No picture"));
  const opening = {id: `picture ${place}`, title: "View and correct", onclick: () => view(card.rows)};
  return element("button", {className: "picture", ...opening}, ...images);
}

function drawCell([column, text], isChosen) {
  return element("div", {className: isChosen ? "" : "extra"},
    element("dt", {className: "clipped"}, column),
    element("dd", {className: "clipped"}, text),
  );
}

function drawRow(row, isMarked) {
  const detail = row.detail === "probe" ? "probe" : row.detail ? `${row.detail} detail` : row.page && `page ${row.page}`;
  return element("div", {className: isMarked ? "marked" : ""},
    element("dt", {className: "question clipped"}, titleOf({...questions[row.place], text: row.question})),
    element("dd", {className: `${row.error ? "error" : "answer"} clipped`}, row.error ?? labelOf(row.key)),
    row.percent !== null && element("dd", {className: "probability"}, `${row.percent.toFixed(1)}%`),
    row.cut && element("dd", {className: "cut"}, CUT),
    detail && element("dd", {className: "detail"}, detail),
    verdictOn(row) && element("dd", {className: "verdict clipped"}, verdictOn(row)),
  );
}

// Only the layout tells which text is clipped. All cards are measured before any changes, so it is computed once.
function offerFullText() {
  const isClipped = text => text.scrollHeight > text.clientHeight + 1;
  const figures = [...document.querySelectorAll("figure:not(.full)")];
  const hasMore = figures.map(it => it.querySelector(".extra") || [...it.querySelectorAll(".clipped")].some(isClipped));
  figures.forEach((figure, place) => figure.querySelector(".more").hidden = !hasMore[place]);
}
