// Beside the cards: how each question's answers are spread, as bars that filter, and which columns the cards show.

const titleOf = ({name, text}) => questions.length > 1 ? `${name}: ${text}` : text;

function drawSpread(filters, choose) {
  return questions.map(({key: question}, place) => {
    const asked = rowsTo(question, filters), chosen = chosenAnswer(filters, question);
    const counts = tally(asked, barred[place]), failures = counts.filter(([key]) => key === FAILED);
    const shown = counts.filter(([key]) => barred[place].includes(key));
    const others = counts.length - shown.length - failures.length;

    function filterButton(key, properties, ...children) {
      const answers = choosing(filters, question, key === chosen ? "" : key);
      const onclick = () => choose({answers, question: key === chosen ? ANY : question});
      const own = {id: `bar ${place} ${key}`, ariaPressed: String(key === chosen), onclick};
      return element("button", {...own, ...properties}, ...children);
    }

    function drawBar([key, count]) {
      const percent = 100 * count / (asked.length || 1);
      const bar = filterButton(key, {},
        element("span", {className: key === FAILED ? "label error" : "label"}, labelOf(key)),
        element("span", {className: "amount"}, number(count)),
        element("span", {className: "share"}, `${percent.toFixed(0)}%`),
      );
      bar.style.setProperty("--share", `${percent}%`);
      return bar;
    }

    const rest = counted(others, shown.length ? "other answer" : "different answer");
    return element("section", {},
      element("h2", {title: questions[place].text}, shortened(titleOf(questions[place]), 160)),
      ...shown.map(drawBar),
      (others > 0 || chosen === OTHERS) && filterButton(OTHERS, {className: "rest"}, rest),
      ...failures.map(drawBar),
    );
  });
}

function drawColumns(shown, choose) {
  if (about.columns.length <= CELLS_AT_FIRST) return [];
  function drawBox(column, place) {
    const toggled = about.columns.filter(it => shown.includes(it) !== (it === column));
    const box = {id: `column ${place}`, type: "checkbox", checked: shown.includes(column)};
    return element("label", {}, element("input", {...box, onchange: () => choose(toggled)}), column);
  }
  return [element("section", {}, element("h2", {}, "Columns"), ...about.columns.map(drawBox))];
}
