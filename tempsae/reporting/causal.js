// The causal tests of an edge, one for each mode of `intervene`.

// The most telling first.
const MODES = {
  patch: { does: "The source is removed before its block, with the text fixed.", edit: "Source removed" },
  ablate: { does: "The source is removed, and the model writes on.", edit: "Source removed" },
  steer: { does: "The source is added to random prompts, and the model writes on.", edit: "Source added" },
};
const VERDICTS = {
  pass: { title: "Passes", tone: "good", sign: "✓", words: "passes" },
  fail: { title: "Fails", tone: "bad", sign: "✗", words: "fails" },
  inconclusive: { title: "Inconclusive in", tone: "unsure", sign: "?", words: "is inconclusive" },
};

const testsOf = (edge) => Object.keys(MODES).filter((mode) => edge.tests[mode]?.verdict).map((mode) => [mode, edge.tests[mode]]);
const modesRun = () => Object.keys(MODES).filter((mode) => selection.edges.some((edge) => edge.tests[mode]));
const named = (mode) => mode[0].toUpperCase() + mode.slice(1);

function verdictBadge(mode, test) {
  const { tone, sign, words } = VERDICTS[test.verdict];
  return badge(tone, `${sign} ${mode}`, `${named(mode)} ${words}${test.reason ? `: ${test.reason}` : ""}`);
}

function modeTotals(mode) {
  const [passes, fails, unsure] = Object.keys(VERDICTS).map((verdict) => selection.edges.filter((edge) => edge.tests[mode]?.verdict === verdict).length);
  const rate = selection.error_rates[mode];
  const bounded = mode === "steer" ? "The chance of passing any edge that has no effect" : "The expected share of passes that have no effect";
  return [`Pass ${mode}`, outOf(passes, passes + fails + unsure), [`Fail: ${fails}. Inconclusive: ${unsure}.`, rate && ` ${bounded} is at most ${percent(rate)}.`]];
}

function effectWords(test) {
  if (test.effect == null) return null;
  const [verb, link] = test.effect < 0 ? ["takes", "from"] : ["adds", "to"];
  const amount = `The source ${verb} ${number(Math.abs(test.effect))} ${link} the target`;
  const part = test.effect_share != null ? `, ${share(Math.abs(test.effect_share))} of its activation` : "";
  const documents = test.tested_documents != null ? `, in ${counted(test.tested_documents, "document")}` : "";
  return `${amount}${part} (effect ${interval(test.effect_low, test.effect_high)}${documents}). `;
}

function editedPassages(mode, { before, after }) {
  const quoted = (title, one) =>
    html("li", passage(one.text, rolesOf(one)), html("p.activations", html("b", title), `target ${number(one.target_activation)}`));
  return html("ol.passages.edited", quoted("No edit", before), quoted(MODES[mode].edit, after));
}

function testResult([mode, test]) {
  const { tone, words } = VERDICTS[test.verdict];
  const p = test.p_value != null && test.effect != null && (test.p_value < 0.001 ? ", corrected p < 0.001" : `, corrected p = ${brief(test.p_value)}`);
  // A failure that was stored with no reason says only that the effect was not significant.
  const reason = test.reason ?? (test.verdict === "fail" && "no significant effect was found, which does not rule one out");
  const other = test.beats_other_feature != null && `It ${test.beats_other_feature ? "beats" : "is not shown to beat"} another feature of the same token.`;
  return html(
    "div.test",
    { "data-mode": mode },
    html("p", { title: MODES[mode].does }, html(`b.${tone}`, `${named(mode)} ${words}`), reason ? [": ", reason] : p && html("span.quiet", p)),
    html("p.quiet.small", effectWords(test), other),
    test.edited && editedPassages(mode, test.edited),
  );
}

function causalPart(edge) {
  if (!isDelayed(edge)) return aside("It gets no verdict: at one token, an edit would only measure the vectors' overlap. ", selection.direction);
  if (!DATA.site || edge.rank == null) return null;
  const better = !edge.tests.patch && selection.commands.intervene && aside(testsOf(edge).length ? "For the most sensitive test, run " : "Not tested: run ", command(selection.commands.intervene), ".");
  return part("Causal tests", testsOf(edge).map(testResult), better);
}
