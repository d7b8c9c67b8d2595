// The two sheets: the evaluation with its baselines and controls, and the training curves.

const card = (title, ...children) => html("section.card", html("h2", title), children);
const outOf = (count, total) => `${whole(count)} of ${whole(total)}`;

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
  return card(
    "The dictionary",
    aside(`On ${counted(quality.tokens, "held-out token")} from ${counted(quality.documents, "document")}.`),
    facts([
      ["Explained variance", percent(quality.explained_variance), "About the mean, over the tokens that training uses."],
      DATA.site && ["Unmasked", percent(quality.explained_variance_unmasked), "With first tokens and outliers, as other tools report it."],
      DATA.eval?.ce_recovered != null && ["Loss recovered", percent(DATA.eval.ce_recovered), "Cross-entropy, with the dictionary spliced into the model."],
      ["L0", brief(quality.l0)],
      ["Dead features", percent(quality.dead_share)],
    ]),
  );
}

function predictionCard(scores) {
  return card(
    "What the relations predict",
    aside("Held-out R² of a token's codes. Grey bars are baselines."),
    comparison([
      ["A feature's own past", scores.r2_own_past],
      ["The previous token", scores.r2_previous_token],
      ["Both baselines", scores.r2_baselines],
      ["Delayed relations B", scores.r2, true],
      ["B and both baselines", scores.r2_baselines_and_relations, true],
      ["B and M", scores.r2_with_m, true],
    ]),
    scores.r2_added != null && html("p", "The relations add ", html("b", number(scores.r2_added)), " to the two baselines together."),
    aside("M also sees the token's other features, so its R² is not a forecast."),
  );
}

function controlsCard(scores) {
  if (scores.shuffled_max_strength == null) return card("Controls", aside("They refit B and M, so they apply only to a run whose relations came from the refit."));
  const ratio = scores.weakest_top_strength != null && scores.shuffled_max_strength > 0 && scores.weakest_top_strength / scores.shuffled_max_strength;
  return card(
    "Controls",
    aside("Edges in the top 100 of two disjoint halves of the training documents."),
    facts([["Delayed", whole(scores.split_half_overlap)], ["Instantaneous", whole(scores.split_half_overlap_m)]]),
    aside("Strength, beside a refit with each sequence's codes in random order."),
    comparison([["Weakest of the top 100", scores.weakest_top_strength, true], ["Strongest shuffled", scores.shuffled_max_strength]]),
    ratio && html("p", "The weakest top delayed edge is ", html("b", `${brief(ratio)}×`), " the strongest shuffled one."),
  );
}

function edgesCard() {
  const chosen = DATA.edges.filter((edge) => edge.rank != null);
  const [delayed, instantaneous] = [chosen.filter(isDelayed), chosen.filter((edge) => !isDelayed(edge))];
  const share = (name, edges) => outOf(edges.filter(EVIDENCE[name][1]).length, edges.length);
  const { intervene } = DATA;
  return card(
    "The selected edges",
    facts([
      delayed.some((edge) => edge.lift_low != null) && [`Lift of ${STRONG_LIFT} or more`, share("lift", delayed), "Delayed edges, by the lower end of a 95% interval from resampling documents."],
      delayed.some((edge) => edge.beyond_token != null) && ["Beyond token", share("beyond", delayed), "Delayed edges that still predict given the source's token, and so say more than a bigram table."],
      intervene && [
        "Pass steering",
        outOf(intervene.passed, intervene.tested),
        `Each on ${counted(intervene.samples, "prompt")}. The chance of passing any edge that has no effect is at most ${percent(intervene.error_rate)}.`,
      ],
      ["Near-duplicates", share("twin", instantaneous), `Instantaneous edges whose vectors have a cosine of ${DATA.same_feature} or more.`],
      ...(DATA.eval?.against ?? []).map((other) => [
        `Recur in ${other.run}`,
        `${outOf(other.delayed, delayed.length)} delayed, ${outOf(other.instantaneous, instantaneous.length)} instantaneous`,
        `${percent(other.matched_share)} of their features have a match there.`,
      ]),
    ]),
    lacking("intervene") && aside(lacking("intervene")),
    DATA.eval && !COMPARED && aside("To see which edges recur with another seed, add ", command("--against RUN"), " to ", command("tempsae eval"), "."),
  );
}

