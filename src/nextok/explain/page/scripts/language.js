// The language and the theme, which hold for the whole document.

const WORDS = { en: ENGLISH, zh: CHINESE };
let language = navigator.language.startsWith("zh") ? "zh" : "en";

/** A phrase, as a list of pieces: `values` fill its {blanks}, and may be elements. */
function phrase(key, values = {}) {
  const pieces = WORDS[language][key].split(/\{(\w+)\}/);
  return pieces.map((piece, index) => (index % 2 ? values[piece] : piece));
}

function t(key, values) {
  return phrase(key, values).join("");
}

function switches() {
  const root = document.documentElement;
  const isDark = () =>
    root.dataset.theme
      ? root.dataset.theme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
  const tongue = el("button", { type: "button", "data-key": "language" });
  const theme = el("button", { type: "button", "data-key": "theme" });

  function label() {
    root.lang = language === "zh" ? "zh-Hans" : "en";
    tongue.lang = language === "zh" ? "en" : "zh-Hans";
    tongue.textContent = t("switch.language");
    theme.textContent = t(isDark() ? "switch.light" : "switch.dark");
  }

  tongue.addEventListener("click", () => {
    language = language === "zh" ? "en" : "zh";
    label();
    document.dispatchEvent(new Event("nextok:language"));
  });
  theme.addEventListener("click", () => {
    root.dataset.theme = isDark() ? "light" : "dark";
    label();
  });
  label();
  return el("div", { class: "switches" }, tongue, theme);
}
