// The side panel: one edge, or word that the address names something which is not here.

/** The first line of the panel. Back never leaves the page. */
function kicker(words) {
  const back = place.feature && history.state?.depth > 0 && html("button", { onclick: () => history.back() }, "← Back");
  const close = (place.edge || place.feature) && html("button.close", { onclick: closePanel }, "✕ Close");
  return html("p.kicker", html("span", words), back, close);
}

/** The focus returns to what opened it, if that is still in the list. */
function closePanel() {
  const opener = document.querySelector('#browser [aria-current="true"]');
  go({ edge: "" });
  (opener?.isConnected ? opener : byId("search")).focus();
}

function quotation(text, roles, activations, below, origin) {
  const warning = below && badge("warn", "below the threshold");
  const source = origin && html("span.quiet", " · ", literal(origin), " ");
  return html("li", passage(text, roles, matches(text, place.search)), html("p.activations", activations, source, warning));
}

/** Where the target did not fire, its place is outlined and not filled. */
const rolesOf = (example) => ({ source: example.source_span, [example.target_activation ? "target" : "absent"]: example.target_span });

function withoutExamples(edge) {
  if (!DATA.site) return aside("This run was trained on an array, so it has no text.");
  if (!selection.options) return aside("For this pair's passages, run ", command(`tempsae show RUN --edge ${edge.source}:${edge.target}`), ".");
  if (lacking("probe")) return aside(lacking("probe"));
  return aside("None was found in the text that was probed.");
}

function edgeDetail(edge) {
  const when = edge.lag ? `${lagsOf(edge)} token${edge.lag_high > 1 ? "s" : ""} later` : "at the same token";
  const examples = edge.examples.map((one) => {
    const target = one.target_activation ? number(one.target_activation) : "the target is absent";
    return quotation(one.text, rolesOf(one), `activations: ${number(one.source_activation)} ${isOfM(edge) ? "and" : "→"} ${target}`, one.below_threshold, one.origin);
  });
  return [
    kicker(`${edge.weight < 0 ? "negative " : ""}${edge.kind} edge ${edge.rank} · ${when}`),
    html("h2", featureButton(edge.source, "source"), html("span.quiet", joiner(edge)), featureButton(edge.target, "target")),
    standing(edge),
    evidenceFacts(edge),
    causalPart(edge),
    part("Weight by lag", lagChart(edge), html("p.quiet.small", "The pair's weight at each distance in tokens. The edge's own lags are darker.")),
    part("In context", examples.length ? html("ol.passages", examples) : withoutExamples(edge)),
    groupTable(edge),
    counterpartList(edge),
  ];
}

/** What is here of the same two features: other lags, other selections, and the features themselves. */
function missingEdge(key) {
  const [, source, target, lag] = key.match(/^([\d/]+)-([\d/]+)-(\d+)/) ?? [];
  const others = DATA.selections.flatMap((one) =>
    one.edges
      .filter((edge) => edge.source === source && edge.target === target)
      .map((edge) => html("li", html("button.link", { onclick: () => go({ selection: one.name, edge: edge.key }) }, lagTag(edge), ` in ${selectionTitle(one)}`))),
  );
  const ends = [source, target].filter((id) => Object.hasOwn(DATA.features, id));
  return [
    kicker("missing edge"),
    html("p.notice", source ? `The edge #${source} ${lag > 0 || CIRCUIT ? "→" : "with"} #${target} at lag ${lag} is not in this selection.` : "The address names no edge of this selection."),
    ends.includes(target) && isUnweighed(DATA.features[target]) && notWeighed(target),
    others.length > 0 && part("The same pair", html("ul.neighbours", others)),
    ends.length > 0 && part("Its features", html("ul.neighbours", ends.map((id) => html("li", featureButton(id))))),
    ends.length === 2 && aside("To look up any pair, run ", command(`tempsae show RUN --edge ${source}:${target}`), "."),
  ];
}

function missingFeature(id) {
  const sites = CIRCUIT ? DATA.blocks.map((block) => [`${block.layer}/`, block.features]) : [["", DATA.shape.features]];
  const [, prefix, own] = id.match(/^(\d+\/|)(\d+)$/) ?? [];
  const dead = sites.some(([site, features]) => site === prefix && Number(own) < features);
  const ranges = sites.map(([site, features]) => `${site}0 to ${site}${features - 1}`).join(", and ");
  const words = dead ? `Feature ${id} never fired in training.` : `This run has no such feature. Its ids go from ${ranges}.`;
  return [kicker("missing feature"), html("p.notice", words)];
}
