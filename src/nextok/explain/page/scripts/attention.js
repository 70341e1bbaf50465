// Attention maps by layer and head, and the alignment of an output with its source.

const THUMBNAIL_COLOUR = [61, 120, 230]; // one that shows on both themes

function attentionPanel(view) {
  const { state } = view;
  const kinds = (view.data.inside?.stacks ?? []).toReversed().flatMap((stack) =>
    [false, true]
      .map((cross) => ({
        name: cross ? "cross" : stack.name,
        stack,
        keys: cross ? stack.source_keys : stack.keys,
        maps: stack.attention.filter((map) => map.cross === cross),
      }))
      .filter(({ maps }) => maps.length),
  );
  if (view.data.inside?.architecture !== "transformer") return null;
  if (!kinds.length) return panel("attention", note(t("unobserved.no_attention")));
  const { name, stack, keys, maps } =
    kinds.find((kind) => kind.name === state.attention) ?? kinds[0];
  const { layer, weights } = maps.find((map) => map.layer === state.layer) ?? maps[0];
  const heads = weights.map((map, head) => ({ head, map, label: String(head) }));
  if (heads.length > 1)
    heads.unshift({ head: null, map: meanOf(weights), label: t("attention.mean") });
  const shown = heads.find(({ head }) => head === state.head) ?? heads[0];
  const rows = indexedRows(stack);
  const row = rows.find(({ position }) => position === view.position(stack));
  const headButton = ({ head, map, label }) =>
    el(
      "button",
      {
        type: "button",
        "data-key": `head-${head}`,
        "aria-pressed": String(head === shown.head),
        title: head !== null && t("attention.head", { head }),
        onclick: () => view.change({ head }),
      },
      thumbnail(map, keys.length),
      label,
    );
  const kindChoices = kinds.map((kind) => [kind.name, t(`attention.${kind.name}`)]);
  return panel(
    "attention",
    el(
      "div",
      { class: "controls" },
      kinds.length > 1 &&
        chooser("attention-kind", t("attention.kind"), kindChoices, name, (attention) =>
          view.change({ attention }),
        ),
      layerChooser(
        view,
        "attention-layer",
        maps.map((map) => map.layer),
        layer,
      ),
      positionChooser(view, "attention-token", stack),
      predictsNote(view, stack, row?.position),
    ),
    (state.layer ?? layer) !== layer && missingMap(stack, state.layer),
    heads.length > 1 &&
      el(
        "div",
        { class: "heads", role: "group", "aria-label": t("attention.heads") },
        heads.map(headButton),
      ),
    el(
      "div",
      { class: "beside" },
      weightMap(view, "attention-map", stack, {
        rows,
        cross: name === "cross",
        weights: shown.map,
        height: allPositions(view, stack),
      }),
      row ? heaviest(row, keys, shown.map[row.index]) : unobserved(view),
    ),
    note(name === "decoder" && el("span", { class: "swatch masked" }), t(`attention.${name}.note`)),
  );
}

function observedLayers(stack) {
  return [...new Set(stack.path.map(({ layer }) => layer))].filter((layer) => layer !== null);
}

/** Why a layer has no attention map. */
function missingMap(stack, layer) {
  const points = stack.path.filter((each) => each.layer === layer);
  const attends = points.some(({ block }) => block === "attention");
  const lacks = layer >= stack.layers || (points.length > 0 && !attends);
  return note(t(lacks ? "unobserved.lacks_attention" : "unobserved.attention", { layer }));
}

function layerChooser(view, key, layers, current) {
  const choices = layers.map((layer) => [layer, String(layer)]);
  return chooser(key, t("layer"), choices, current, (layer) => view.change({ layer }));
}

function meanOf(heads) {
  return heads[0].map((weights, row) =>
    weights.map((_, key) => heads.reduce((sum, head) => sum + head[row][key], 0) / heads.length),
  );
}

function thumbnail(map, width) {
  const image = new ImageData(width, map.length);
  for (const [row, weights] of map.entries()) {
    for (const [key, weight] of weights.entries()) {
      image.data.set([...THUMBNAIL_COLOUR, 255 * shade(weight)], 4 * (row * width + key));
    }
  }
  const canvas = el("canvas", { width, height: map.length });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function mostAttended(keys, weights, count) {
  const weighed = weights.map((weight, index) => ({ ...keys[index], weight }));
  return weighed.sort((a, b) => b.weight - a.weight).slice(0, count);
}

function heaviest(row, keys, weights) {
  const lines = mostAttended(keys, weights, 6).map(({ text, weight }) =>
    el("tr", {}, el("th", { scope: "row" }, token(text)), el("td", {}, bar(weight))),
  );
  return el(
    "aside",
    {},
    el("h3", {}, phrase("attention.heaviest", { token: token(row.text) })),
    el("table", {}, el("tbody", {}, lines)),
  );
}

function alignmentPanel(view) {
  const { inside, steps, omitted } = view.data;
  const stack = inside?.stacks.find((each) => each.alignment);
  if (!stack) return null;
  // A position's attention is what chooses the token after it, so that token names the row.
  const written = new Map(steps.map((step) => [step.position, step.label]));
  const rows = indexedRows(stack)
    .filter(({ position }) => written.has(position))
    .map((row) => ({ ...row, text: written.get(row.position) }));
  if (!rows.length) return null;
  const { positions, sentences } = omitted;
  return panel(
    "alignment",
    weightMap(view, "alignment", stack, {
      rows,
      cross: true,
      weights: stack.alignment,
      height: steps.length,
    }),
    positions && note(t("alignment.rows", { shown: rows.length, total: whole(positions.total) })),
    sentences && note(t("omitted.sentences", sentences)),
  );
}
