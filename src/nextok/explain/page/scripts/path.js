// The path of one token through the network, and the state of a recurrent one.

const VALUES = 8; // cells in a strip
const BLOCKS = [
  "recurrent",
  "attention",
  "convolution",
  "linear_attention",
  "cross_attention",
  "feed_forward",
];

function pathPanel(view) {
  const { inside } = view.data;
  if (!inside?.stacks.length) return null;
  const stack = inside.stacks.find(({ name }) => name === view.state.stack) ?? inside.stacks.at(-1);
  const stackChoices = inside.stacks.map(({ name }) => [name, t(`stack.${name}`)]);
  const row = stack.rows.findIndex(({ position }) => position === view.position(stack));
  return panel(
    "path",
    el(
      "div",
      { class: "controls" },
      inside.stacks.length > 1 &&
        chooser("path-stack", t("path.stack"), stackChoices, stack.name, (name) =>
          view.change({ stack: name }),
        ),
      positionChooser(view, "path-token", stack),
      predictsNote(view, stack, view.position(stack)),
    ),
    row < 0 ? unobserved(view) : pathOf(view, stack, row),
  );
}

function pathOf(view, stack, row) {
  const { data } = view;
  const { position, text } = stack.rows[row];
  const last = stack === data.inside.stacks.at(-1);
  // How many positions the tensors hold: an encoder reads all of its text at once.
  const sourceLength = data.omitted.source?.total ?? data.source.length;
  const length = stack.name === "decoder" ? position + 1 : last ? data.prompt.length : sourceLength;
  const layers = observedLayers(stack);
  const layer = layers.includes(view.state.layer) ? view.state.layer : layers[0];
  const within = (block) =>
    stack.path.filter((each) => each.block === block && (each.layer ?? layer) === layer);
  const facts = {
    ...stack,
    width: whole(data.inside.width),
    vocabulary: whole(data.model.vocab_size),
    scale: stack.embedding_scale && brief(stack.embedding_scale),
    activation: stack.activation && t(`activation.${stack.activation}`),
  };

  const station = (name, shape, strip, rms) =>
    el(
      "li",
      { class: "station" },
      el("div", {}, el("b", {}, t(`part.${name}`)), note(t(`part.${name}.note`, facts))),
      el(
        "p",
        { class: "shape" },
        el("code", {}, shape.map(whole).join(" × ")),
        rms !== undefined && el("small", {}, t("path.rms", { rms: brief(rms) })),
      ),
      strip,
    );

  function vectorStations(block) {
    return within(block).map((point) => [
      point.part === "mixed" && weightStation(block === "cross_attention"),
      station(
        partName(data, stack, point),
        [length, point.width],
        vectorStrip(point, row),
        point.rms[row],
      ),
    ]);
  }

  function weightStation(cross) {
    const map = stack.attention.find((each) => each.layer === layer && each.cross === cross);
    const keys = cross ? stack.source_keys : stack.keys;
    const best = map && mostAttended(keys, meanOf(map.weights)[row], 5);
    const strip = map
      ? tokenStrip(best, ({ weight }) => [percent(weight), weight], false)
      : missingMap(stack, layer);
    return station("weights", [stack.heads, length, cross ? sourceLength : length], strip);
  }

  const section = (name, ...stations) =>
    stations.flat(Infinity).some(Boolean) &&
    el("section", {}, el("h3", {}, t(`block.${name}`)), el("ol", {}, stations));
  const input = stack.rows.slice(0, row + 1).filter((each) => each.position > position - 5);
  const step = last && view.steps.find((each) => each.position === position);
  const best = step ? step.candidates.slice(0, 5) : [];
  const likelihood = (show) => (each) => [show(each), each.probabilities[0]];
  const ownPositions = ["rotary", "relative"].includes(stack.positions);
  return el(
    "div",
    { class: "path" },
    section(
      "embedding",
      station(
        "ids",
        [length],
        tokenStrip(input, (each) => [each.token_id, each.position === position ? 0.6 : 0], false),
      ),
      vectorStations("embedding"),
      ownPositions && station(`position.${stack.positions}`, [], null),
    ),
    layer === undefined && note(t("unobserved.layers")),
    layer !== undefined &&
      el(
        "div",
        { class: "layer" },
        el(
          "div",
          { class: "controls" },
          layerChooser(view, "path-layer", layers, layer),
          note(t(stack.layers > 1 ? "path.layers" : "path.one_layer", facts)),
        ),
        BLOCKS.map((block) => section(block, vectorStations(block))),
      ),
    section(
      best.length ? "head" : "output",
      vectorStations("final_norm"),
      best.length > 0 && [
        station(
          "logits",
          [1, data.model.vocab_size],
          tokenStrip(
            best,
            likelihood((each) => fixed(each.logits[0])),
          ),
        ),
        station(
          "softmax",
          [1, data.model.vocab_size],
          tokenStrip(
            best,
            likelihood((each) => percent(each.probabilities[0])),
          ),
        ),
      ],
    ),
    !last && note(phrase("path.to_decoder", { token: token(text) })),
  );
}

/** Where a part's meaning depends on its place, so does the name of its words. */
function partName({ inside }, stack, { block, part }) {
  if (part === "token" && (stack.embedding_scale ?? 1) !== 1) return "scaled_token";
  if (part === "position" && stack.segments) return "position.segment";
  if (part === "position") return `position.${stack.positions}`;
  if (part === "norm") return `norm.${stack.norm}`;
  if (part === "hidden")
    return block === "recurrent" ? inside.architecture : stack.gated ? "gated" : "hidden";
  if (part === "sum") return block === "embedding" ? "input" : "sum";
  if (part === "gated") return "output_gate";
  if (part === "update" && block === "convolution") return "projected";
  if (part === "update") return block === "feed_forward" ? "down" : "merged";
  return part === "query" && block === "cross_attention" ? "cross_query" : part;
}

function vectorStrip({ values, rms, width }, row) {
  return el(
    "div",
    { class: classes("values", width > VALUES && "more") },
    values[row].slice(0, VALUES).map((value) => el("span", signed(value, rms[row]), brief(value))),
  );
}

/** `describe` gives each token's figure, and how strongly to colour it. */
function tokenStrip(tokens, describe, more = true) {
  const cells = tokens.map((each) => {
    const [figure, share] = describe(each);
    return el("span", { "--share": shade(share) }, token(each.text), figure);
  });
  return el("div", { class: classes("values", more && "more") }, cells);
}

function statePanel(view) {
  const { inside } = view.data;
  if (!inside?.state_size) return null;
  const [stack] = inside.stacks;
  const states = stack.path.filter(({ part }) => part === "hidden");
  const { layer, values, rms } =
    states.find((each) => each.layer === view.state.layer) ?? states[0];
  const cell = ({ index, text }, column) => {
    const value = values[index][column];
    const title = `${spelled(text)} [${column}]${t("colon")}${fixed(value)}`;
    return el("td", { ...signed(value, rms[index]), title });
  };
  const columns = values[0].map((_, position) => ({ position, text: String(position) }));
  const sizes = {
    size: whole(inside.state_size),
    width: whole(inside.width),
    layers: stack.layers,
  };
  return panel(
    "state",
    el("p", {}, t(`state.${inside.architecture}`, sizes)),
    el(
      "div",
      { class: "controls" },
      layerChooser(
        view,
        "state-layer",
        states.map((each) => each.layer),
        layer,
      ),
    ),
    heatmap(view, "state", stack, {
      rows: indexedRows(stack),
      columns,
      cell,
      height: allPositions(view, stack),
    }),
  );
}
