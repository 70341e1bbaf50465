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
  return el("p", { class: "about" }, el("b", { dir: "auto" }, escaped(model.name)), rest);
}

function textPanel(view) {
  const { data, steps } = view;
  const everything = [...data.source, ...data.prompt, ...steps];
  const bidi = RIGHT_TO_LEFT.test(joined(everything));
  const written = (tokens) => passage(view, tokens, bidi);
  const caption = (key) => el("span", { class: "caption" }, t(key));
  let lines;
  if (!data.generation) {
    const masks = new Map(steps.map((step) => [step.position, step]));
    lines = [written(data.prompt.map((each) => masks.get(each.position) ?? each))];
  } else if (data.source.length) {
    lines = [
      [caption("text.source"), written(data.source)],
      [caption("text.output"), written(steps)],
    ];
  } else {
    lines = [[data.prompt[0].position > 0 && "… ", written([...data.prompt, ...steps])]];
  }
  return panel(
    data.generation ? "text" : steps.length ? "masks" : "tokens",
    el(
      "div",
      { class: classes("passage", bidi && "bidi"), "data-key": "passage" },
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
    everything.some(hasBytes) && note(t("text.bytes")),
    data.ending && endingLine(data.ending),
    data.generation && results(data),
  );
}

/** Tokens of the input and steps, in order. Those that share a character stand under it. */
function passage(view, tokens, bidi) {
  // Letters must not join across tokens whose text leaves out the spaces, as BERT's does.
  const spaced = tokens.some(({ text }) => text.includes(" "));

  function piece(each, content, more) {
    if (!("index" in each)) return el("span", { class: "piece", ...more }, content);
    // A browser reorders and joins letters across spans, but never across buttons.
    const [tag, role] = bidi ? ["span", { role: "button" }] : ["button", { type: "button" }];
    return el(tag, { class: "piece", ...role, ...stepAttributes(view, each), ...more }, content);
  }

  function single(each) {
    const cursive = spaced && /\p{sc=Arabic}|\p{sc=Syriac}/u.test(each.text);
    return piece(each, flowing(each.text || "∅"), cursive && { class: "piece cursive" });
  }

  function character(group) {
    const text = joined(group);
    const bytes = (each) => escaped(each.text).replaceAll("\\x", " ").trim();
    const box = el(
      "span",
      { class: classes("character", /^[\0-\u07ff]+$/.test(text) && "narrow") },
      el("bdi", {}, escaped(text)),
      el(
        "small",
        { dir: "ltr" },
        group.map((each) => piece(each, bytes(each), { "aria-label": each.label })),
      ),
    );
    return bidi ? directed(text, box) : box;
  }

  return groups(tokens).map((group) => [
    group.length > 1 ? character(group) : single(group[0]),
    group.some(({ text }) => text.includes("\n")) && el("br"),
  ]);
}

function stepAttributes(view, step) {
  const current = step === view.step;
  return {
    "data-key": `step-${step.index}`,
    "aria-current": current && "step",
    tabindex: current ? 0 : -1,
    title: step.token_id !== null && percent(Math.exp(step.logprob ?? -Infinity)),
    "--share": shade(Math.min(1, Math.abs(step.logprob ?? Infinity) / MOST_SURPRISAL)),
    onclick: () => view.open(step.index),
  };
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
  return hypothesesTable(hypotheses, hypotheses.length > 1 ? "text.results" : "text.result");
}

function hypothesesTable(hypotheses, title) {
  const call = ({ function: { name, arguments: given } }) =>
    el("p", {}, el("code", {}, verbatim(`${name}(${JSON.stringify(given)})`)));
  const rows = hypotheses.map(({ score, text, tool_calls: calls = [] }) =>
    el(
      "tr",
      {},
      el("td", {}, fixed(score, 3)),
      el("td", {}, el("p", { dir: "auto" }, flowing(text)), calls.map(call)),
    ),
  );
  return el(
    "table",
    { class: "hypotheses" },
    headings(t("text.score"), t(title)),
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
  // The characters before the one that this step has a part in.
  const context = groups([...view.before(20), ...steps.slice(step.index, step.index + 4)]);
  const own = context.findIndex((group) => group.includes(step));
  const before = joined(context.slice(0, own).slice(-5).flat());

  function jump(target) {
    const name = target.dataset.panel;
    function go() {
      target.querySelector("h2").focus({ preventScroll: true });
      target.scrollIntoView();
    }
    return el(
      "button",
      { type: "button", "data-key": `${name}-link`, onclick: go },
      t(`${name}.link`),
    );
  }

  return el(
    "nav",
    { class: "stepper" },
    move("previous", "←", step.index - 1),
    move("next", "→", step.index + 1),
    el(
      "p",
      {},
      el("b", {}, t(data.generation ? "step" : "mask", step)),
      el(
        "bdi",
        {},
        el("span", { class: "before" }, flowing(before), " "),
        directed(step.label, token(step.label)),
      ),
    ),
    el("div", { class: "jumps" }, panels.map(jump)),
  );
}