function limitsCard() {
  return card(
    "What this can and cannot show",
    DATA.site && html("p", html("b", "An edge predicts; it may not cause. "), "With the text fixed, editing one token's activations cannot change the same site at later tokens. " +
      "An effect travels only through what the model then writes, which is what steering tests. An edge that fails may still predict, or its effect may be too small to find."),
    html("p", html("b", "Instantaneous edges get no verdict. "), DATA.direction),
    DATA.shape.features > DATA.shape.width &&
      html("p", html("b", "Identifiability is approximate. "), "The theorem needs an invertible mixing, which an overcomplete dictionary only approximates."),
  );
}

function evaluationSheet() {
  if (!DATA.finished) return aside(lacking("train"));
  const scored = DATA.eval
    ? [predictionCard(DATA.eval), controlsCard(DATA.eval)]
    : card("What the relations predict", aside(lacking("eval") ?? "This run was scored against its planted truth, in its synth.json."));
  return html("div.cards", dictionaryCard(), scored, edgesCard(), limitsCard());
}

const CURVES = {
  loss: "Loss",
  reconstruction: "Reconstruction error",
  noise: "L1 of the noise, after B and M",
  delayed_l1: "L1 of B",
  instantaneous_l1: "L1 of M",
  code_l1: "L1 of the codes",
  dead_share: "Share of dead features",
  lr: "Learning rate",
};

function runsTable(redraw, hidden) {
  const row = (run, index) => {
    const onchange = (event) => redraw(event.target.checked ? hidden.delete(index) : hidden.add(index));
    const logged = Boolean(run.curves.tokens);
    const swatch = svg("svg", { width: 26, height: 8 }, svg("path", { d: "M0,4 h26", "stroke-width": 3, ...runStroke(index) }));
    return html(
      "tr",
      html("td", html("label", html("input", { type: "checkbox", checked: logged, disabled: !logged, onchange }), swatch, run.name)),
      html("td.quiet", run.differs.map((name) => `${name} ${setting(run.settings[name])}`).join(", ")),
      html("td", !run.finished && html("span.badge.warn", "unfinished"), !logged && html("span.badge.faint", "no training log")),
      html("td.quiet", run.quality && `${percent(run.quality.explained_variance)} variance explained`),
    );
  };
  return html("table.runs", html("tbody", DATA.runs.map(row)));
}

const setting = (value) => (typeof value === "number" && !Number.isInteger(value) ? number(value) : String(value));

function trainingSheet() {
  const [charts, hidden] = [html("div.cards.curves"), new Set()];
  const logarithmic = html("input", { type: "checkbox", onchange: redraw });
  function redraw() {
    const runs = DATA.runs.map((run, index) => ({ ...run, index })).filter((run) => !hidden.has(run.index));
    const chart = ([key, title]) => {
      const series = runs.filter((run) => run.curves[key]).map(({ index, name, curves }) => ({ index, name, x: curves.tokens, y: curves[key] }));
      return series.length > 0 && lineChart(title, series, logarithmic.checked);
    };
    fill(charts, Object.entries(CURVES).map(chart));
  }
  redraw();
  const note = charts.children.length
    ? html("p.legend.quiet", "Stage 1, against tokens seen. The loss's terms are shown before their weights.", html("label", logarithmic, "Logarithmic"))
    : aside("No training log: a pretrained dictionary and the ICA solver take no gradient steps, and a new run has yet to log one.");
  const settings = Object.entries(DATA.runs[0].settings).map(([name, value]) => [name, setting(value)]);
  return [card("Runs", runsTable(redraw, hidden), note), charts, html("div.settings", card(`Settings of ${DATA.runs[0].name}`, facts(settings)))];
}
