// How each question's answers are spread, as bars that lead to their cards.

const BARS = 8;  // of one question; the bar's list of answers has the others

function drawSpread(among, filters, choose) {
  return questions.map(({text, choices}, place) => {
    const question = String(place), asked = toQuestion(among, question);
    const counts = tally(asked, choices.map(keyOf));
    const answers = counts.filter(([key]) => key !== FAILED), failures = counts.filter(([key]) => key === FAILED);
    // Most free text, such as a caption, is given only once, and bars of one each would say nothing.
    const isTelling = ([, count]) => count > 1 || choices.length > 0 || answers.length <= 2;
    const shown = answers.filter(isTelling).slice(0, BARS);
    const others = answers.slice(shown.length).filter(([, count]) => count > 0);

    function drawBar([answer, count]) {
      const isChosen = filters.question === question && filters.answer === answer;
      const percent = 100 * count / (asked.length || 1);
      const onclick = () => choose(isChosen ? {question: "", answer: ""} : {question, answer});
      const bar = element("button", {id: `bar ${place} ${answer}`, ariaPressed: String(isChosen), onclick},
        element("span", {className: answer === FAILED ? "label error" : "label"}, labelOf(answer)),
        element("span", {className: "amount"}, number(count)),
        element("span", {className: "share"}, `${percent.toFixed(0)}%`),
      );
      bar.style.setProperty("--share", `${percent}%`);
      return bar;
    }

    const rest = counted(others.length, shown.length ? "other answer" : "different answer");
    const showAll = () => choose({question, answer: ""});
    return element("section", {},
      element("h2", {className: "clipped", title: text}, text),
      ...shown.map(drawBar),
      others.length > 0 && element("button", {id: `rest ${place}`, className: "rest", onclick: showAll}, rest),
      ...failures.map(drawBar),
    );
  });
}
