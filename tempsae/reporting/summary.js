// The first screen: what was found, how much it explains, and how to read the rest.

const STORIES = 8; // edges or families in the summary

const viewLink = (view, words) => html("button.link.delayed", { onclick: () => go({ view }) }, words);

/** Of the selection's edges that a test in the model could judge. */
function testsInWords() {
  const testable = selection.edges.filter((edge) => !isOfM(edge));
  const tested = testable.filter(ownVerdict);
  const noun = CIRCUIT ? "edge" : "delayed edge";
  if (!DATA.site || !testable.length) return null;
  if (!tested.length) return `Its ${noun}s are not tested in the model yet, so ${CIRCUIT ? "they are only predictions" : "they may describe only the text"}. `;
  const [passes, fails, unsure] = Object.keys(VERDICTS).map((verdict) => tested.filter((edge) => ownVerdict(edge) === verdict).length);
  const others = [fails > 0 && `${fails} failed`, unsure > 0 && `${unsure} could not be decided`];
  const untested = testable.length - tested.length;
  const rest = others.filter(Boolean).join(", ");
  return [html("b.good", `${whole(passes)} of ${counted(tested.length, `tested ${noun}`)} passed`), ` a causal test on held-out text${rest && ` (${rest})`}. `, untested > 0 && `Not tested: ${whole(untested)}. `];
}

function whatWasFound() {
  const count = selection.edges.length;
  if (!count) return leadIn("Found.", withoutRows());
  if (CIRCUIT) {
    const mechanisms = families(selection.edges).length;
    const size = `This report lists ${whole(count)} of the circuit's ${counted(DATA.entries, "edge")}${mechanisms < count ? `, as ${counted(mechanisms, "mechanism")}` : ""}. `;
    const untested = untestedInCircuit() > 0 && `Untested in the whole circuit: ${whole(untestedInCircuit())}.`;
    return leadIn("Found.", "Each edge says that a feature helps to compute one at a later block, or holds it down. ", size, testsInWords(), untested);
  }
  const delayed = selection.edges.filter(isDelayed).length;
  const kinds = `This report lists ${counted(delayed, "delayed edge")}, where one feature predicts another at a later token, and ${counted(count - delayed, "edge")} of M, where two go together at one token. `;
  return leadIn("Found.", kinds, testsInWords(), delayed < count && "No test here shows a cause in M.");
}

/** Beside the strongest baseline that the run has. */
function predictionInWords({ r2, r2_baselines, r2_own_past }) {
  const baseline = r2_baselines != null ? "the previous token and each feature's own past predict" : "each feature's own past predicts";
  return `Delayed edges, refitted without M, predict ${percent(r2)} of the features' variance, where ${baseline} ${percent(r2_baselines ?? r2_own_past)}. `;
}

function whatItExplains() {
  const more = viewLink("evaluation", "How far to trust it");
  if (CIRCUIT) return leadIn("Explained.", DATA.context ? contextInWords(contextFigures()) : targetsInWords(), " ", more);
  const variance = DATA.quality.explained_variance;
  const scores = selection.eval;
  return leadIn(
    "Explained.",
    variance != null && `The features keep ${share(variance)} of the activations' variance, on held-out text. `,
    scores ? predictionInWords(scores) : "What the edges predict has not been scored. ",
    more,
  );
}

/** With examples from the report's own first edges. */
function readingGuide() {
  const id = selection.edges[0]?.source ?? FEATURES[0]?.id;
  const [head] = selection.edges.flatMap(headsOf);
  const [block, own] = String(id).split("/");
  const mode = modesRun()[0];
  return html(
    "ul.guide",
    id != null && html("li", html("b", `#${id}`), CIRCUIT ? ` is feature ${own} of block ${block}.` : " is a feature's id.", DATA.labelled && " Its label lists tokens that it fires on, or after. The sign ␣ is a space."),
    html("li", html("span.lag.delayed", "+2–9"), " means 2 to 9 tokens later", CIRCUIT ? "." : [", and ", html("span.lag.instantaneous", "M"), " the same token."]),
    head && html("li", html("b", `Head ${headName(head)}`), ` is attention head ${head.head} of block ${head.layer}. `, html("b", "By key"), ", the source draws its attention. ", html("b", "By value"), ", the source is what it copies."),
    mode && html("li", html("b.good", "✓"), " passed: editing the source changes the target. Trust these. ", html("b.bad", "✗"), " failed. ", html("b.unsure", "?"), " is undecided. No mark: not tested."),
  );
}

/** An edge, or a family by its first edge, as source, head, target and predicted words. */
function story(members) {
  const [edge] = members;
  const [head] = headsOf(edge);
  const words = raisedBy(edge);
  const worth = summed(members, "worth");
  const measured = summed(members, "through_kl");
  const verdict = VERDICTS[ownVerdict(edge)];
  const notes = [
    members.length > 1 && `first of ${counted(members.length, "edge")} with a like head and effect: ${familyTests(members)}`,
    worth != null && `predicted worth ${millinats(worth)} millinats a token${measured == null ? "" : `, measured ${millinats(measured)}`}`,
    !verdict && !isOfM(edge) && DATA.site && members.length === 1 && "not tested",
  ].filter(Boolean);
  const chain = [
    html("b.sign", verdict && html(`span.${verdict.tone}`, verdict.sign)),
    html("span.feature.source", featureName(edge.source)),
    head && html("span.quiet", `→ head ${headName(head)} by ${head.via}`),
    html("span.quiet", joiner(edge), edge.weight < 0 && !isOfM(edge) && " holds down"),
    html("span.feature.target", featureName(edge.target)),
    lagTag(edge),
    words.length > 0 && [html("span.quiet", edge.through_predicts ? "→ predicts" : "· the source raises"), tokenChips(words.slice(0, 3).map((token) => [token]), "")],
    notes.length > 0 && html("small.quiet", notes.join(" · ")),
  ];
  return html("li", html("button.story", { onclick: () => go({ view: "edges", edge: edge.key }) }, chain));
}

function summarySheet() {
  if (!DATA.finished) return aside(lacking("train"));
  const stories = families(selection.edges).slice(0, STORIES);
  const colours = html("p.quiet.small", "The source is blue, and the target amber. Press an edge for its evidence.");
  return [
    html("div.cards.answer", card("In short", whatWasFound(), whatItExplains()), card("How to read it", readingGuide())),
    stories.length > 0 && card("The first edges", colours, html("ol.stories", stories.map(story)), html("p", viewLink("edges", `All ${counted(selection.edges.length, "edge")}, with their evidence`))),
  ];
}
