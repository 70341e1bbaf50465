// The tree of a beam search: a column for each step, best first.

const NODE = { width: 126, height: 28, across: 166, down: 34, top: 26, left: 4 };
const FATES = ["kept", "pruned", "finished", "outranked", "abandoned"];

function beamsPanel(view) {
  const { beams: levels, beam_offers: offers, finished } = view.data;
  if (!levels.length) return null;
  const x = (level) => NODE.left + level * NODE.across;
  const y = (rank) => NODE.top + rank * NODE.down;
  const at = (left, top) => ({ "--x": `${left}px`, "--y": `${top}px` });
  const current = view.state.node ?? levels[view.step?.index]?.find((node) => node.best);
  const choose = (node, level) => (node.best ? view.open(level) : view.select({ node }));

  /** Left and right follow a hypothesis for as long as it goes on. */
  function press(event, level, rank) {
    const next = levels[level + 1] ?? [];
    const children = next.filter(({ parent }) => parent === rank);
    const child = children.find(({ best }) => best) ?? children[0];
    const to = {
      ArrowLeft: [level - 1, levels[level][rank].parent],
      ArrowRight: [level + 1, child ? next.indexOf(child) : Math.min(rank, next.length - 1)],
      ArrowUp: [level, rank - 1],
      ArrowDown: [level, rank + 1],
      Home: [0, 0],
      End: [levels.findLastIndex((nodes) => nodes.length), 0],
    }[event.key];
    const node = to && takes(event) && levels[to[0]]?.[to[1]];
    if (!node) return;
    choose(node, to[0]);
    document.activeElement.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function edge(node, level, rank) {
    if (node.parent === null) return null;
    const [from, to] = [x(level - 1) + NODE.width, x(level)];
    const [start, end] = [node.parent, rank].map((each) => y(each) + NODE.height / 2);
    const middle = (from + to) / 2;
    return el("path", {
      class: classes(node.fate, node.best && "best"),
      d: `M${from} ${start}C${middle} ${start} ${middle} ${end} ${to} ${end}`,
    });
  }

  function box(node, level, rank) {
    const label = node.best
      ? view.steps[level].label
      : labels(lineage(levels, level, node, 4)).at(-1);
    return el(
      "button",
      {
        type: "button",
        class: classes("fate", node.fate, node.best && "best"),
        "data-key": `node-${level}-${rank}`,
        "aria-current": node === current && "true",
        tabindex: node === (current ?? levels[0][0]) ? 0 : -1,
        title: t(`fate.${node.fate}`),
        onclick: () => choose(node, level),
        onkeydown: (event) => press(event, level, rank),
        ...at(x(level), y(rank)),
      },
      token(label),
      el("small", {}, fixed(node.total)),
    );
  }

  const each = (draw) =>
    levels.map((nodes, level) => nodes.map((node, rank) => draw(node, level, rank)));
  const hidden = levels.map((nodes, level) => offers[level] - nodes.length);
  const tallest = Math.max(...levels.map((nodes, level) => nodes.length + (hidden[level] > 0)));
  const tree = el(
    "div",
    {
      class: "tree",
      "--width": `${x(levels.length - 1) + NODE.width + NODE.left}px`,
      "--height": `${y(tallest)}px`,
    },
    el("svg", { "aria-hidden": "true" }, each(edge)),
    levels.map((_, index) =>
      el(
        "span",
        { class: index === view.step?.index && "current", ...at(x(index), 0) },
        t("step", { index }),
      ),
    ),
    each(box),
    hidden.map(
      (count, level) =>
        count > 0 &&
        el(
          "span",
          { class: "more", ...at(x(level), y(levels[level].length)) },
          t("more", { count }),
        ),
    ),
  );
  const fates = FATES.filter((fate) =>
    levels.some((nodes) => nodes.some((node) => node.fate === fate)),
  );
  const key = (name, label) =>
    el("span", {}, el("span", { class: `swatch fate ${name}` }), t(label));
  return panel(
    "beams",
    el(
      "p",
      { class: "legend" },
      key("kept best", "fate.best"),
      fates.map((fate) => key(fate, `fate.${fate}`)),
    ),
    scrolling("tree", tree),
    current && hypothesisLine(levels, current),
    finished.length > 1 && hypothesesTable(finished, "beams.finished"),
  );
}

/** The nodes that lead to one, and itself: `count` at most. */
function lineage(levels, level, node, count = Infinity) {
  const nodes = [];
  for (let each = node; each && nodes.length < count; each = levels[--level]?.[each.parent])
    nodes.unshift(each);
  return nodes;
}

function hypothesisLine(levels, node) {
  const level = levels.findIndex((nodes) => nodes.includes(node));
  return el(
    "p",
    { class: "ending" },
    el("b", { class: "hypothesis", dir: "auto" }, flowing(joined(lineage(levels, level, node)))),
    t(`fate.${node.fate}.note`, { total: fixed(node.total), score: fixed(node.score, 3) }),
  );
}
