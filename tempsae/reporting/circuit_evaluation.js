// Whether to trust a circuit: how much it explains, what was tested, and how good its dictionaries are.

function median(values) {
  const ordered = values.toSorted((one, other) => one - other);
  return (ordered[Math.floor((ordered.length - 1) / 2)] + ordered[Math.floor(ordered.length / 2)]) / 2;
}

function contextInWords({ gain, explained, listed_targets, listed_edges, reason }) {
  if (explained == null) return `There is no figure for how much of the model's use of context this explains: ${(reason ?? "it was not measured").replace(/\.$/, "")}.`;
  return [
    `In these blocks, attending 2 or more tokens back improves predictions by ${number(gain)} nats a token. `,
    html("b", `The circuit's target features account for ${share(explained)} of that`),
    explained <= 1 ? `, and ${share(1 - Math.max(0, explained))} is left unexplained.` : ".",
    listed_targets != null && ` The listed edges' targets account for ${share(listed_targets)}.`,
    listed_edges != null && ` The listed edges alone account for ${share(listed_edges)}.`,
  ];
}

/** The circuit's, with those of the selection that is shown. */
const contextFigures = () => DATA.context && { ...DATA.context, ...selection.listed };

/** What can be said of a circuit that has no measure of the gain from context. */
function targetsInWords() {
  const measured = selection.edges.filter((edge) => ownVerdict(edge) === "pass" && edge.effect_share != null);
  const typical = measured.length > 0 && `A typical passing edge accounts for ${portion(median(measured.map((edge) => Math.abs(edge.effect_share))))} of its target's activation. `;
  const kept = DATA.blocks.map((block) => block.quality.explained_variance).filter((value) => value != null);
  const lost = kept.length > 0 && `The features miss up to ${share(1 - Math.min(...kept))} of a block's variance. `;
  return [typical, lost, "How much of the model's predictions the circuit explains was not measured."];
}

/** The share given back against the number of targets, beside random features and all of them. */
function contextChart({ curve, dictionary }) {
  const points = curve.filter((point) => point.targets > 0 && (point.share != null || point.random != null));
  if (!points.length) return null;
  const [width, height, left, right] = [400, 190, 46, 380];
  const shares = [0, 1, dictionary, ...points.flatMap((point) => [point.share, point.random])].filter((value) => value != null);
  const y = vendor.scaleLinear([Math.min(...shares), Math.max(...shares)], [height - 36, 8]);
  const x = vendor.scaleLog([1, Math.max(2, ...points.map((point) => point.targets))], [left + 6, right]);
  const decades = Array.from({ length: 1 + Math.floor(Math.log10(x.domain()[1])) }, (_, power) => 10 ** power);
  const lines = { share: ["The circuit's targets", runStroke(0)], random: ["Random features", { ...runStroke(5), "stroke-dasharray": "2 3" }] };
  const limit = { ...runStroke(1), "stroke-dasharray": "6 3" };
  function line([field, [, stroke]]) {
    const own = points.filter((point) => point[field] != null);
    const path = vendor.line((point) => x(point.targets), (point) => y(point[field])).digits(1)(own);
    return [svg(`path.curve.of-${field}`, { d: path, ...stroke }), own.map((point) => svg("circle", { cx: x(point.targets), cy: y(point[field]), r: 2.5, fill: stroke.stroke }))];
  }
  const key = ([title, stroke]) => html("span", svg("svg", { width: 22, height: 8 }, svg("path", { d: "M0,4 h22", "stroke-width": 2, ...stroke })), title);
  const row = (point) => html("tr", html("th", { scope: "row" }, whole(point.targets)), html("td", share(point.share)), html("td", share(point.random)));
  const titles = ["Targets", "Give back", "Random features"].map((title) => html("th", { scope: "col" }, title));
  return html(
    "figure",
    svg(
      "svg.chart.given-back",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The share of the gain given back, against the number of targets. Its figures follow." },
      gridLines(y.ticks(4), y, left, right, share),
      decades.map((value) => svg("text", { x: x(value), y: height - 20 }, compact(value))),
      svg("text", { x: (left + right) / 2, y: height - 3 }, "Number of targets"),
      dictionary != null && svg("path.curve.of-dictionary", { d: `M${left},${y(dictionary)} H${right}`, ...limit }),
      Object.entries(lines).map(line),
    ),
    html("p.legend.quiet", Object.values(lines).map(key), dictionary != null && key(["All features", limit])),
    html("details.key", html("summary", "The curve's figures"), html("table.by-group", html("thead", html("tr", titles)), html("tbody", points.map(row)))),
  );
}

