// A grid with a row for each observed position of a stack.

/** `cell(row, column, roomy)` makes a td. A click on a row's label follows that position. */
function heatmap(view, key, stack, { rows, columns, cell }) {
  const longest = Math.max(rows.length, columns.length);
  const size = longest <= 12 ? "sparse" : longest > 28 && "dense";
  const current = view.position(stack);
  const body = rows.map((row) =>
    el(
      "tr",
      { class: row.position === current && "current" },
      el("th", { scope: "row", onclick: () => view.follow(stack, row.position) }, token(row.text)),
      columns.map((_, column) => cell(row, column, size === "sparse")),
    ),
  );
  const head = headings("", columns.map(token));
  return scrolling(
    key,
    el("table", { class: classes("heatmap", size) }, head, el("tbody", {}, body)),
  );
}

/** `weights[row.index]` ends where the causal mask begins. */
function weightMap(view, key, stack, rows, keys, weights) {
  function cell(row, column, roomy) {
    const weight = weights[row.index][column];
    if (weight === undefined) return el("td", { class: "masked", title: t("attention.masked") });
    const title = `${spelled(row.text)} → ${spelled(keys[column].text)}: ${percent(weight)}`;
    return el(
      "td",
      { class: shade(weight) > 0.72 && "strong", "--share": shade(weight), title },
      roomy && weight.toFixed(2),
    );
  }
  return heatmap(view, key, stack, { rows, columns: keys.map((each) => each.text), cell });
}

/** Readers expect a step's work to happen at the token it wrote. It happens at the one before. */
function predictsNote({ step }, stack, position) {
  if (stack.name !== "decoder" || !step || step.position !== position || step.token_id === null)
    return null;
  const read = stack.rows.find((row) => row.position === position);
  return read && note(phrase("predicts", { read: token(read.text), next: token(step.text) }));
}

function indexedRows(stack) {
  return stack.rows.map((row, index) => ({ ...row, index }));
}

function positionChooser(view, key, stack) {
  const current = view.position(stack);
  const choices = stack.rows.map((row) => [row.position, `${row.position}: ${spelled(row.text)}`]);
  if (!choices.some(([position]) => position === current)) choices.unshift([current, "—"]);
  return chooser(key, t("token"), choices, current, (position) => view.follow(stack, position));
}
