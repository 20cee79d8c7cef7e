// One card an item. Users' text only ever becomes a text node, never markup.

const CELLS_AT_FIRST = 3;  // of a manifest's columns; the rest come with "Show in full"

const number = count => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

// A child that is false or missing is left out.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// A long name wraps between its parts, and not in the middle of one.
const breakable = name => name.split(/(?<=[_/])|(?=[.#])/).flatMap(part => [part, element("wbr")]);

function drawCard(card, isMarked) {
  const [{error}] = card.rows;
  const failedWhole = error && card.rows.every(row => row.error === error);
  const figure = element("figure", {},
    drawPicture(card),
    element("figcaption", {className: "file clipped"}, ...breakable(card.file)),
    card.cells.length > 0 && element("dl", {className: "cells"}, ...card.cells.map(drawCell)),
    failedWhole
      ? element("p", {className: "error clipped"}, error)
      : element("dl", {className: "rows"}, ...card.rows.map(row => drawRow(row, isMarked(row)))),
    element("button", {className: "more", ariaExpanded: "false", hidden: true, onclick: toggle}, "Show in full"),
  );
  function toggle({target}) {
    const isFull = figure.classList.toggle("full");
    Object.assign(target, {ariaExpanded: String(isFull), textContent: isFull ? "Show less" : "Show in full"});
  }
  return figure;
}

function drawPicture({thumbnail, link, file}) {
  if (!thumbnail) return element("div", {className: "picture placeholder"}, "No picture");
  const image = element("img", {src: thumbnail, alt: file});
  const opening = {href: link, target: "_blank", rel: "noreferrer", title: "Open in full size"};
  return element(link ? "a" : "div", {className: "picture", ...(link && opening)}, image);
}

function drawCell([column, text], place) {
  return element("div", {className: place < CELLS_AT_FIRST ? "" : "extra"},
    element("dt", {className: "clipped"}, column),
    element("dd", {className: "clipped"}, text),
  );
}

function drawRow(row, isMarked) {
  return element("div", {className: isMarked ? "marked" : ""},
    element("dt", {className: "question clipped"}, row.question),
    element("dd", {className: `${row.error ? "error" : "answer"} clipped`}, row.error ?? labelOf(row.key)),
    row.percent !== null && element("dd", {className: "probability"}, `${row.percent.toFixed(1)}%`),
    row.cut && element("dd", {className: "cut"}, CUT),
    row.detail && element("dd", {className: "detail"}, `${row.detail} detail`),
  );
}

// Only the layout tells which text is clipped. All cards are measured before any changes, so it is computed once.
function offerFullText() {
  const isClipped = text => text.scrollHeight > text.clientHeight + 1;
  const figures = [...document.querySelectorAll("figure:not(.full)")];
  const hasMore = figures.map(it => it.querySelector(".extra") || [...it.querySelectorAll(".clipped")].some(isClipped));
  figures.forEach((figure, place) => figure.querySelector(".more").hidden = !hasMore[place]);
}
