// What each figure and mark means. The table's key, the side panel and the summary all read it from here.

const TERMS = {
  rank: "The edge's place in this selection's ranking, among those of its kind.",
  source: CIRCUIT ? "The feature that the edge starts from, at an earlier block." : "The feature that fires first. In an edge of M, one of two features that fire together.",
  target: CIRCUIT ? "The feature that the source helps to compute, or holds down, at a later block." : "The feature that fires later. In an edge of M, the other of the two.",
  lag: `How many tokens after the source the target comes: +2–9 is two to nine tokens later. ${CIRCUIT ? "0" : "M"} is the same token.`,
  head: "The attention head that carries most of an edge that passes its test. 3.7 is head 7 of block 3. By key, the source draws the head's attention. By value, it is what the head copies.",
  predicts: "The next tokens that the edge makes likelier through its target alone, on held-out text. Shown for an edge that passes its test.",
  raises: "The next tokens that the source makes likelier, by every path and not only through this target. Shown for an edge that passes its test.",
  worth: "How far the edge should move the next token's distribution, by gradients on training text. In millinats (thousandths of a nat) a token.",
  through: "How far the edge moves the next token's distribution through its target alone, measured on held-out text. In millinats a token.",
  family: "Edges with like heads, lags and effects on the prediction are one mechanism. Family 1 has the most worth.",
  strength: "The weight, times the source's standard deviation, over the target's. A negative one means less of the target.",
  total: "What the source adds to the target at these lags by every path through the run's edges, in the units of strength. It describes the fit, and is no causal test.",
  correlation: "The plain correlation of the two features, and the target's place among the features that the source is most correlated with.",
  share: "The part of the target's activation that the source gives, as gradients on training text predict it. It is marked ~. A negative source holds the target down. Gradients can overstate an edge, and sources can cancel, so it can pass 100%.",
  measured: "The part of the target's activation that goes when the source is removed, measured on held-out text. It is negative if the target then rises.",
  lift: "How many times likelier the target is with the source than at any token, on held-out text.",
  within: "Lift against the target's rate in the same documents, which a shared topic cannot raise.",
  support: "How many times both features fired, at the edge's lags, in held-out text.",
  context: "The share of the target that its own token does not explain. It is usually near 0 in a model with random weights.",
  phrase: "The largest share of the edge's occurrences that one fixed phrase accounts for.",
  repeated: "The share of the edge's occurrences that lie in passages seen before, such as boilerplate. They are not counted.",
  beyond: "Whether the source still predicts the target once the source's token is known. If so, the edge says more than a table of word pairs.",
  tokenLift: "The lift of the two features' top tokens, counted in the text with no model.",
  halves: "The training documents are split in two at random. This counts the halves that give the edge a weight of its sign.",
  recurs: "The other runs in which features like these two have an edge like this one.",
  overlap: "The cosine of the two features' decoder vectors. Near 1, they are nearly one feature.",
  evidence: "What the tests found. The marks are listed below.",
  feature: "A feature's label, and then its id. An automatic label names the tokens that it fires on, or after. A grey, slanted label fits poorly, and † marks one that a model wrote.",
  score: "How well the automatic label fits: its correlation with the feature's activation on held-out text. 1 is perfect.",
  fired: "The number of training tokens at which the feature was active.",
  sources: "How many features of earlier blocks have an edge into it. A feature that was not weighed has sources too, but they are not known.",
  tokens: "The tokens on which it fires most. ␣ is a space.",
};

/** Rows of [mark, meaning], for the marks that this selection's table can show. */
function marks() {
  const some = (test) => selection.edges.some(test);
  const findings = [...new Set(selection.edges.map((edge) => edge.finding))];
  return [
    ...findings.map((finding) => [finding, DATA.findings[finding]]),
    ...modesRun().map((mode) => [mode, MODES[mode].does]),
    ...(modesRun().length ? Object.values(VERDICTS).map(({ sign, means }) => [sign, means]) : []),
    some((edge) => edge.weight < 0) && ["negative", "With more of the source, there is less of the target."],
    some((edge) => edge.doubts.length) && ["doubts", "What speaks against the edge. Open it to read them."],
    some((edge) => edge.needs_retest.length) && ["needs a new …", "That result is outdated, or an earlier release gave it by a faulty test. Run its command again."],
    some((edge) => edge.recurs != null) && ["2/3 runs", `${TERMS.recurs} A run that did not weigh the pair is left out.`],
    some(showsOverlap) && ["overlap", TERMS.overlap],
    some((edge) => edge.family != null) && ["family", TERMS.family],
  ];
}

/** Above the list. Nothing is explained only under the mouse. */
function drawKey() {
  const columns = columnsNow().map(([name, column]) => [column.title, TERMS[name]]);
  fill(byId("meanings"), facts([...columns, ...(place.view === "features" ? [] : marks())]));
}

/** Rows of [term, value, meaning]. Pressing a term shows its meaning. */
function explainedFacts(rows) {
  function row([term, value, meaning]) {
    if (!meaning) return html("div", html("dt", term), html("dd", value));
    const note = html("small", { hidden: true }, meaning);
    function onclick({ currentTarget }) {
      note.hidden = !note.hidden;
      currentTarget.setAttribute("aria-expanded", !note.hidden);
    }
    return html("div", html("dt", html("button.term", { "aria-expanded": "false", onclick }, term)), html("dd", value, note));
  }
  return html("dl.facts", rows.filter(Boolean).map(row));
}

/** A few meanings, folded away under a list of figures. */
const howToRead = (...rows) => html("details.key", html("summary", "What these figures mean"), facts(rows));
