// The text, coloured by surprisal, and the bar that moves from step to step.

const MOST_SURPRISAL = Math.log(1000); // the deepest colour

function aboutLine({ data }) {
  const { model, inside, search } = data;
  const recurrent = ["rnn", "lstm"].includes(inside?.architecture);
  const facts = [
    t(`kind.${recurrent ? inside.architecture : model.kind}`),
    t("about.vocabulary", { size: whole(model.vocab_size) }),
    search && t(`search.${search}`),
  ];
  const rest = facts.filter(Boolean).map((fact) => ` · ${fact}`);
  return el("p", { class: "about" }, el("b", {}, escaped(model.name)), rest);
}

function textPanel(view) {
  const { data, steps } = view;
  const given = (each) => [el("span", { class: "piece" }, escaped(each.text)), lineEnd(each)];
  const chosen = (step) => [stepButton(view, step), lineEnd(step)];
  const caption = (key) => el("span", { class: "caption" }, t(key));
  let lines;
  if (!data.generation) {
    const masks = new Map(steps.map((step) => [step.position, step]));
    lines = [
      data.prompt.map((each) =>
        masks.has(each.position) ? chosen(masks.get(each.position)) : given(each),
      ),
    ];
  } else if (data.source.length) {
    lines = [
      [caption("text.source"), data.source.map(given)],
      [caption("text.output"), steps.map(chosen)],
    ];
  } else {
    lines = [[data.prompt[0].position > 0 && "… ", data.prompt.map(given), steps.map(chosen)]];
  }
  return panel(
    data.generation ? "text" : steps.length ? "masks" : "tokens",
    el(
      "div",
      { class: "passage", "data-key": "passage" },
      lines.map((line) => el("p", {}, line)),
    ),
    steps.length > 0 &&
      el(
        "p",
        { class: "legend" },
        t("text.expected"),
        el("span", { class: "ramp" }),
        t("text.surprising"),
      ),
    [...data.source, ...data.prompt, ...steps].some(hasBytes) && note(t("text.bytes")),
    data.ending && endingLine(data.ending),
    data.generation && results(data),
  );
}

function hasBytes({ text }) {
  return /\\x[89a-f][0-9a-f]/.test(text);
}

function lineEnd({ text }) {
  return text.includes("\n") && el("br");
}

function stepButton(view, step) {
  const current = step === view.step;
  return el(
    "button",
    {
      type: "button",
      class: "piece",
      "data-key": `step-${step.index}`,
      "aria-current": current && "step",
      tabindex: current ? 0 : -1,
      title: step.token_id !== null && percent(Math.exp(step.logprob ?? -Infinity)),
      "--share": shade(Math.min(1, Math.abs(step.logprob ?? Infinity) / MOST_SURPRISAL)),
      onclick: () => view.open(step.index),
    },
    escaped(step.text) || "∅",
  );
}

function endingLine({ reason, detail }) {
  const shown = typeof detail === "string" ? token(detail) : whole(detail);
  return el(
    "p",
    { class: "ending" },
    el("b", {}, t("ending")),
    phrase(`ending.${reason}`, { detail: shown }),
  );
}

/** The finished texts, if there are several, or if pieces of characters make the one hard to read. */
function results({ generation: { hypotheses }, steps }) {
  if (hypotheses.length === 1 && !steps.some(hasBytes)) return null;
  const rows = hypotheses.map(({ score, text }) =>
    el("tr", {}, el("td", {}, fixed(score, 3)), el("td", { dir: "auto" }, escaped(text))),
  );
  return el(
    "table",
    { class: "hypotheses" },
    headings(t("text.score"), t(hypotheses.length > 1 ? "text.results" : "text.result")),
    el("tbody", {}, rows),
  );
}

/** `panels` are those that it links to. */
function stepper(view, panels) {
  const { data, step, steps } = view;
  if (!step) return null;
  const move = (key, arrow, index) =>
    el(
      "button",
      {
        type: "button",
        "data-key": key,
        "aria-label": t(`step.${key}`),
        "aria-disabled": String(!steps[index]),
        onclick: () => view.open(index),
      },
      arrow,
    );
  const prompt = data.source.length ? [] : data.prompt;
  const before = data.generation ? [...prompt, ...steps.slice(0, step.index)].slice(-5) : [];
  const jump = (target) =>
    el(
      "button",
      { type: "button", onclick: () => target.scrollIntoView() },
      t(`${target.dataset.panel}.link`),
    );
  return el(
    "nav",
    { class: "stepper" },
    move("previous", "←", step.index - 1),
    move("next", "→", step.index + 1),
    el(
      "p",
      {},
      el("b", {}, t(data.generation ? "step" : "mask", step)),
      el("bdi", { class: "before" }, escaped(before.map((each) => each.text).join("")), " "),
      token(step.text),
    ),
    el("div", { class: "jumps" }, panels.map(jump)),
  );
}
