// What the other scripts use of the document.

const { el } = nextok;
const find = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];

/** Whether a key belongs to an IME. Safari ends the composition first, but keeps the key's code. */
function isComposing(event) {
  return event.isComposing || event.keyCode === 229;
}
