// Each layer's best guess, read through the head.

function guessesPanel(view) {
  const { data, step } = view;
  if (!step || data.inside?.architecture !== "transformer") return null;
  if (!observedLayers(data.inside.stacks.at(-1)).length)
    return panel("guesses", note(t("unobserved.layers")));
  if (!step.guesses.length) return panel("guesses", unobserved(view));
  const before = view.before(3);
  const label = (guess) =>
    guess.token_id === step.token_id ? step.label : labels([...before, guess]).at(-1);
  const cards = step.guesses.map((guess) =>
    el(
      "li",
      { class: guess.token_id === step.token_id && "agrees" },
      el("small", {}, t("layer.number", guess)),
      el("p", {}, token(label(guess)), el("span", {}, percent(guess.probability))),
      guess.chosen_rank && el("small", {}, t("guesses.rank", { rank: whole(guess.chosen_rank) })),
    ),
  );
  return panel("guesses", el("ol", { class: "guesses" }, cards));
}
