// The options in force, and what the explanation leaves out.

function optionsPanel(view) {
  const options = Object.entries(view.data.options);
  if (!options.length) return null;
  const row = ([name, { value, origin, used }]) =>
    el(
      "tr",
      { class: !used && "unused" },
      el("th", { scope: "row" }, el("code", {}, name)),
      el("td", {}, el("code", {}, optionText(value))),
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
      el("summary", {}, t("options.defaults")),
      table(true),
    ),
  );
}

function optionText(value) {
  if (value === null) return "—";
  // JavaScript has rounded so long a seed, and these digits would not give the same text.
  if (Number.isInteger(value) && !Number.isSafeInteger(value)) return `≈ ${value.toPrecision(6)}`;
  return escaped(JSON.stringify(value, (_, each) => each ?? "-inf"));
}

function omittedPanel({ data }) {
  const lines = Object.entries(data.omitted).map(([name, { shown, total }]) => {
    const key = name in data.options ? "omitted.values" : `omitted.${name}`;
    return el("li", {}, t(key, { name, shown: whole(shown), total: whole(total) }));
  });
  return lines.length > 0 && panel("omitted", el("ul", { class: "omitted" }, lines));
}
