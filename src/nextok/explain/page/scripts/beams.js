// The tree of a beam search: a column for each step, best first.

const NODE = { width: 126, height: 28, across: 166, down: 34, top: 26, left: 4 };
const FATES = ["kept", "pruned", "finished", "outranked", "abandoned"];

function beamsPanel(view) {
  const levels = view.data.beams;
  if (!levels.length) return null;
  const x = (level) => NODE.left + level * NODE.across;
  const y = (rank) => NODE.top + rank * NODE.down;
  const at = (left, top) => ({ "--x": `${left}px`, "--y": `${top}px` });
  const current = view.state.node ?? levels[view.step?.index]?.find((node) => node.best);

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
    return el(
      "button",
      {
        type: "button",
        class: classes("fate", node.fate, node.best && "best"),
        "data-key": `node-${level}-${rank}`,
        "aria-current": node === current && "true",
        tabindex: level === view.step?.index || node === current ? 0 : -1,
        title: t(`fate.${node.fate}`),
        onclick: () => (node.best ? view.open(level) : view.change({ node })),
        ...at(x(level), y(rank)),
      },
      token(node.text),
      el("small", {}, fixed(node.total)),
    );
  }

  const each = (draw) =>
    levels.map((nodes, level) => nodes.map((node, rank) => draw(node, level, rank)));
  const tallest = Math.max(...levels.map((nodes) => nodes.length));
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
  );
}

function hypothesisLine(levels, node) {
  const texts = [];
  let level = levels.findIndex((nodes) => nodes.includes(node));
  for (let each = node; each; each = levels[--level]?.[each.parent]) texts.unshift(each.text);
  return el(
    "p",
    { class: "ending" },
    el("bdi", {}, el("b", {}, escaped(texts.join("")))),
    el("br"),
    t(`fate.${node.fate}.note`, { total: fixed(node.total), score: fixed(node.score, 3) }),
  );
}
