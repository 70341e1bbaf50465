// An explanation in an element: what is selected, and redrawing when that changes.

const STEP_PANELS = [
  beamsPanel,
  candidatesPanel,
  lookupsPanel,
  alignmentPanel,
  attentionPanel,
  statePanel,
  guessesPanel,
  pathPanel,
];
const views = new WeakMap(); // by element

class View {
  constructor(element, data) {
    this.element = element;
    this.given = data;
    this.data = withLabels(data);
    const blocked = data.ending?.step ? [{ ...data.ending.step, label: "" }] : [];
    this.steps = [...this.data.steps, ...blocked];
    this.state = { step: 0, positions: {}, cursors: {} };
  }

  get step() {
    return this.steps[this.state.step];
  }

  /** The last tokens of the text that this step continues. */
  before(count) {
    const { generation, source, prompt } = this.data;
    const tokens = [...(source.length ? [] : prompt), ...this.steps.slice(0, this.state.step)];
    return generation ? tokens.slice(-count) : [];
  }

  /** The position of a stack to follow: the step's own, unless the reader has picked another. */
  position(stack) {
    const own = stack === this.data.inside.stacks.at(-1) ? this.step?.position : undefined;
    return this.state.positions[stack.name] ?? own ?? stack.rows[0].position;
  }

  follow(stack, position) {
    const last = stack === this.data.inside.stacks.at(-1);
    const step = last && this.steps.find((each) => each.position === position);
    if (step) this.open(step.index);
    else this.change({ positions: { ...this.state.positions, [stack.name]: position } });
  }

  open(step) {
    if (this.steps[step]) this.select({ step, positions: {}, node: null });
  }

  /** Changes the step or the beam's box. In the text and in the tree, the focus goes along. */
  select(changes) {
    const inText = document.activeElement?.matches(".piece");
    const inTree = document.activeElement?.matches(".fate");
    this.change(changes);
    const [piece, node] = [".piece", ".fate"].map((each) =>
      this.element.querySelector(`${each}[aria-current]`),
    );
    if (piece) reveal(piece, ".passage");
    if (node) reveal(node, ".scroll");
    (inText ? piece : inTree ? node : null)?.focus({ preventScroll: true });
  }

  change(changes) {
    // Panels change in height from step to step. The one being read should stay where it is.
    const bounds = (element) => element.getBoundingClientRect();
    const panels = () => [...this.element.querySelectorAll("[data-panel]")];
    const reading = panels().findIndex((each) => bounds(each).bottom > innerHeight / 4);
    const top = reading > 0 && bounds(panels()[reading]).top;
    Object.assign(this.state, changes);
    this.draw();
    if (reading > 0 && panels()[reading]) scrollBy(0, bounds(panels()[reading]).top - top);
  }

  draw() {
    const keyed = (root) => [...root.querySelectorAll("[data-key]")];
    const focused = document.activeElement;
    const hadFocus = this.element.contains(focused);
    const before = new Map(
      keyed(this.element).map((each) => [each.dataset.key, [each.scrollLeft, each.scrollTop]]),
    );
    const panels = STEP_PANELS.map((draw) => draw(this)).filter(Boolean);
    const root = el(
      "div",
      { class: "explanation", tabindex: -1, onkeydown: (event) => this.press(event) },
      [aboutLine(this), textPanel(this), stepper(this, panels)],
      [panels, optionsPanel(this), omittedPanel(this)],
    );
    views.set(root, this);
    this.element.replaceChildren(root);
    for (const each of keyed(root)) {
      const [left, top] = before.get(each.dataset.key) ?? [];
      if (left || top) each.scrollTo(left, top);
    }
    const successor = keyed(root).find((each) => each.dataset.key === focused?.dataset.key);
    if (hadFocus) (successor ?? root).focus({ preventScroll: true });
  }

  press(event) {
    if (event.target.matches("select, .scroll")) return;
    const { step } = this.state;
    const ends = event.target.matches(".piece") && {
      Home: 0,
      End: this.steps.length - 1,
      " ": step,
    };
    const target = { ArrowLeft: step - 1, ArrowRight: step + 1, ...ends }[event.key];
    if (target !== undefined && takes(event)) this.open(target);
  }
}

/** Scrolls the box around an element, but never the page. */
function reveal(element, selector) {
  const box = element.closest(selector);
  const [inner, outer] = [element, box].map((each) => each.getBoundingClientRect());
  if (inner.left < outer.left || inner.right > outer.right)
    box.scrollLeft += inner.left - outer.left - outer.width / 2 + inner.width / 2;
  if (inner.top < outer.top || inner.bottom > outer.bottom)
    box.scrollTop += inner.top - outer.top - outer.height / 2;
}

/** Draws the result of `Explanation.to_dict()`. Given the same one again, it keeps the selection. */
function render(element, data) {
  const view = views.get(element.firstElementChild);
  (view?.given === data ? view : new View(element, data)).draw();
  const piece = element.querySelector(".piece[aria-current]");
  if (piece) reveal(piece, ".passage"); // it may come after a long prompt
}

document.addEventListener("nextok:language", () => {
  for (const root of document.querySelectorAll(".explanation")) views.get(root)?.draw();
});

document.addEventListener("keydown", (event) => {
  if (event.target === document.body)
    views.get(document.querySelector(".explanation"))?.press(event);
});

globalThis.nextok = { render, switches, el, language: () => language };
