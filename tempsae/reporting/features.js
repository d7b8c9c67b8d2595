// A feature's name, wherever it appears, and its own panel.

const FEATURES = Object.entries(DATA.features).map(([id, feature]) => Object.assign(feature, { id, key: id }));
const WEAK = " (weak)";

const labelOf = (id) => DATA.features[id].label;
const plainName = (id) => `${labelOf(id) ?? ""} #${id}`.trimStart();
const isWeak = (feature) => !feature.given && Boolean(feature.label?.endsWith(WEAK));

/** A feature's label and id, with `query` marked. In an automatic label, the first token leads and the rest recedes. */
function featureName(id, query = "") {
  const feature = DATA.features[id];
  const number = html(feature.label == null ? "bdi" : "span.id", namesId(query, id) ? html("mark.match", `#${id}`) : `#${id}`);
  if (feature.label == null) return html("span.name", number);
  const [, rule, first] = feature.label.match(/^(\d+(?: to \d+)? (?:tokens? )?(?:after|before) )?(.*?)(?: \| .*| when \d.*| \(weak\))?$/s).map((words) => [...(words ?? "")].length);
  const receding = feature.given || feature.label_by ? [] : [["span.quiet", 0, rule], ["span.quiet", rule + first, Infinity]];
  const title = isWeak(feature) ? "A weak label: it accounts for little of where the feature fires" : feature.label;
  return html(isWeak(feature) ? "span.name.weak" : "span.name", { title }, feature.label_by && html("sup", { title: `Written by the model ${feature.label_by}` }, "†"), html("bdi", spanned(feature.label, [...matches(feature.label, query), ...receding])), " ", number);
}

function featureButton(id, role = "plain") {
  return html(`button.feature.${role}`, { "data-feature": id, onclick: () => go({ feature: id }) }, featureName(id));
}

const spaced = (token) => token.replace(/^ +| +$/g, (gap) => "␣".repeat(gap.length));

function tokenChips(tokens, query = place.search) {
  const chip = ([token, count]) => html("li", html("bdi", spanned(spaced(token), matches(token, query, true))), count != null && html("span.id", whole(count)));
  return html("ul.tokens", tokens.map(chip));
}

/** The feature's strongest edges in the run, after its edges in any selection, which can be opened. */
function neighbourLists(id) {
  const links = new Map();
  const add = (link) => {
    const pair = `${link.source}-${link.target}-${link.lag > 0}`;
    if (!links.has(pair) && (link.source === id || link.target === id)) links.set(pair, link);
  };
  for (const one of [selection, ...DATA.selections]) for (const edge of one.edges) add({ ...edge, selection: one.name });
  for (const [source, target, lag, strength] of DATA.features[id].neighbours) add({ source, target, lag, lag_low: lag, lag_high: lag, strength });
  function row(link) {
    const figures = [lagTag(link), fixed(link.strength)];
    const elsewhere = link.key && link.selection !== selection.name && html("small", ` in ${selectionTitle(selectionNamed(link.selection))}`);
    const edge = link.key
      ? html("button.figures", { title: "Open this edge", onclick: () => openEdge(link) }, figures, elsewhere)
      : html("span.figures.quiet", figures);
    return html("li", featureButton(link.source === id ? link.target : link.source), edge);
  }
  const groups = [
    ["Leads to", (link) => link.lag && link.source === id],
    ["Follows", (link) => link.lag && link.source !== id],
    ["At the same token", (link) => !link.lag],
  ].map(([title, test]) => [title, [...links.values()].filter(test)]);
  if (!links.size) return aside("No edge joins it to another feature.");
  const ends = (own, other) => new Set([...links.values()].filter((link) => link[own] === id && link[other] !== id).map((link) => link[other])).size;
  const { sources, targets } = DATA.features[id];
  const more = Math.max(0, sources - ends("target", "source")) + Math.max(0, targets - ends("source", "target"));
  return [
    groups.map(([title, found]) => found.length > 0 && part(title, html("ul.neighbours", found.map(row)))),
    html("p.quiet.small", "Each edge has its lag and its strength. A grey one is in no selection, and so untested.", more > 0 && ` These are the strongest, and it has ${whole(more)} more.`),
    howToRead(["Lag", TERMS.lag], ["Strength", TERMS.strength]),
  ];
}

function withoutContexts(feature) {
  if (!DATA.site) return aside("This run was trained on an array, so it has no text.");
  if (DATA.labelled && (feature.label != null || !lacking("probe"))) return aside("It did not fire in the held-out text that was read.");
  return aside("To give every feature a label and passages, run ", command(stepCall("probe")), ".");
}

function explanationFact({ explanation, explainer, explanation_score, rule_score, scored_passages, needs_retest }) {
  const author = explainer ? ["Written by the model ", literal(explainer), ". "] : "From its strongest sources. ";
  const scores = `It is right on ${percent(explanation_score)} of ${counted(scored_passages, "held-out passage")}, the token rule on ${percent(rule_score)}, and chance on half.`;
  const stale = needs_retest.length ? " It needs a new test, since an earlier release may have misread the model's replies." : "";
  return ["Explanation", literal(explanation), [author, scores, stale]];
}

function featureDetail(feature) {
  const contexts = feature.contexts.map(([text, span, activation, below]) => quotation(text, { source: span }, `activation ${number(activation)}`, below));
  const link = feature.link && html("a", { href: feature.link, target: "_blank", rel: "noopener noreferrer" }, "Neuronpedia ↗");
  return [
    kicker(`feature ${feature.id}`),
    html("h2", featureName(feature.id)),
    facts([
      feature.automatic && ["Automatic label", literal(feature.automatic)],
      feature.score != null && [
        "Label's score",
        fixed(feature.score),
        [`The held-out correlation of its activation with ${feature.given ? "the automatic label" : "this label"}.`, isWeak(feature) && " It is weak, so go by the passages."],
      ],
      feature.explanation && explanationFact(feature.explanation),
      !DATA.dense && ["In training", `fired at ${counted(feature.count, "token")}`],
      link && ["Elsewhere", link],
    ]),
    CIRCUIT && circuitLists(feature.id),
    feature.top_tokens.length > 0 && part("Top tokens", tokenChips(feature.top_tokens), html("p.quiet.small", "Where it fires most, with the number of times. ␣ is a space.")),
    feature.promotes.length > 0 && part("Promotes", tokenChips(feature.promotes.map((token) => [token]), ""), html("p.quiet.small", "The next tokens that its vector raises most, if no later block acts on it.")),
    part("In context", contexts.length ? html("ol.passages", contexts) : withoutContexts(feature)),
    !CIRCUIT && neighbourLists(feature.id),
  ];
}
