
// Whenever an input changes, the request in flight is dropped and a new one is sent.
(() => {
  "use strict";

  const SLIDING_MS = 150;
  const TYPING_MS = 600;
  const MOST_BITS = Math.log2(1000); // the deepest colour, as in an explanation
  const NEUTRAL = { top_k: 0, top_p: 1 };

  const { el } = nextok;
  const find = (selector) => document.querySelector(selector);
  const all = (selector) => [...document.querySelectorAll(selector)];
  const say = (key) => PLAYGROUND_WORDS[key][nextok.language() === "zh" ? 1 : 0];
  const [form, result, sliders] = [find("#inputs"), find("#result"), all(".slider input")];
  const inputs = form.elements;

  let model, timer, inFlight, score;
  let [mode, key, problem] = ["explain", "", null];

  async function call(path, fields, signal) {
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const request = fields ? { method: "POST", body: JSON.stringify(fields) } : {};
    const response = await fetch(`playground/${path}`, { ...request, headers, signal });
    const content = await response.json();
    if (response.ok) return content;
    throw Object.assign(new Error(content.error.message), { status: response.status });
  }

  function report(error) {
    find("#key").hidden = error?.status !== 401;
    if (!error) problem = null;
    else if (error.status === 401) problem = key ? () => say("key.wrong") : null;
    else problem = () => (error.status ? error.message : say("unreachable"));
    label();
  }

  async function connect() {
    try {
      model = await call("model");
    } catch (error) {
      return report(error);
    }
    const isMasked = model.kind === "masked";
    inputs.prompt.value = isMasked ? `The capital of France is ${model.mask}.` : "Once upon a time, there was a";
    inputs.text.value = "The quick brown fox jumps over the lazy dog.";
    if (model.kind === "encoder-decoder") {
      inputs.prompt.value = inputs.context.value = "translate English to German: The house is small.";
      inputs.text.value = "Das Haus ist klein.";
      inputs.temperature.value = 0;
    }
    inputs.mask.hidden = !isMasked;
    find("#chat").hidden = !model.chats;
    find("#options").hidden = !model.generates;
    find(".modes").hidden = model.kind === "encoder";
    form.hidden = false;
    report(null);
    schedule(0);
  }

  function fields() {
    if (mode === "score") return { text: inputs.text.value, context: inputs.context.value };
    const options = model.generates ? [...sliders, inputs.seed] : [];
    const values = Object.fromEntries(options.map((input) => [input.name, Number(input.value)]));
    return { prompt: inputs.prompt.value, chat: inputs.chat.checked, ...values };
  }

  function schedule(delay) {
    clearTimeout(timer);
    inFlight?.abort(); // the server stops its work when the connection closes
    result.ariaBusy = true;
    timer = setTimeout(run, delay);
    label();
  }

  async function run() {
    const { signal } = (inFlight = new AbortController());
    score = null;
    try {
      const content = await call(mode, fields(), signal);
      if (mode === "score") score = content;
      else showExplanation(content);
      report(null);
    } catch (error) {
      if (signal.aborted) return;
      result.replaceChildren();
      report(error);
    }
    result.ariaBusy = false;
  }

  /** The step that was open stays open, so that a slider's effect on it can be watched. */
  function showExplanation(explanation) {
    const step = result.querySelector(".piece[aria-current]")?.dataset.key;
    nextok.render(result, explanation);
    result.querySelector(`[data-key="${step}"]:not([aria-current])`)?.click();
  }

  /** Writes everything that depends on the language or the inputs. */
  function label() {
    for (const each of all("[data-word]")) each.textContent = say(each.dataset.word);
    find("#problem").hidden = !problem;
    find("#problem").textContent = problem?.() ?? "";
    if (!model) return;

    const hasSource = model.kind === "encoder-decoder";
    const action = model.generates ? "generate" : model.kind === "masked" ? "fill" : "encode";
    inputs.mode[0].textContent = say(`mode.${action}`);
    for (const button of inputs.mode) button.ariaPressed = button.value === mode;
    for (const each of all("[data-mode]")) each.hidden = each.dataset.mode !== mode;
    find("#prompt-label").textContent = say(hasSource ? "source" : model.generates ? "prompt" : "text");
    find("#context-label").textContent = say(hasSource ? "source" : "context");

    for (const { name, value, previousElementSibling: output } of sliders) {
      output.value = Number(value) === NEUTRAL[name] ? say("off") : value;
    }
    const samples = inputs.temperature.value > 0;
    const searches = inputs.num_beams.value > 1 ? ["beam", "sampled_beam"] : ["greedy", "sampling"];
    find("#search").textContent = say(`search.${searches[Number(samples)]}`);
    find("#options").classList.toggle("greedy", !samples);
    if (score) result.replaceChildren(el("p", { class: "about" }, el("b", {}, model.name)), scorePanel(score));
  }

  function scorePanel({ tokens, pseudo, ...figures }) {
    const shown = (value, digits) => value?.toLocaleString("en", { maximumFractionDigits: digits }) ?? "–";
    const names = ["logprob", "perplexity", "bits_per_char", "count", ...(figures.unknown ? ["unknown"] : [])];
    const figure = (name) => el("div", {}, el("dt", {}, say(`score.${name}`)), el("dd", {}, shown(figures[name], 2)));
    const token = ({ text, logprob }) => {
      const bits = logprob === null ? null : Math.abs(logprob) / Math.LN2;
      const box = el("bdi", { "--share": Math.min(1, bits / MOST_BITS) }, text.replaceAll("\n", "↵"));
      return [el("mark", {}, box, el("small", {}, bits?.toFixed(1) ?? "–")), text.includes("\n") && el("br")];
    };
    return el(
      "section",
      { class: "panel scored" },
      el("h2", {}, say("score.title")),
      el("p", { class: "note" }, say(pseudo ? "score.pseudo" : "score.note")),
      el("dl", { class: "figures" }, names.map(figure)),
      el("div", { class: "passage" }, tokens.map(token)),
    );
  }

  form.addEventListener("input", ({ target }) => schedule(target.matches("textarea") ? TYPING_MS : SLIDING_MS));
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("click", ({ target }) => {
    if (!target.matches("button")) return;
    if (target.name === "mode") mode = target.value;
    if (target.name === "again") inputs.seed.value = Number(inputs.seed.value) + 1;
    if (target.name === "mask") {
      const { prompt } = inputs;
      prompt.setRangeText(model.mask, prompt.selectionStart, prompt.selectionEnd, "end");
      prompt.focus();
    }
    schedule(0);
  });
  find("#key").addEventListener("submit", (event) => {
    event.preventDefault();
    key = event.target.elements.key.value;
    connect();
  });
  document.addEventListener("nextok:language", label);

  find("header").append(nextok.switches());
  label();
  connect();
})();
