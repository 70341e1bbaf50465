// A grid with a row for each observed position of a stack.

/**
 * `cell(row, column, roomy)` makes a td, whose title is read out below when it has the focus.
 * A click on a row's label, or Enter, follows that position. Rows and columns are tokens, of
 * `height` and `width` in all.
 */
function heatmap(view, key, stack, { rows, columns, cell, height, width }) {
  const longest = Math.max(rows.length, columns.length);
  const size = longest <= 12 ? "sparse" : longest > 28 && "dense";
  const current = view.position(stack);
  const cells = rows.map((row) => columns.map((_, x) => cell(row, x, size === "sparse")));
  const readout = el("p", { class: "readout" }, t("heatmap.hint"));

  // One cell is the grid's stop for Tab. It moves to the row of a newly followed position.
  const currentRow = rows.findIndex((row) => row.position === current);
  const last = view.state.cursors[key];
  let y = Math.min(last?.current === current ? last.y : Math.max(0, currentRow), rows.length - 1);
  let x = Math.min(last?.x ?? 0, columns.length - 1);
  const stop = () =>
    Object.assign(cells[y][x], { tabIndex: 0 }).setAttribute("data-key", `${key}-cell`);
  for (const each of cells.flat()) each.tabIndex = -1;
  stop();

  function point({ target }) {
    const row = cells.findIndex((each) => each.includes(target));
    if (row < 0) return;
    Object.assign(cells[y][x], { tabIndex: -1 }).removeAttribute("data-key");
    [y, x] = [row, cells[row].indexOf(target)];
    stop();
    view.state.cursors[key] = { current, y, x };
    readout.replaceChildren(el("b", {}, target.title));
  }

  function press(event) {
    const to = {
      ArrowLeft: [y, x - 1],
      ArrowRight: [y, x + 1],
      ArrowUp: [y - 1, x],
      ArrowDown: [y + 1, x],
      Home: [y, 0],
      End: [y, columns.length - 1],
      Enter: [y, x],
    }[event.key];
    if (!to || !takes(event)) return;
    if (event.key === "Enter") return view.follow(stack, rows[y].position);
    cells[to[0]]?.[to[1]]?.focus({ preventScroll: true });
    cells[y][x].scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  const across = (draw, gap) => withGaps(columns, width, draw, gap);
  const head = el(
    "tr",
    {},
    el("th"),
    across(
      ({ text }) => el("th", { scope: "col" }, token(text)),
      (count) => el("th", { class: "gap" }, token(`⋮${whole(count)}⋮`)),
    ),
  );
  const line = (row, index) =>
    el(
      "tr",
      { class: row.position === current && "current" },
      el("th", { scope: "row", onclick: () => view.follow(stack, row.position) }, token(row.text)),
      across(
        (_, column) => cells[index][column],
        () => el("td", { class: "gap" }),
      ),
    );
  const gapLine = (count) =>
    el(
      "tr",
      { class: "gap" },
      el("th", { colspan: head.cells.length }, el("span", {}, t("gap", { count: whole(count) }))),
    );
  const table = el(
    "table",
    {
      class: classes("heatmap", size),
      role: "grid",
      onfocusin: point,
      onkeydown: press,
      onclick: ({ target }) => target.focus({ preventScroll: true }), // not every tap does so
    },
    el("thead", {}, head),
    el("tbody", {}, withGaps(rows, height, line, gapLine)),
  );
  return [scrolling(key, table), readout];
}

/** Draws each token, and each run of the `total` positions that is missing between them. */
function withGaps(tokens, total, draw, gap) {
  const before = (position, index) => position - (tokens[index - 1]?.position ?? -1) - 1;
  const marked = (count) => count > 0 && gap(count);
  return [
    tokens.map((each, index) => [marked(before(each.position, index)), draw(each, index)]),
    marked(before(total, tokens.length)),
  ];
}

/** `weights[row.index]` ends where the causal mask begins. */
function weightMap(view, key, stack, { rows, cross, weights, height }) {
  const columns = cross ? stack.source_keys : stack.keys;
  const name = cross || stack !== view.data.inside.stacks.at(-1) ? "source_keys" : "keys";
  const width = view.data.omitted[name]?.total;

  function cell(row, column, roomy) {
    const weight = weights[row.index][column];
    const figure = weight === undefined ? t("attention.masked") : percent(weight);
    const title = `${spelled(row.text)} → ${spelled(columns[column].text)}${t("colon")}${figure}`;
    if (weight === undefined) return el("td", { class: "masked", title });
    return el(
      "td",
      { class: shade(weight) > 0.72 && "strong", "--share": shade(weight), title },
      roomy && weight.toFixed(2),
    );
  }
  return [
    heatmap(view, key, stack, { rows, columns, cell, height, width }),
    width && note(t(`omitted.${name}`, view.data.omitted[name]), t("gap.columns")),
  ];
}

/** How many positions a stack has read, if some were not observed. */
function allPositions({ data }, stack) {
  return data.omitted[stack === data.inside.stacks.at(-1) ? "positions" : "source_positions"]
    ?.total;
}

/** Why the network was not observed at this step. */
function unobserved({ data, step }) {
  const { sentences, positions } = data.omitted;
  const firstLength = positions?.total ?? data.inside.stacks.at(-1).rows.length;
  return note(
    sentences && step.index >= firstLength ? t("omitted.sentences", sentences) : t("unobserved"),
  );
}

/** Readers expect a step's work to happen at the token it wrote. It happens at the one before. */
function predictsNote({ step }, stack, position) {
  if (stack.name !== "decoder" || !step || step.position !== position || step.token_id === null)
    return null;
  const read = stack.rows.find((row) => row.position === position);
  return read && note(phrase("predicts", { read: token(read.text), next: token(step.label) }));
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
