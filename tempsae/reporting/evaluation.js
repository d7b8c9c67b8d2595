// The sheet of evaluation, with its baselines and controls.

const card = (title, ...children) => html("section.card", html("h2", title), children);
const leadIn = (words, ...rest) => html("p", html("b", words), " ", rest);

/** Rows of [title, value, whether it is ours and not a baseline], on one scale. */
function comparison(rows) {
  const known = rows.filter(([, value]) => value != null);
  const most = Math.max(1e-9, ...known.map(([, value]) => value));
  const row = ([title, value, ours]) => {
    const bar = html(ours ? "span.delayed" : "span", { style: `width: ${(100 * Math.max(0, value)) / most}%` });
    return html("div", html("dt", title), html("dd", html("span.meter", bar), fixed(value)));
  };
  return html("dl.comparison", known.map(row));
}

function dictionaryCard() {
  const { quality } = DATA;
  const sampled = selection.eval?.ce_tokens;
  const spliced = sampled != null ? `a sample of ${counted(sampled, "held-out token")}` : "a sample of its own, whose size the next eval will give";
  return card(
    "The dictionary",
    aside(`On ${counted(quality.tokens, "held-out token")} from ${counted(quality.documents, "document")}, unless a figure names another sample.`),
    facts([
      ["Explained variance", percent(quality.explained_variance), "About the mean, over the tokens that training uses."],
      DATA.site && ["Unmasked", percent(quality.explained_variance_unmasked), "With first tokens and outliers, as other tools report it."],
      selection.eval?.ce_recovered != null && ["Loss recovered", percent(selection.eval.ce_recovered), `Cross-entropy, with the dictionary spliced into the model, on ${spliced}.`],
      ["L0", brief(quality.l0), "The features that are active at a token, on average."],
      ["Dead features", percent(quality.dead_share), `They fire at no held-out token. ${whole(FEATURES.filter((one) => one.count).length)} of ${whole(DATA.shape.features)} are live: they fired in the longer training text.`],
    ]),
  );
}

function predictionCard(scores) {
  return card(
    "What the relations predict",
    aside("Held-out R² of a token's codes. Grey bars are baselines.", scores.repeated_share != null && ` ${share(scores.repeated_share)} of these tokens lie in repeated passages.`),
    comparison([
      ["A feature's own past", scores.r2_own_past],
      ["The previous token", scores.r2_previous_token],
      ["Both baselines", scores.r2_baselines],
      ["Delayed relations B *", scores.r2, true],
      ["B and both baselines *", scores.r2_baselines_and_relations, true],
      ["The run's B and M", scores.r2_with_m, true],
    ]),
    scores.r2_added != null &&
      html("p", "A B refitted without M adds ", html("b", number(scores.r2_added)), " to the two baselines together",
        scores.r2_added_unrepeated != null && [", and ", html("b", number(scores.r2_added_unrepeated)), " outside repeated passages"], "."),
    aside("B holds the edges from earlier tokens, and M those between features of one token."),
    aside("* Scores a B refitted without M, not the B whose edges are listed. M also sees the token's other features, so the last R² is not a forecast."),
  );
}

function controlsCard(scores) {
  if (DATA.shape.relations !== "refit") return card("Controls", aside("They refit B and M, so they apply only to a run whose relations came from the refit."));
  const counts = (kind, test) => {
    const edges = selection.edges.filter((edge) => edge.kind === kind && edge.halves != null);
    return edges.length ? `${outOf(edges.filter(test).length, edges.length)} ${kind}` : null;
  };
  const inBoth = ["delayed", "instantaneous"].map((kind) => counts(kind, (edge) => edge.halves === 2)).filter(Boolean).join(", ");
  const shuffled = counts("delayed", (edge) => edge.survives_shuffling);
  const { rank, edge, source, target, group } = selection.options ?? {};
  const papers = rank === "standardised" && !(edge || source || target || group) && scores.shuffled_max_strength != null;
  return card(
    "Controls",
    aside("Of this selection's edges, after B and M are fitted again on altered training text."),
    facts([
      inBoth && ["In both halves", inBoth, "The documents are split in two at random, and each half alone gives the edge a weight of its sign."],
      shuffled && ["Survive shuffling", shuffled, "They keep half their weight with each sequence's tokens in random order, as a mere topic would."],
      papers && ["Top 100 of both halves", `${whole(scores.split_half_overlap)} delayed, ${whole(scores.split_half_overlap_m)} instantaneous`, "The pairs that both halves rank in their top 100."],
    ]),
    papers && comparison([["Weakest of the top 100", scores.weakest_top_strength, true], ["Strongest shuffled", scores.shuffled_max_strength]]),
    !inBoth && selection.options && aside("For each edge's controls, run ", command(stepCall("eval")), "."),
  );
}

