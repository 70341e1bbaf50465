// An n-gram model's back-offs, down to the n-gram that matched.

function lookupsPanel({ step }) {
  if (!step?.lookups.length) return null;
  const rows = step.lookups.map(({ context, logprob, backoff }, index) => {
    const found = index === step.lookups.length - 1;
    const outcome = found ? "found" : backoff === null ? "no_context" : "backed_off";
    const texts = labels([...context, step.text].map((text) => ({ text })));
    const amount = found ? logprob : (backoff ?? 0);
    return el(
      "tr",
      {},
      el("td", {}, t("lookups.order", { order: context.length + 1 })),
      el(
        "th",
        { scope: "row" },
        el(
          "bdi",
          {},
          texts.map((text) => directed(text, token(text))),
        ),
      ),
      el("td", {}, t(`lookups.${outcome}`)),
      el("td", {}, index > 0 && "× ", Math.exp(amount ?? -Infinity).toPrecision(3)),
    );
  });
  const product = Math.exp(step.logprob ?? -Infinity).toPrecision(3);
  return panel(
    "lookups",
    scrolling(
      "lookups",
      el(
        "table",
        { class: "lookups" },
        headings("", t("lookups.ngram"), t("lookups.outcome"), t("lookups.factor")),
        el("tbody", {}, rows),
        el(
          "tfoot",
          {},
          el(
            "tr",
            {},
            el("td", { colspan: 3 }, t("lookups.product")),
            el("td", {}, `= ${product}`),
          ),
        ),
      ),
    ),
  );
}
