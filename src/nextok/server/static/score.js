// A text's score, token by token.

const MOST_BITS = Math.log2(1000); // the deepest colour, as in an explanation

function scorePanel({ tokens, pseudo, ...figures }) {
  const shown = (value) => value?.toLocaleString("en", { maximumFractionDigits: 2 }) ?? "–";
  const names = ["logprob", "perplexity", "bits_per_char", "count", ...(figures.unknown ? ["unknown"] : [])];
  const figure = (name) => el("div", {}, el("dt", {}, say(`score.${name}`)), el("dd", {}, shown(figures[name])));
  const token = ({ text, logprob }) => {
    const bits = logprob === null ? null : Math.abs(logprob) / Math.LN2;
    const box = el("bdi", { "--share": Math.min(1, bits / MOST_BITS) }, text.replaceAll("\n", "↵"));
    return [el("mark", {}, box, el("small", {}, bits?.toFixed(1) ?? "–")), text.includes("\n") && el("br")];
  };
  const rightToLeft = /^\P{L}*[\p{sc=Arabic}\p{sc=Hebrew}]/u.test(tokens.map((each) => each.text).join(""));
  return el(
    "section",
    { class: "panel scored" },
    el("h2", {}, say("score.title")),
    el("p", { class: "note" }, say(pseudo ? "score.pseudo" : "score.note")),
    el("dl", { class: "figures" }, names.map(figure)),
    el("div", { class: "passage", dir: rightToLeft ? "rtl" : "ltr" }, tokens.map(token)),
  );
}