function contextCard(context) {
  if (!context) return card("How much it explains", html("p", targetsInWords()));
  const given = (term, value, note) => value != null && [term, share(value), note];
  const range = context.gain_low != null && ` (${interval(context.gain_low, context.gain_high)})`;
  return card(
    "How much it explains",
    context.reason && html("p.notice", sentence(context.reason)),
    aside(`On a sample from ${counted(context.documents, "held-out document")}. Attention to 2 or more tokens back is cut between the blocks. Chosen features then get their true values back, and their share is the part of the loss that this repairs.`),
    contextChart(context),
    facts([
      context.gain != null && ["Gain from context", [`${number(context.gain)} nats a token`, range], "How much the cut raises the model's loss."],
      given("Weighed targets", context.explained, "All the features whose sources were weighed."),
      given("Listed targets", context.listed_targets, "Only the targets of the listed edges."),
      given("Listed edges", context.listed_edges, "Only what the listed edges' sources give those targets."),
      given("All features", context.dictionary, "The most that these dictionaries can explain. The rest is their error."),
    ]),
  );
}

/** A pair that was tested by name may be no edge of the circuit, and then has no t. */
const untestedInCircuit = () => DATA.entries - knownEdges().filter((edge) => ownVerdict(edge) && edge.t != null).length;

function testedCard() {
  const own = selection.edges.filter(ownVerdict);
  const compared = own.filter((edge) => edge.effect_share != null && edge.share);
  const through = own.filter((edge) => edge.through_kl != null);
  const unweighed = FEATURES.filter(isUnweighed).length;
  return card(
    "What was tested",
    facts([
      own.length || modesRun().length ? modeTotals("ablate") : ["Pass ablate", "not tested", "No edge of this selection has been tested in the model."],
      compared.length > 0 && ["Measured over predicted", brief(median(compared.map((edge) => edge.effect_share / edge.share))), `At the median of ${counted(compared.length, "tested edge")}. At 1, gradients predict what ablation then finds.`],
      through.length > 0 && ["Through the targets", `${millinats(summed(through, "through_kl"))} millinats a token`, `How far an edge moves the next token's distribution through its target alone, summed over ${counted(through.length, "tested edge")}.`],
      ["Untested", `${outOf(untestedInCircuit(), DATA.entries)} edges`, "Of the whole circuit. They are predictions from gradients on training text. The tested edges were chosen, so their pass rate says little about these."],
      ["Targets weighed", whole(DATA.targets), unweighed > 0 && `${counted(unweighed, "other live feature")} of the later blocks: not weighed, so their sources are not known.`],
      ["Held-out text", counted(DATA.quality.documents, "document"), `${counted(DATA.quality.tokens, "token")}, on which none of the dictionaries was trained. With more, fewer tests are inconclusive.`],
    ]),
    lacking("intervene") && aside(lacking("intervene")),
  );
}

function dictionariesCard() {
  const titles = ["Block", "Features", "Variance kept", "L0", "Dead", "Tokens"].map((title) => html("th", { scope: "col" }, title));
  const row = ({ layer, features, quality }) => {
    const cells = [whole(features), percent(quality.explained_variance), brief(quality.l0), percent(quality.dead_share), whole(quality.tokens)];
    return html("tr", html("th", { scope: "row" }, layer), cells.map((cell) => html("td", cell)));
  };
  return card(
    "The dictionaries",
    html("table.by-group", html("thead", html("tr", titles)), html("tbody", DATA.blocks.map(row))),
    aside("Each is scored on its own run's held-out tokens. L0 is the number of features that are active at a token, and dead ones fire at none. The variance that a dictionary does not keep is in no edge."),
  );
}

function circuitLimitsCard() {
  return card(
    "What this can and cannot show",
    leadIn("A pass shows that the target depends on the source.", MODES.ablate.does, " The target must change by more than a least effect, and by more than under a control edit."),
    leadIn("A fail is about these two features.", "Other features may stand in for the source."),
    leadIn("Inconclusive is not a failure.", "The test had too little to go on, and each such edge says why."),
    leadIn("An edge holds every path between its blocks.", "So one that skips a block may be the same mechanism as two that pass through it."),
    leadIn("Labels are automatic,", "unless you gave your own. Read a feature's passages before you name it."),
  );
}

const circuitEvaluation = () => html("div.cards.pairs", contextCard(contextFigures()), testedCard(), dictionariesCard(), circuitLimitsCard());
