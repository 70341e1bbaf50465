// The options in force, and what the explanation leaves out.

function optionsPanel(view) {
  const options = Object.entries(view.data.options);
  if (!options.length) return null;
  const row = ([name, { value, origin, used }]) =>
    el(
      "tr",
      { class: !used && "unused" },
      el("th", { scope: "row" }, el("code", {}, name)),
      el("td", {}, scrolling(`option-${name}`, el("code", {}, verbatim(optionText(name, value))))),
      el("td", {}, t(`origin.${origin}`), !used && t("options.unused")),
    );
  const table = (defaults) => {
    const chosen = options.filter(([, { origin }]) => (origin === "default") === defaults);
    return el("table", { class: "options" }, el("tbody", {}, chosen.map(row)));
  };
  const remember = (event) => (view.state.defaults = event.target.open);
  return panel(
    "options",
    table(false),
    el(
      "details",
      { open: view.state.defaults, ontoggle: remember },
      el("summary", { "data-key": "defaults" }, t("options.defaults")),
      table(true),
    ),
  );
}

function optionText(name, value) {
  if (value === null) return "—";
  if (name === "regex" || name === "grammar") return value; // JSON would double its backslashes

  function shown(_, each) {
    if (each === null && name === "logit_bias") return "-inf";
    // JavaScript has rounded so long a number, and as a seed it would not give the same text.
    const rounded = Number.isInteger(each) && !Number.isSafeInteger(each);
    return rounded ? `≈ ${each.toPrecision(6)}` : each;
  }
  if (typeof value === "number") return String(shown(name, value));
  const line = JSON.stringify(value, shown);
  return line.length > 60 && GRAMMARS.includes(name) ? JSON.stringify(value, shown, 2) : line;
}

function omittedPanel({ data }) {
  const lines = Object.entries(data.omitted).map(([name, { shown, total }]) => {
    const key = name in data.options ? "omitted.values" : `omitted.${name}`;
    return el("li", {}, t(key, { name, shown: whole(shown), total: whole(total) }));
  });
  return lines.length > 0 && panel("omitted", el("ul", { class: "omitted" }, lines));
}
