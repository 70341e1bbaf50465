// The page does one thing at a time: whatever is asked for next drops the request in flight.

const SLIDING_MS = 150;
const TYPING_MS = 600;
const WATCHING_MS = 3000; // for a server that has restarted with another model
const NEUTRAL = { top_k: 0, top_p: 1 };
const FOR_A_SOURCE = { temperature: 0, max_new_tokens: 128 };
const SEEDS = 2n ** 64n;
const HINTS = ["stopped", "empty", "no_mask"]; // problems that are nobody's fault
const PASSING = ["stopped", "unreachable", "busy", "failed", "other"]; // and those worth another try

const result = find("#result");
const controls = all(":is(#inputs, #chat) :is(input, textarea, select)");
const inputs = Object.fromEntries(controls.map((each) => [each.name, each]));
const saved = { edits: {}, turns: [], ...restore() }; // `edits` has the fields that the user has changed
let model, job, problem, retry, score;

/** What outlasts a reload. A browser may refuse to store anything. */
function restore() {
  try {
    return JSON.parse(sessionStorage.getItem("nextok"));
  } catch {}
}

function save() {
  saved.theme = document.documentElement.dataset.theme;
  try {
    sessionStorage.setItem("nextok", JSON.stringify(saved));
  } catch {}
}

function enter(name, value) {
  saved.edits[name] = inputs[name].value = value;
}

/** A field that the user has not changed has a sample that suits the model. */
function fill() {
  const samples = model.samples[nextok.language()] ?? Object.values(model.samples)[0];
  const defaults = { ...samples, ...(model.kind === "encoder-decoder" && FOR_A_SOURCE) };
  for (const [name, input] of Object.entries(inputs)) {
    if (input.options) input.replaceChildren(...model.languages.map((code) => el("option", {}, code)));
    const isKept = name in saved.edits && (!input.options || model.languages.includes(saved.edits[name]));
    const value = isKept ? saved.edits[name] : (defaults[name] ?? input.defaultValue);
    if (input.value !== value) input.value = value;
  }
}

function modes() {
  return [model.chats && "chat", "explain", model.kind !== "encoder" && "score"].filter(Boolean);
}

function mode() {
  return model && (modes().includes(saved.mode) ? saved.mode : modes()[0]);
}

function seed() {
  const digits = inputs.seed.value.normalize("NFKC").trim(); // an IME may type them at full width
  return /^\d+$/.test(digits) && BigInt(digits) < SEEDS ? BigInt(digits) : null;
}

function nextSeed() {
  enter("seed", String(((seed() ?? 0n) + 1n) % SEEDS));
}

function languages() {
  const { source_lang, target_lang } = inputs;
  return model.languages.length ? { source_lang: source_lang.value, target_lang: target_lang.value } : {};
}

/** None is left to a default, since a chat and its explanation have different ones. */
function options() {
  if (!model.generates) return {};
  if (seed() === null) throw new Problem("seed");
  const sliders = all(".slider:not([hidden]) input").map(({ name, value }) => [name, Number(value)]);
  return { ...Object.fromEntries(sliders), ...languages(), n: 1, seed: String(seed()) };
}

/** Runs a task on the model that the server has now. `doing` names it for the status line. */
async function work(doing, task, delay = 0) {
  job?.abort();
  const own = (job = Object.assign(new AbortController(), { doing }));
  [problem, retry] = [null, () => work(doing, task)];
  draw();
  try {
    await new Promise((resolve) => setTimeout(resolve, delay));
    const found = await call("model", null, own.signal);
    if (isNew(found)) {
      const before = mode();
      model = found;
      fill();
      show(null);
      if (mode() !== before) return update();
      draw();
    }
    await task(own.signal);
  } catch (error) {
    if (job !== own) return;
    problem = own.signal.aborted ? new Problem("stopped") : error;
    if (mode() !== "chat") show(null); // it is not the result of these inputs
    if (problem.code === "stopped" && doing === "answer") problem = null; // the turn says so
  }
  if (job !== own) return;
  const hadFocus = find("#work").contains(document.activeElement);
  job = null;
  draw();
  if (problem?.code === "key") find("#key input").focus();
  else if (hadFocus) (problem ? find("#problem button") : inputs.message).focus();
  else if (problem && mode() === "chat") find("#problem").scrollIntoView({ block: "nearest" });
}

function isNew(description) {
  return JSON.stringify(description) !== JSON.stringify(model);
}

/** Brings the result up to date with the inputs. A chat waits to be sent. */
function update(delay) {
  const tasks = {
    chat: () => show(null),
    explain: async (signal) => show(await explanationOf({ prompt: inputs.prompt.value, ...options() }, signal)),
    async score(signal) {
      score = await call("score", { text: inputs.text.value, context: inputs.context.value, ...languages() }, signal);
    },
  };
  work(model && mode() !== "chat" ? mode() : "connect", tasks[mode()], delay);
}

/** The step that was open stays open, so that a slider's effect on it can be watched. */
function show(explanation) {
  const step = mode() !== "chat" && result.querySelector(".piece[aria-current]")?.dataset.key;
  score = explained = null;
  if (!explanation) return result.replaceChildren();
  nextok.render(result, explanation);
  result.querySelector(`[data-key="${step}"]:not([aria-current])`)?.click();
}

/** The word that a field goes by with this model. */
function wordFor(field) {
  if (field === "messages") return "message";
  if (model.kind === "encoder-decoder" && field !== "text") return "source";
  return field === "prompt" && !model.generates ? "text" : field;
}

