// The causal tests of an edge, one for each mode of `intervene`.

// The most telling first.
const MODES = {
  patch: { does: "The source is removed before its block, with the text fixed.", edit: "Source removed" },
  ablate: { does: CIRCUIT ? "The source is set to its usual level at its block, with the text fixed." : "The source is removed, and the model writes on.", edit: "Source removed" },
  steer: { does: "The source is added to random prompts, and the model writes on.", edit: "Source added" },
};
const VERDICTS = {
  pass: { title: "Passes", tone: "good", sign: "✓", words: "passes", means: "It passes: on held-out text, editing the source changes the target, more than a control edit does." },
  fail: { title: "Fails", tone: "bad", sign: "✗", words: "fails", means: "It fails: the effect is too small to matter, or has the wrong sign." },
  inconclusive: { title: "Inconclusive in", tone: "unsure", sign: "?", words: "is inconclusive", means: "It is inconclusive: the test had too little to go on. Open the edge to read why." },
};

const testsOf = (edge) => Object.keys(MODES).filter((mode) => edge.tests[mode]?.verdict).map((mode) => [mode, edge.tests[mode]]);
const modesRun = () => Object.keys(MODES).filter((mode) => selection.edges.some((edge) => edge.tests[mode]));
const named = (mode) => mode[0].toUpperCase() + mode.slice(1);

const isStale = (edge, step) => edge.needs_retest.includes(step);
const STALE = "An earlier release gave this by a faulty test, so it needs a new test.";
/** Null unless the verdict is sound. */
const verdictOf = (edge, mode) => (isStale(edge, mode) ? null : edge.tests[mode]?.verdict);

/** A pass in any mode, or else the verdict of the most telling one. */
function ownVerdict(edge) {
  const verdicts = Object.keys(MODES).map((mode) => verdictOf(edge, mode)).filter(Boolean);
  return verdicts.includes("pass") ? "pass" : verdicts[0];
}

function verdictBadge(edge, mode, test) {
  const { tone, sign, words } = VERDICTS[test.verdict];
  if (isStale(edge, mode)) return badge("warn", `${sign} ${mode}, needs a new test`, STALE);
  return badge(tone, `${sign} ${mode}`, `${named(mode)} ${words}${test.reason ? `: ${test.reason}` : ""}`);
}

function modeTotals(mode) {
  const [passes, fails, unsure] = Object.keys(VERDICTS).map((verdict) => selection.edges.filter((edge) => verdictOf(edge, mode) === verdict).length);
  const stale = selection.edges.filter((edge) => isStale(edge, mode)).length;
  const rate = Math.max(...selection.edges.map((edge) => (verdictOf(edge, mode) && edge.tests[mode].error_rate) || 0));
  const untested = selection.edges.filter((edge) => !isOfM(edge) && !edge.tests[mode]).length;
  const bounded = mode === "steer" ? "The chance of passing any edge that has no effect" : "The expected share of passes that have no effect";
  return [`Pass ${mode}`, outOf(passes, passes + fails + unsure + stale), [`Fail: ${fails}. Inconclusive: ${unsure}.`, untested > 0 && ` Not tested: ${untested}.`, stale > 0 && ` In need of a new test: ${stale}.`, rate > 0 && ` ${bounded} is at most ${percent(rate)}.`]];
}

/** The effect, its interval and the least that passes are all shares of the target, wherever its level is known. */
function effectWords(edge, test) {
  if (test.effect == null) return null;
  const [verb, link, sign] = test.effect < 0 ? ["takes", "from", -1] : ["adds", "to", 1];
  const amount = `${edge.lag_high > edge.lag_low ? `Summed over lags ${lagsOf(edge)}, the` : "The"} source ${verb} ${number(Math.abs(test.effect))} ${link} the target`;
  const documents = test.tested_documents != null ? `, in ${counted(test.tested_documents, "document")}` : "";
  const [low, high] = [sign * test.effect_low, sign * test.effect_high].sort((one, other) => one - other);
  if (!test.effect_share) return `${amount} on average (${interval(low, high)}${documents}). `;
  const level = test.effect / test.effect_share;
  const size = `${amount} on average: ${share(Math.abs(test.effect_share))} of its activation (${percent(low / level)} to ${percent(high / level)}${documents}). `;
  if (test.least_effect == null) return size;
  // The least effect is a share of the target with the source or without it, whichever is larger.
  const least = test.least_effect * Math.max(1, 1 - test.effect_share);
  const basis = least > test.least_effect ? `, which is ${share(test.least_effect)} of the target without the source` : "";
  return `${size}A pass must lie clearly beyond ${percent(least)}${basis}. `;
}

function editedPassages(mode, { before, after }) {
  const quoted = (title, one) =>
    html("li", passage(one.text, rolesOf(one)), html("p.activations", html("b", title), `target ${number(one.target_activation)} at the marked token`));
  return html("ol.passages.edited", quoted("No edit", before), quoted(MODES[mode].edit, after));
}

function testResult(edge, mode, test) {
  const { tone, words } = VERDICTS[test.verdict];
  const p = test.p_value != null && test.effect != null && (test.p_value < 0.001 ? ", corrected p < 0.001" : `, corrected p = ${brief(test.p_value)}`);
  const other = test.beats_other_feature != null && `It ${test.beats_other_feature ? "beats" : "is not shown to beat"} another feature of the same token, which a pass does not need.`;
  return html(
    "div.test",
    { "data-mode": mode },
    html("p", html(`b.${tone}`, `${named(mode)} ${words}`), test.reason ? [": ", test.reason] : p && html("span.quiet", p)),
    isStale(edge, mode) && html("p.notice", STALE),
    html("p.quiet.small", MODES[mode].does, " ", effectWords(edge, test), other),
    test.edited && editedPassages(mode, test.edited),
    mechanism(test),
    mode === edge.mode && throughTarget(edge),
  );
}

function causalPart(edge) {
  if (isOfM(edge)) return aside("It gets no verdict: at one token, an edit would only measure the vectors' overlap. ", DATA.direction);
  if (!DATA.site) return null;
  const advice = !verdictOf(edge, CIRCUIT ? "ablate" : "patch") && selection.options && aside(testsOf(edge).length ? "For the most sensitive test, run " : "Not tested: run ", command(stepCall("intervene")), ".");
  return part("Causal tests", testsOf(edge).map(([mode, test]) => testResult(edge, mode, test)), advice);
}
