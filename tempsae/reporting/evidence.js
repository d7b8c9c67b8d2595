// What held-out text says about an edge: as badges, as filters, and in words.

const STRONG_LIFT = 3;
const OUTDATED = "This comparison is outdated, so run compare again.";

const inTheModel = (edge) => edge.finding.startsWith("model");
const isDelayed = (edge) => edge.kind === "delayed";
const isOfM = (edge) => !CIRCUIT && !isDelayed(edge);
/** An edge of M says only that two features go together, so it gets no arrow. */
const joiner = (edge) => (isOfM(edge) ? (edge.weight < 0 ? "seldom with" : "with") : edge.weight < 0 ? "⊣" : "→");
const isTwin = (edge) => !CIRCUIT && edge.source !== edge.target && Math.abs(edge.overlap) >= DATA.same_feature;

const showsOverlap = (edge) => (isOfM(edge) || isTwin(edge)) && edge.overlap != null;

const lagsOf = (link) => (link.lag_low === link.lag_high ? `${link.lag_low}` : `${link.lag_low}–${link.lag_high}`);
const lagTag = (link) => (link.lag ? html("span.lag.delayed", `+${lagsOf(link)}`) : html("span.lag.instantaneous", CIRCUIT ? "0" : "M"));

const verdictFilter = (mode, verdict) => [`${VERDICTS[verdict].title} ${mode}`, (edge) => verdictOf(edge, mode) === verdict];

const EVIDENCE = {
  any: ["Any evidence", () => true],
  model: ["Shown in the model", inTheModel],
  text: ["Only a regularity of the text, so far", (edge) => edge.finding === "text regularity"],
  untested: ["Not tested in the model", (edge) => !isOfM(edge) && !testsOf(edge).length],
  retest: ["Needs a new test", (edge) => edge.needs_retest.length > 0],
  supported: ["Holds in held-out text", (edge) => edge.supported === true],
  unsupported: ["Not supported", (edge) => edge.supported === false],
  general: ["General", (edge) => edge.general === true],
  doubted: ["Has doubts", (edge) => edge.doubts.length > 0],
  repeats: ["Mostly in repeated passages", (edge) => edge.repeated_share > 0.5],
  ...Object.fromEntries(Object.keys(MODES).flatMap((mode) => Object.keys(VERDICTS).map((verdict) => [`${mode}-${verdict}`, verdictFilter(mode, verdict)]))),
  beyond: ["Predicts beyond the token", (edge) => edge.beyond_token === true],
  token: ["Not shown beyond the token", (edge) => edge.beyond_token === false],
  lift: [`Lift surely ${STRONG_LIFT} or more`, (edge) => edge.lift_low >= STRONG_LIFT],
  recurs: ["Recurs in every other run", (edge) => edge.compared_runs > 0 && edge.recurs === edge.compared_runs],
  negative: ["Negative", (edge) => edge.weight < 0],
  twin: ["Near-duplicate features", isTwin],
};

function badges(edge) {
  const doubts = edge.doubts.map(sentence).join("\n");
  return html(
    "span.badges",
    badge(inTheModel(edge) ? "good" : edge.supported ? "plain" : "faint", edge.finding),
    CIRCUIT && !testsOf(edge).length && badge("faint", "not tested"),
    edge.weight < 0 && badge("plain", "negative"),
    edge.family != null && !foldsFamilies() && badge("delayed", `family ${edge.family}`),
    isStale(edge, "eval") && badge("warn", "needs a new eval", STALE),
    isStale(edge, "compare") && badge("warn", "needs a new compare"),
    testsOf(edge).map(([mode, test]) => verdictBadge(edge, mode, test)),
    doubts && badge("warn", counted(edge.doubts.length, "doubt"), doubts),
    edge.recurs != null && badge("plain", edge.compared_runs ? `${edge.recurs}/${edge.compared_runs} runs` : "not weighed elsewhere"),
    showsOverlap(edge) &&
      badge(isTwin(edge) ? "warn" : "faint", `overlap ${edge.overlap.toFixed(2).replace("-", "−")}`, "Cosine of the decoder vectors"),
  );
}

/** Whose edge it is, whether held-out text bears it out, and then each doubt. */
function standing(edge) {
  const together = `The run finds ${edge.weight < 0 ? "less of one feature where the other fires" : "these two features together, at one token"}. That does not show that either acts on the other.`;
  const narrow = edge.general === false && edge.supported && [", but is not general", edge.why_not_general && `: ${edge.why_not_general}`];
  return [
    html("p", html(inTheModel(edge) ? "b.good" : "b", sentence(edge.finding)), " ", isOfM(edge) && edge.weight ? together : DATA.findings[edge.finding]),
    isUnweighed(DATA.features[edge.target]) && notWeighed(edge.target),
    edge.supported != null && html("p", edge.supported ? "It holds" : "It is not shown to hold", " in held-out text", edge.general ? ", and is general" : narrow, "."),
    isStale(edge, "eval") && html("p.notice", STALE),
    edge.doubts.length > 0 && html("ul.doubts.notice", edge.doubts.map((doubt) => html("li", literal(sentence(doubt))))),
  ];
}

