// One step: the candidates through each stage, from the model's logits to the choice.

// The options whose values head a stage's column.
const SETTINGS_OF_STAGE = {
  repetition_penalty: ["repetition_penalty"],
  presence_frequency_penalty: ["presence_penalty", "frequency_penalty"],
  min_new_tokens: ["min_new_tokens"],
  no_repeat_ngram_size: ["no_repeat_ngram_size"],
  temperature: ["temperature"],
  top_k: ["top_k"],
  top_p: ["top_p"],
  min_p: ["min_p"],
};
const GRAMMARS = ["json_schema", "regex", "choices", "grammar", "tools"];
const FILTERS = new Set(["top_k", "top_p", "min_p", "beam_minimum"]);
const FOR_EVERY_TOKEN = new Set(["temperature", "log_softmax"]);

function candidatesPanel(view) {
  const { data, step } = view;
  if (!step) return null;
  if (!step.candidates.length)
    return panel("candidates", figures(data, step), note(t("unobserved")));
  const stages = step.stages.map((stage, index) => {
    const settings = (SETTINGS_OF_STAGE[stage.name] ?? []).map((name) => data.options[name].value);
    const title = [t(`stage.${stage.name}`), settings.join(", ")].join(" ").trim();
    const changes = ({ logits }) => logits[index] !== null && logits[index] !== logits[index - 1];
    const showsLogits = !FILTERS.has(stage.name) && step.candidates.some(changes);
    return { ...stage, index, title, showsLogits };
  });
  const ngram = data.model.kind === "n-gram";
  const inForce = ({ value, used } = {}) => used && value && value.length !== 0;
  const options = GRAMMARS.filter((name) => inForce(data.options[name])).join(", ");
  const meaning = ({ name }) =>
    t(name === "model" && ngram ? "stage.counts.note" : `stage.${name}.note`, { options });
  const choice = step.token_id === null ? "blocked" : (data.search ?? "mask");
  return panel(
    "candidates",
    figures(data, step),
    stages.length > 1 && note(t("candidates.stages")),
    scrolling("candidates", candidatesTable(view, stages)),
    el(
      "ol",
      { class: "stages" },
      stages.map((stage) =>
        el("li", {}, el("b", {}, stage.title), t("colon"), meaning(stage), removals(view, stage)),
      ),
      el("li", {}, el("b", {}, t("choice")), t("colon"), t(`choice.${choice}`)),
    ),
  );
}

/** The likeliest of the tokens that a stage removed, which the table may have no row for. */
function removals(view, { removed, best_removed: best }) {
  if (!removed) return null;
  const before = view.before(3);
  const item = (each) =>
    el("span", {}, token(labels([...before, each]).at(-1)), " ", percent(each.probability));
  return el(
    "p",
    { class: "removals" },
    t("candidates.removals", { count: whole(removed) }),
    best.map(item),
    removed > best.length && t("more", { count: whole(removed - best.length) }),
  );
}

function figures(data, step) {
  if (step.token_id === null) return null;
  const figure = (name, value, values) =>
    el(
      "div",
      {},
      el("dt", {}, t(`figure.${name}`)),
      el("dd", {}, value),
      el("dd", {}, t(`figure.${name}.note`, values)),
    );
  const { index, logprob, total, entropy } = step;
  const earlier = index ? data.steps[index - 1].total : 0;
  const surprisal = logprob === null ? "∞" : fixed(-logprob);
  const addsUp = fixed(Number(earlier?.toFixed(2)) + Number(logprob?.toFixed(2))) === fixed(total);
  const sum = `${fixed(earlier)} + (${fixed(logprob)}) ${addsUp ? "=" : "≈"} ${fixed(total)}`;
  const choices = Math.exp(entropy);
  return el(
    "dl",
    { class: "figures" },
    figure("probability", percent(Math.exp(logprob ?? -Infinity)), { surprisal }),
    figure("entropy", t("nats", { value: fixed(entropy) }), {
      choices: choices < 10 ? choices.toFixed(1) : whole(choices),
    }),
    data.generation && figure("total", sum),
  );
}

function candidatesTable(view, stages) {
  const { data, step } = view;
  const before = view.before(3);
  // Under beam search, the other continuations of this very hypothesis.
  const level = data.beams[step.index] ?? [];
  const parent = level.find(({ best }) => best)?.parent;
  const rivals = level.filter((node) => node.parent === parent);
  const heading = (stage) => [
    el("b", {}, `${stage.index + 1}. ${stage.title}`),
    el("span", {}, t(stage.showsLogits ? "candidates.both" : "candidates.probability")),
  ];
  const cell = ({ logits, probabilities }, { name, index, showsLogits }) => {
    if (logits[index] === null) {
      return el("td", { class: "removed" }, logits[index - 1] !== null && t("candidates.removed"));
    }
    const moved = index > 0 && !FOR_EVERY_TOKEN.has(name) && logits[index] !== logits[index - 1];
    const logit = el("span", { class: classes("logit", moved && "moved") }, fixed(logits[index]));
    return el("td", {}, bar(probabilities[index], showsLogits && logit));
  };
  const rows = step.candidates.map((candidate) => {
    const chosen = candidate.token_id === step.token_id;
    const label = chosen ? step.label : labels([...before, candidate]).at(-1);
    const rival = !chosen && rivals.find((node) => node.token_id === candidate.token_id);
    return el(
      "tr",
      { class: classes(chosen && "chosen", candidate.removed_by && "out") },
      el(
        "th",
        { scope: "row" },
        token(candidate.text),
        label !== candidate.text && el("bdi", {}, spelled(label)),
        el("small", { class: "id" }, `#${candidate.token_id}`),
        chosen && el("small", {}, t("candidates.chosen")),
        rival && el("small", {}, t(`fate.${rival.fate}`)),
      ),
      stages.map((stage) => cell(candidate, stage)),
    );
  });
  const others = ({ index, remaining }) => {
    const listed = step.candidates.filter(({ logits }) => logits[index] !== null);
    const share = listed.reduce((sum, { probabilities }) => sum + probabilities[index], 0);
    return remaining > listed.length ? percent(Math.max(1e-9, 1 - share)) : "—";
  };
  const footer = (key, value) =>
    el(
      "tr",
      {},
      el("th", { scope: "row" }, t(key)),
      stages.map((stage) => el("td", {}, bar(0, stage.showsLogits && el("span"), value(stage)))),
    );
  return el(
    "table",
    { class: classes("candidates", stages.length > 3 && "crowded"), "--stages": stages.length },
    el(
      "thead",
      {},
      el(
        "tr",
        {},
        el("th", {}, el("b", {}, t("token"))),
        stages.map((stage) => el("th", {}, heading(stage))),
      ),
    ),
    el("tbody", {}, rows),
    el(
      "tfoot",
      {},
      footer("candidates.others", others),
      footer("candidates.remaining", (stage) => whole(stage.remaining)),
      footer("figure.entropy", (stage) => fixed(stage.entropy)),
    ),
  );
}
