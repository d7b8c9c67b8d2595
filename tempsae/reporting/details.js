// The side panel: one edge, or one feature.

const part = (title, ...children) => html("section", html("h3", title), children);
const aside = (...children) => html("p.quiet", children);

function featureButton(id, role = "plain") {
  return html(`button.feature.${role}`, { "data-feature": id, onclick: () => go({ feature: id }) }, featureName(id));
}

function quotation(text, spans, activations, below) {
  const warning = below && html("span.badge.warn", `below the threshold of ${brief(DATA.probe.threshold)}`);
  return html("li", passage(text, spans), html("p.activations", activations.map(number).join(" → "), warning));
}

/** Why an edge or a feature has no passages. `read` is whether `probe` looked for them. */
function withoutPassages(read) {
  if (!DATA.site) return aside("This run was trained on an array, so it has no text.");
  return aside(lacking("probe") ?? (read ? `None in ${counted(DATA.probe.prompts, "prompt")} of ${DATA.probe.text}.` : raiseTop("probe")));
}

function edgeDetail(edge) {
  const when = edge.lag ? `${counted(edge.lag, "token")} later` : "at the same token";
  const examples = edge.examples.map((one) =>
    quotation(one.text, { source: one.source_span, target: one.target_span }, [one.source_activation, one.target_activation], one.below_threshold),
  );
  const outside =
    edge.rank == null &&
    html("p.notice", "This longer lag is outside the selection, so it is untested. To test it, run ", command(edge.command),
      ", then ", command("eval"), DATA.site && [" and ", command("intervene")], ".");
  return [
    html("p.kicker", `${edge.kind} edge${edge.rank ? ` ${edge.rank}` : ""} · ${when}`),
    html("h2", featureButton(edge.source, "source"), html("span.quiet", "→"), featureButton(edge.target, "target")),
    outside,
    evidenceFacts(edge),
    !isDelayed(edge) && aside(DATA.direction),
    part("Weight by lag", lagChart(edge)),
    part("In context", examples.length ? html("ol.passages", examples) : withoutPassages(edge.source_label != null)),
  ];
}

/** The feature's strongest edges in the run, together with all of its edges in the table. */
function neighbourLists(id) {
  const listed = DATA.edges.filter((edge) => edge.source === id || edge.target === id);
  const strongest = (DATA.features[id].neighbours ?? []).map(([source, target, lag, strength]) => ({ source, target, lag, strength }));
  const links = [...new Map([...strongest, ...listed].map((link) => [edgeKey(link.source, link.target, link.lag), link])).values()];
  links.sort((a, b) => Math.abs(b.strength) - Math.abs(a.strength));
  function row(link) {
    const figures = [html(`span.lag.${link.lag ? "delayed" : "instantaneous"}`, link.lag ? `+${link.lag}` : "M"), fixed(link.strength)];
    const edge = link.key
      ? html("button.figures", { title: "Open this edge", onclick: () => go({ edge: link.key }) }, figures)
      : html("span.figures.quiet", figures);
    return html("li", featureButton(link.source === id ? link.target : link.source), edge);
  }
  const groups = [
    ["Leads to", links.filter((link) => link.lag && link.source === id)],
    ["Follows", links.filter((link) => link.lag && link.source !== id)],
    ["At the same token", links.filter((link) => !link.lag)],
  ];
  return groups.map(([title, found]) => found.length > 0 && part(title, html("ul.neighbours", found.map(row))));
}

function tokenChips(feature) {
  const chip = ([token, count]) => html("li", html("bdi", literal(token.replace(/^ +| +$/g, (gap) => "␣".repeat(gap.length)))), html("span.id", whole(count)));
  const faint = !feature.above_threshold && html("p.notice", `It never passed the threshold of ${brief(DATA.probe.threshold)}, so all of this is from below it.`);
  return [faint, part("Top tokens", html("ul.tokens", feature.top_tokens.map(chip)))];
}

function featureDetail(id) {
  const feature = DATA.features[id];
  const read = feature.contexts != null;
  const contexts = (feature.contexts ?? []).map((one) => quotation(one.text, { source: one.span }, [one.activation], one.below_threshold));
  const link = feature.link && html("a", { href: feature.link, target: "_blank", rel: "noopener noreferrer" }, "Neuronpedia ↗");
  return [
    html("p.kicker", `feature ${id}`, html("button", { onclick: () => history.back() }, "← Back")),
    html("h2", featureName(id)),
    facts([
      feature.automatic && ["Automatic label", literal(feature.automatic)],
      !DATA.dense && ["In training", `fired at ${counted(feature.count, "token")}`],
      read && ["When probed", `fired at ${counted(feature.fired, "token")}, ${whole(feature.above_threshold)} above the threshold`],
      read && ["Largest", number(feature.max_activation)],
      link && ["Elsewhere", link],
    ]),
    feature.top_tokens?.length > 0 && tokenChips(feature),
    feature.neighbours
      ? part("In context", contexts.length ? html("ol.passages", contexts) : withoutPassages(read))
      : aside("None of this report's edges touches this feature. To reach it, run ", command("tempsae aggregate"), " with a larger ", command("--top"), "."),
    neighbourLists(id),
  ];
}
