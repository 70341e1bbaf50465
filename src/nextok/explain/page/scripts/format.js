// Numbers and tokens, for reading. A figure that is not finite arrives as null.

function fixed(value, digits = 2) {
  if (value === null) return "−∞";
  const text = Math.abs(value) >= 1e6 ? value.toExponential(1) : value.toFixed(digits);
  return Number(text) === 0 ? text.replace("-", "") : text.replace("-", "−");
}

/** In five characters or so, whatever its size. */
function brief(value) {
  return fixed(value, Math.abs(value) < 10 ? 2 : Math.abs(value) < 100 ? 1 : 0);
}

function whole(value) {
  return Math.round(value).toLocaleString("en");
}

function percent(share) {
  if (share > 0 && share < 1e-4) return "<0.01%";
  return `${(100 * share).toFixed(share > 0 && share < 0.00995 ? 2 : 1)}%`;
}

function bar(share, lead, label = percent(share)) {
  return el("span", { class: "bar", "--share": share }, lead, el("span", {}, label));
}

/** Characters that are invisible, or that would reorder their neighbours, as escapes. */
function escaped(text) {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.codePointAt(0).toString(16).padStart(4, "0");
    return { "\n": "↵", "\t": "⇥" }[character] ?? `\\u${code}`;
  });
}

/** A token's text with its spaces in view, where only a string will do. */
function spelled(text) {
  const shown = escaped(text).replaceAll(" ", "·") || "∅";
  return RIGHT_TO_LEFT.test(text) ? `\u2068${shown}\u2069` : shown; // as a bdi would
}

function token(text) {
  const parts = (escaped(text) || "∅").split(/( +)/);
  return el(
    "span",
    { class: "token", dir: "auto" },
    parts.map((part, index) => (index % 2 ? el("i", {}, "·".repeat(part.length)) : part)),
  );
}

/** Most shares are small, and would vanish on a linear scale of colour. */
function shade(share) {
  return share ** 0.7;
}

/** Attributes that colour a signed value by how it compares with a typical one. */
function signed(value, typical) {
  return {
    class: value < 0 ? "negative" : "positive",
    "--share": Math.min(1, Math.abs(value) / (2 * typical || 1)),
  };
}