function recurrenceNotes(other) {
  return [
    other.outdated && `${OUTDATED} `,
    other.not_weighed > 0 && `Not weighed there, and left out: ${whole(other.not_weighed)}. `,
    other.judged_by === "total effect" && `Delayed edges are judged by their total effect, and by direct weight ${whole(other.delayed_by_weight)} recur. `,
    other.delayed_by_chance != null && `Chance gives ${brief(other.delayed_by_chance)} and ${brief(other.instantaneous_by_chance)}. `,
    `${percent(other.matched_share)} of their features have a counterpart there.`,
    other.matched_correlation != null && ` Paired one to one, the two dictionaries' features correlate ${fixed(other.matched_correlation)} on ${other.matched_on}.`,
  ];
}

function edgesCard() {
  const chosen = selection.edges;
  const [delayed, instantaneous] = [chosen.filter(isDelayed), chosen.filter((edge) => !isDelayed(edge))];
  const tested = delayed.filter(ownVerdict);
  const untested = tested.length > 0 && tested.length < delayed.length ? `Not tested: ${delayed.length - tested.length}. ` : "";
  const having = (name, edges) => outOf(edges.filter(EVIDENCE[name][1]).length, edges.length);
  const both = (name) => `${having(name, delayed)} delayed, ${having(name, instantaneous)} instantaneous`;
  const measured = (key) => chosen.some((edge) => edge[key] != null);
  return card(
    "The selected edges",
    facts([
      DATA.site && ["Shown in the model", tested.length ? having("model", tested) : "not tested", `Of the delayed edges that were tested, those that pass. ${untested}The others may describe only the text.`],
      measured("supported") && ["Hold in the text", both("supported"), "Held-out documents bear them out, with repeated passages left out. A model with random weights has such edges too."],
      measured("general") && ["General", both("general"), "More than one fixed phrase, in many documents, and no mere topic."],
      measured("repeated_share") && ["Mostly repeats", both("repeats"), "Over half of their occurrences lie in passages seen before."],
      measured("lift_low") && [`Lift of ${STRONG_LIFT} or more`, having("lift", delayed), "Delayed edges, by the lower end of a 95% interval from resampling documents."],
      measured("beyond_token") && ["Beyond token", having("beyond", delayed), "Delayed edges that still predict given the source's token, and so say more than a bigram table."],
      ...modesRun().map(modeTotals),
      selection.eval?.m_most_correlated != null && instantaneous.length > 0 &&
        ["Plain correlation", outOf(selection.eval.m_most_correlated, instantaneous.length), `Edges of M whose target is just the source's most correlated feature. In ${whole(selection.eval.m_among_top_three)}, it is among the top three.`],
      ["Near-duplicates", having("twin", instantaneous), `Instantaneous edges whose vectors have a cosine of ${DATA.same_feature} or more.`],
      ...(selection.against ?? []).map((other) => [
        `Recur in ${other.run}`,
        `${outOf(other.delayed, other.delayed_compared ?? delayed.length)} delayed, ${outOf(other.instantaneous, other.instantaneous_compared ?? instantaneous.length)} instantaneous`,
        recurrenceNotes(other),
      ]),
    ]),
    lacking("intervene") && aside(lacking("intervene")),
    selection.options && !measured("recurs") && aside("To see which edges recur under another seed or in another model, run ", command(stepCall("compare", undefined, "RUN OTHER")), "."),
  );
}

function limitsCard() {
  return card(
    "What this can and cannot show",
    leadIn("An edge predicts; it may not cause.", "Support and lift count what happens together. The two features may still share a cause."),
    DATA.site && [
      leadIn("Patch tests a path inside one forward pass.", "It removes the source before its block, with the text fixed. Part of the token's identity goes with it, " +
        "so a pass shows that what the source responds to causes the target. Beating another feature of the same token narrows that towards the source itself."),
      leadIn("Ablate and steer test what the model writes.", "An edit at the block itself cannot reach that site at later tokens, except through the tokens that are then sampled. " +
        "So an edge can pass patch and neither of these."),
      leadIn("A fail is about these two features.", "The target is read once its own token is given. The model may still use the source to predict that token."),
      leadIn("Inconclusive is not a failure.", "The test had too little to go on, and each such edge says why."),
    ],
    leadIn("Instantaneous edges get no verdict.", DATA.direction),
    DATA.shape.features > DATA.shape.width &&
      leadIn("Identifiability is approximate.", "The theorem needs an invertible mixing, which an overcomplete dictionary only approximates."),
  );
}

function evaluationSheet() {
  if (!DATA.finished) return aside(lacking("train"));
  if (CIRCUIT) return circuitEvaluation();
  const scored = selection.eval
    ? [predictionCard(selection.eval), controlsCard(selection.eval)]
    : selection.options && card("What the relations predict", aside(lacking("eval") ?? "This run was scored against its planted truth, in its synth.json."));
  return html("div.cards", dictionaryCard(), scored, edgesCard(), limitsCard());
}