/** Writes everything that depends on the language, the model or the inputs. */
function draw() {
  saved.language = nextok.language();
  save();
  document.title = `nextok ${say("title")}`;
  if (model) drawControls();
  for (const each of all("[data-word]")) write(each, say(each.dataset.word));
  find("#work").classList.toggle("busy", Boolean(job));
  write(find("#work span"), job ? say(`work.${job.doing}`) : "");
  result.ariaBusy = Boolean(job) && job.doing !== "answer";
  drawProblem();
  if (model) drawChat();
  if (score && !job) result.replaceChildren(scorePanel(score));
}

function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function drawControls() {
  write(find("#model"), model.name);
  find("#inputs").hidden = false;
  for (const button of all("[name=mode]")) {
    button.hidden = !modes().includes(button.value);
    button.ariaPressed = button.value === mode();
  }
  const action = model.generates ? "generate" : model.kind === "masked" ? "fill" : "encode";
  find("[value=explain]").dataset.word = `mode.${action}`;
  for (const name of ["prompt", "context"]) inputs[name].previousElementSibling.dataset.word = wordFor(name);
  inputs.context.placeholder = wordFor("context") === "context" ? say("context.note") : "";
  for (const each of all("[data-mode]")) each.hidden = each.dataset.mode !== mode();
  find("#languages").hidden = !model.languages.length;
  find("[name=mask]").hidden = model.kind !== "masked" || mode() !== "explain";
  find("#options").hidden = !model.generates || mode() === "score";
  find("[name=send]").ariaDisabled = job?.doing === "answer";

  for (const slider of all(".slider input")) {
    slider.ariaValueText = Number(slider.value) === NEUTRAL[slider.name] ? say("off") : slider.value;
    write(slider.previousElementSibling, slider.ariaValueText);
  }
  const samples = inputs.temperature.value > 0;
  const searches = inputs.num_beams.value > 1 ? ["beam", "sampled_beam"] : ["greedy", "sampling"];
  find("#search").dataset.word = `search.${searches[Number(samples)]}`;
  find("#options").classList.toggle("greedy", !samples);
}

function drawProblem() {
  const code = problem && (`problem.${problem.code}` in WORDS ? problem.code : "other");
  find("#key").hidden = code !== "key";
  find("#problem").hidden = !code || (code === "key" && !key);
  find("#problem").classList.toggle("hint", HINTS.includes(code));
  find("#problem button").hidden = !PASSING.includes(code);
  find("#problem details").hidden = code !== "other"; // the server's own words name the API's fields
  if (!code) return write(find("#problem [role=alert]"), "");

  const isChat = mode() === "chat";
  const field = problem.param ?? { chat: "messages", explain: "prompt", score: "text" }[mode()];
  const isTyped = model && ["messages", "prompt", "context", "text"].includes(field);
  const values = {
    field: isTyped && quoted(wordFor(field)),
    length: quoted(isChat ? "max_tokens" : "max_new_tokens"),
    limit: problem.limit,
  };
  const forms = [isChat && ".chat", !problem.limit && ".vague", ""].map((form) => `problem.${code}${form}`);
  write(find("#problem [role=alert]"), say(forms.find((form) => form in WORDS), values));
  write(find("#problem details p"), problem.message);
}

function changed({ target, isComposing }) {
  if (!(target.name in inputs)) return;
  saved.edits[target.name] = target.value;
  if (mode() === "chat" || isComposing) draw();
  else update(target.matches("[type=range], select") ? SLIDING_MS : TYPING_MS);
}

for (const type of ["input", "compositionend"]) find(".desk").addEventListener(type, changed);
find("#inputs").addEventListener("submit", (event) => event.preventDefault());
find("#inputs").addEventListener("click", ({ target }) => {
  if (!target.matches("button") || target.ariaPressed === "true") return;
  if (target.name === "mode") {
    saved.mode = target.value;
    show(null);
  }
  if (target.name === "again") nextSeed();
  if (target.name === "mask") {
    const { prompt } = inputs;
    prompt.setRangeText(model.mask, prompt.selectionStart, prompt.selectionEnd, "end");
    saved.edits.prompt = prompt.value;
    prompt.focus();
  }
  update();
  log.scrollTop = log.scrollHeight; // it could not scroll while it was hidden
});
find("#key").addEventListener("submit", (event) => {
  event.preventDefault();
  key = event.target.elements.key.value;
  event.target.reset();
  retry();
});
find("#problem button").addEventListener("click", () => retry());
find("#work button").addEventListener("click", () => job?.abort());
document.addEventListener("keydown", (event) => event.key === "Escape" && !isComposing(event) && job?.abort());
addEventListener("pagehide", save);

setInterval(async () => {
  if (job || document.hidden || problem?.code === "key") return;
  const found = await call("model").catch(() => model);
  if (!job && isNew(found)) update();
}, WATCHING_MS);

if (saved.theme) document.documentElement.dataset.theme = saved.theme;
find("header").append(nextok.switches());
if (saved.language && saved.language !== nextok.language()) find("[data-key=language]").click();
document.addEventListener("nextok:language", () => {
  const before = inputs.prompt.value + inputs.text.value;
  if (model) fill();
  if (mode() !== "chat" && before !== inputs.prompt.value + inputs.text.value) update();
  else draw();
});
find("#options").open = matchMedia("(width > 900px)").matches; // on a phone they would fill the screen
update();
