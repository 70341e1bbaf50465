// The conversation. A turn keeps the options that its answer had, so that it can be run again.

const NEAR_END = 40; // pixels: a reader who has scrolled further up is left there

const log = find("#turns");
let answering = null; // the turn that is being streamed
let explained = null; // the turn whose explanation is shown
let drawn = ""; // what the log was last drawn from

function messagesFor(index, question) {
  const earlier = saved.turns.slice(0, index).flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.answer },
  ]);
  return [...earlier, { role: "user", content: question }];
}

/** Streams the turn at `index`: a new one, or the last one anew. */
function ask(index, question) {
  work("answer", async (signal) => {
    const turn = { question, options: options(), model: model.name, thinking: "", answer: "", tokens: 0 };
    const fields = { ...turn.options, messages: messagesFor(index, question) };
    await call("check", fields, signal); // a message that is refused stays where it was typed
    if (!saved.turns[index] && inputs.message.value === question) enter("message", "");
    answering = saved.turns[index] = turn;
    show(null);
    draw();
    log.scrollTop = log.scrollHeight;
    try {
      // The log-probabilities count the tokens, which a stream that is stopped never reports.
      for await (const { delta, logprobs, finish_reason } of chatStream({ ...fields, logprobs: true }, signal)) {
        turn.thinking += delta.reasoning_content ?? "";
        turn.answer += delta.content ?? "";
        turn.tokens += logprobs?.content.length ?? 0;
        turn.ending = finish_reason;
        following(() => writeAnswer(log.lastElementChild, turn));
      }
    } finally {
      if (answering === turn) answering = null;
    }
  });
}

function explainTurn(turn, index) {
  work("explain", async (signal) => {
    if (turn.model !== model.name) throw new Problem("other_model");
    const fields = { ...turn.options, messages: messagesFor(index, turn.question) };
    // Beams choose by how the whole text ends, so only one sequence can stop where its answer did.
    const isCut = !turn.ending && fields.num_beams === 1;
    const explanation = await explanationOf({ ...fields, ...(isCut && { max_tokens: turn.tokens }) }, signal);
    if (isCut) explanation.ending = null; // it would blame that limit
    const { text, reasoning } = explanation.generation;
    const agrees = (whole, shown) => (turn.ending ? whole === shown : whole.startsWith(shown));
    show(explanation);
    explained = turn;
    result.scrollIntoView();
    if (!agrees(text, turn.answer) || !agrees(reasoning ?? "", turn.thinking)) throw new Problem("differs");
  });
}

/** Keeps the end of the conversation in view through a change. */
function following(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

/** Adds only what is new, so that a selection survives. */
function writeAnswer(element, turn) {
  element.querySelector("details").hidden = !turn.thinking;
  for (const part of ["thinking", "answer"]) {
    const text = element.querySelector(`.${part}`).firstChild;
    text.appendData(turn[part].slice(text.length));
  }
}

function endingOf({ ending, tokens, options }) {
  if (ending === "length") return say(tokens < options.max_tokens ? "ending.context" : "ending.length");
  return ending ? "" : say("ending.stopped");
}

function turnElement(turn, index) {
  const text = (name, content = "") => el("p", { class: name, dir: "auto" }, new Text(content));
  const button = (name, onclick, pressed) =>
    el("button", { type: "button", id: `${name}-${index}`, "aria-pressed": pressed, onclick }, say(`turn.${name}`));
  const again = () => {
    nextSeed();
    ask(index, turn.question);
  };
  const remember = ({ target }) => (turn.folded = !target.open);
  const facts = [
    turn.model !== model.name && turn.model,
    say(turn.tokens === 1 ? "turn.token" : "turn.tokens", { count: turn.tokens }),
    turn.options.temperature > 0 && `${say("seed")} ${turn.options.seed}`,
  ];
  const footer = () =>
    el(
      "div",
      { class: "actions" },
      !answering && [
        turn.tokens > 0 &&
          turn.model === model.name &&
          button("explain", () => explainTurn(turn, index), String(turn === explained)),
        turn === saved.turns.at(-1) && button("again", again),
      ],
      el("p", { class: "note" }, facts.filter(Boolean).join(" · ")),
    );
  const element = el(
    "article",
    { "aria-busy": String(turn === answering) },
    text("question", turn.question),
    el("details", { open: !turn.folded, ontoggle: remember }, el("summary", {}, say("thinking")), text("thinking")),
    text("answer"),
    turn !== answering && [endingOf(turn) && text("note cut", endingOf(turn)), footer()],
  );
  writeAnswer(element, turn);
  return element;
}

function drawChat() {
  const state = JSON.stringify([saved.turns, saved.language, model.name, !answering, saved.turns.indexOf(explained)]);
  if (state === drawn) return; // a screen reader would read it all out again
  drawn = state;
  const focused = log.contains(document.activeElement) && document.activeElement.id;
  const turns = saved.turns.length ? saved.turns.map(turnElement) : [el("p", { class: "note" }, say("chat.note"))];
  following(() => log.replaceChildren(...turns));
  if (focused) (find(`#${focused}`) ?? log).focus({ preventScroll: true });
  log.ariaLabel = say("mode.chat");
}

find("#chat").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!answering && inputs.message.value.trim()) ask(saved.turns.length, inputs.message.value);
});
find("#chat textarea").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  event.target.form.requestSubmit();
});
find("#chat [name=clear]").addEventListener("click", () => {
  saved.turns = [];
  update();
  inputs.message.focus();
});
