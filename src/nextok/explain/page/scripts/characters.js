// Tokens as running text, where a character may take several and a script may run leftwards.

const RIGHT_TO_LEFT =
  /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
// Special tokens and escapes, whose Latin letters are no part of the text around them.
const NOTATION = /(<[\w|/ ｜▁]+>|\[[A-Z]+\]|(?:\\x[0-9a-f]{2}|\\u[0-9a-f]{4,5})+)/;
// A token's text has the bytes of an incomplete character as escapes.
const CHARACTER = /\\x[cd].\\x[89ab].|\\xe.(\\x[89ab].){2}|\\xf.(\\x[89ab].){3}/g;
const UNFINISHED = /\\x[c-f].(\\x[89ab].){0,2}$/;

function hasBytes({ text }) {
  return /\\x[89a-f][0-9a-f]/.test(text);
}

/** The tokens' text, with each character whole that they finish. */
function joined(tokens) {
  const text = tokens.map((each) => each.text).join("");
  return text.replace(CHARACTER, (bytes) => {
    try {
      return decodeURIComponent(bytes.replaceAll("\\x", "%"));
    } catch {
      return bytes;
    }
  });
}

/** Lists of the tokens that share a character. Any other token is alone in its list. */
function groups(tokens) {
  const all = [];
  for (const each of tokens) {
    const last = /^\\x[89ab]/.test(each.text) && all.at(-1);
    if (last && UNFINISHED.test(joined(last))) last.push(each);
    else all.push([each]);
  }
  const spells = (group) => joined(group) !== group.map((each) => each.text).join("");
  return all.flatMap((group) => (spells(group) ? [group] : group.map((each) => [each])));
}

/** A name for each token where it stands alone: 北₁ and 北₂, for the two that spell 北. */
function labels(tokens) {
  const subscript = (number) => String(number).replace(/\d/g, (digit) => "₀₁₂₃₄₅₆₇₈₉"[digit]);
  return groups(tokens).flatMap((group) => {
    if (group.length === 1) return [group[0].text];
    const text = joined(group);
    return group.map((_, index) => (index ? text.trimStart() : text) + subscript(index + 1));
  });
}

/** An explanation in which each step has a `label`, and the stacks' tokens have theirs as text. */
function withLabels(data) {
  const byPosition = (tokens) =>
    new Map(labels(tokens).map((label, index) => [tokens[index].position, label]));
  const written = data.generation ? data.steps : [];
  const ofSource = byPosition(data.source);
  const ofText = byPosition([
    ...data.prompt,
    ...written.map(({ position, text }) => ({ position: position + 1, text })),
  ]);
  const renamed = (tokens, names) =>
    tokens?.map((each) => ({ ...each, text: names.get(each.position) ?? each.text }));
  const stacks = data.inside?.stacks.map((stack) => {
    const own = stack === data.inside.stacks.at(-1) ? ofText : ofSource;
    const [rows, keys] = [stack.rows, stack.keys].map((tokens) => renamed(tokens, own));
    return { ...stack, rows, keys, source_keys: renamed(stack.source_keys, ofSource) };
  });
  const steps = data.steps.map((step) => ({
    ...step,
    label: data.generation ? ofText.get(step.position + 1) : step.text,
  }));
  return { ...data, steps, inside: data.inside && { ...data.inside, stacks } };
}

/** Text that the browser may reorder as a whole, but for the notation in it. */
function flowing(text) {
  const parts = escaped(text).split(NOTATION);
  return parts.map((part, index) => (index % 2 ? el("bdi", { dir: "ltr" }, part) : part));
}

/** A box has no direction, so these marks give it that of the text in it. */
function directed(text, box) {
  const letter = text.split(NOTATION).find((part, index) => !(index % 2) && /\p{L}/u.test(part));
  const mark = letter && (RIGHT_TO_LEFT.test(letter) ? "\u200f" : "\u200e");
  return [mark, box, mark];
}

/** Code runs rightwards, whichever way the words in it do. */
function verbatim(code) {
  const words = new RegExp(`(${RIGHT_TO_LEFT.source}+(?: +${RIGHT_TO_LEFT.source}+)*)`, "u");
  const parts = code.split("\n").map(escaped).join("\n").split(words);
  return parts.map((part, index) => (index % 2 ? el("bdi", {}, part) : part));
}
