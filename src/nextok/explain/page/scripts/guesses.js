// Each layer's best guess, read through the head.

function guessesPanel({ data, step }) {
  if (!step || data.inside?.architecture !== "transformer") return null;
  if (!step.guesses.length) return panel("guesses", note(t("unobserved")));
  const cards = step.guesses.map((guess) =>
    el(
      "li",
      { class: guess.token_id === step.token_id && "agrees" },
      el("small", {}, t("layer.number", guess)),
      el("p", {}, token(guess.text), el("span", {}, percent(guess.probability))),
      guess.chosen_rank && el("small", {}, t("guesses.rank", { rank: whole(guess.chosen_rank) })),
    ),
  );
  return panel("guesses", el("ol", { class: "guesses" }, cards));
}