function evidenceFacts(edge) {
  const row = (term, meaning, value, gloss) => [term, [value, gloss && html("span.quiet", gloss)], meaning];
  const documents = edge.documents != null ? ` in ${counted(edge.documents, "document")}` : "";
  const kin = selection.edges.filter((other) => other.family === edge.family);
  const sureness = " The weight is what the source adds to a firing of the target, and t is that over its standard error.";
  return explainedFacts([
    edge.worth != null && row("Worth", TERMS.worth, millinats(edge.worth), " millinats a token, predicted"),
    edge.family != null && row("Family", TERMS.family, edge.family, `, of ${counted(kin.length, "edge")} in this selection`),
    !CIRCUIT && edge.weighed !== false && row("Strength", TERMS.strength, fixed(edge.strength), ` from a weight of ${number(edge.weight)}`),
    edge.total_effect != null && row("Total effect", TERMS.total, fixed(edge.total_effect), ", by every path"),
    edge.correlation != null && row("Correlation", TERMS.correlation, fixed(edge.correlation), `, in place ${whole(edge.correlation_rank)}`),
    edge.share != null && row("Share", TERMS.share + sureness, predictedShare(edge.share), ` of the target, predicted from a weight of ${number(edge.weight)}${edge.t ? ` (t = ${brief(edge.t)})` : ""}`),
    edge.support != null && row("Support", TERMS.support, counted(edge.support, "time") + documents, ", held out"),
    edge.lift != null && row("Lift", TERMS.lift, `${brief(edge.lift)}×`, edge.lift_low != null && ` 95%: ${interval(edge.lift_low, edge.lift_high)}`),
    edge.lift_within != null && row("Lift within", TERMS.within, `${brief(edge.lift_within)}×`, " the rate in the same documents"),
    edge.phrase_share != null && row("One phrase", TERMS.phrase, share(edge.phrase_share), " of its occurrences, at most"),
    edge.repeated_share != null && row("Repeated", TERMS.repeated, share(edge.repeated_share), " seen before, and not counted"),
    edge.beyond_token != null && row("Beyond token", TERMS.beyond, edge.beyond_token ? "yes" : "not shown", `, partial correlation ${fixed(edge.partial_correlation)}`),
    edge.context_share != null && row("Context share", TERMS.context, share(edge.context_share), " of the target, that its own token does not explain"),
    edge.token_lift != null && row("Token lift", TERMS.tokenLift, `${brief(edge.token_lift)}×`, " for the two bare top tokens, with no model"),
    edge.halves != null && row("Halves", TERMS.halves, `${edge.halves} of 2`, " refits give it a weight"),
    ...Object.entries(edge.extra).map(([name, value]) => row(name, null, typeof value === "number" ? number(value) : String(value ?? NONE))),
    edge.recurs != null && row("Recurs", TERMS.recurs, edge.compared_runs ? `in ${edge.recurs} of ${counted(edge.compared_runs, "other run")}` : "not weighed there"),
    edge.overlap != null && row("Vector overlap", TERMS.overlap, fixed(edge.overlap), isTwin(edge) && ", so they are near-duplicates"),
  ]);
}

function groupTable(edge) {
  const groups = Object.entries(edge.groups).sort(([, a], [, b]) => b.support - a.support);
  const row = ([name, counts]) =>
    html("tr", html("th", { scope: "row" }, literal(name)), [whole(counts.support), whole(counts.documents), brief(counts.lift_within)].map((cell) => html("td", cell)));
  const head = html("tr", ["Group", "Support", "Documents", "Lift within"].map((title) => html("th", { scope: "col" }, title)));
  return groups.length > 0 && part("By group", html("table.by-group", html("thead", head), html("tbody", groups.map(row))));
}

function counterpartList(edge) {
  const row = (one) => {
    const there = one.key && [one.key, one.source_label && literal(` (${one.source_label} ${joiner(edge)} ${one.target_label})`), one.strength_ratio != null && ` has ${share(one.strength_ratio)} of its strength`, one.total_effect_ratio != null && `, ${share(one.total_effect_ratio)} of its total effect`, one.lift != null && `, and a lift of ${brief(one.lift)}`, ". "];
    const correlations = `The features correlate ${fixed(one.source_correlation)} and ${fixed(one.target_correlation)}.`;
    return [literal(one.run), [one.recurs ? "recurs" : one.reason, one.outdated && [". ", OUTDATED]], [there, correlations, one.verdict && ` Causal test: ${one.verdict}.`]];
  };
  return edge.counterparts.length > 0 && part("In other runs", facts(edge.counterparts.map(row)));
}
