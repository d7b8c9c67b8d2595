// How the model computes an edge: its heads and its prediction. In a circuit, also a feature's sources and its paths.

const HEADS_PART = "The part of the edge's effect that goes through this head. Heads act together, so their parts need not add up to 100%.";
const PATHS = 6; // shown for a feature

const layerOf = (id) => Number(id.split("/")[0]);
const headName = (head) => `${head.layer}.${head.head}`;
const byShare = (one, other) => Math.abs(other.share) - Math.abs(one.share);
const meter = (value) => html(value < 0 ? "span.meter.bad" : "span.meter.delayed", html("span", { style: `width: ${Math.min(100, 100 * Math.abs(value))}%` }));

/** Only of an edge that passes, since a share of no effect means nothing. */
const headsOf = (edge) => (verdictOf(edge, edge.mode) === "pass" && edge.heads) || [];

/** The words that a passing edge predicts: through its target if that was measured, and otherwise by every path. */
const raisedBy = (edge) => (verdictOf(edge, edge.mode) === "pass" && (edge.through_predicts ?? edge.predicts)) || [];

const predictedShare = (value) => (value >= 0 && value < 1.005 ? "~" : "~\u00a0") + portion(value);
const isUnweighed = (feature) => CIRCUIT && layerOf(feature.id) > DATA.blocks[0].layer && !(feature.weighed ?? feature.unexplained);

function notWeighed(id) {
  const call = command(`tempsae circuit RUNS --target ${id} --out THIS_CIRCUIT`);
  const words = [html("var", "RUNS"), " stands for the circuit's runs, and ", html("var", "THIS_CIRCUIT"), " for its folder."];
  return html("p.notice", `Feature ${id} was not weighed, so its sources are not known. To weigh it, run `, call, ". ", words);
}

const headButton = (head) => html("button.link.delayed", { "data-head": headName(head), onclick: () => go({ view: "heads", head: headName(head) }) }, `${headName(head)} by ${head.via}`);

function mechanism(test) {
  const check = (head) => head.swapped_share != null && html("span.quiet", ` (${portion(head.swapped_share)} when really swapped)`);
  const heads = test.verdict === "pass" && test.heads?.map((head) => html("li", headButton(head), html("span", portion(head.share), check(head))));
  const raised = test.predicts?.length > 0 && tokenChips(test.predicts.map((token) => [token]), "");
  return [
    heads?.length > 0 && part("Carried by", html("ul.neighbours", heads), html("p.quiet.small", "Parts overlap, so they may add up to over 100%."), howToRead(["Head", TERMS.head], ["Its part", HEADS_PART])),
    test.verdict === "pass" && test.why_no_heads && html("p.quiet.small", literal(sentence(test.why_no_heads))),
    test.prediction_kl != null &&
      part("The prediction, by every path", html("p.small", `Without the source, the next token's distribution moves by ${number(test.prediction_kl)} nats.`, raised && " The source raises:"), raised),
  ];
}

function throughTarget(edge) {
  if (edge.through_kl == null) return null;
  const range = edge.through_kl_low != null && ` (${millinats(edge.through_kl_low)} to ${millinats(edge.through_kl_high)})`;
  const raised = edge.through_predicts?.length > 0 && tokenChips(edge.through_predicts.map((token) => [token]), "");
  const words = [`The edge moves the next token's distribution by ${millinats(edge.through_kl)} millinats`, range, ", averaged over every token of held-out text."];
  return part("The prediction, through the target alone", html("p.small", words, raised && " It raises:"), raised);
}

/** Every edge of every selection once, with the selection that opens it. */
function knownEdges() {
  const all = [selection, ...DATA.selections].flatMap((one) => one.edges.map((edge) => ({ ...edge, selection: one.name })));
  return [...Map.groupBy(all, (edge) => `${edge.source} ${edge.target} ${lagsOf(edge)}`).values()].map(([first]) => first);
}

/** An edge's lags, its predicted share after ~, and its measured one before its mark. It opens the edge, if a selection has it. */
function step(link, predicted = true) {
  const verdict = link.key && VERDICTS[verdictOf(link, link.mode)];
  const measured = verdict && html(`span.measured.${verdict.tone}`, link.effect_share != null && `${portion(link.effect_share)} `, verdict.sign);
  const figures = [lagTag(link), predicted && link.share != null && html("span.quiet", predictedShare(link.share)), measured];
  if (!link.key) return html("span.figures", figures);
  return html("button.figures", { title: "Open this edge", "data-opens": link.key, onclick: () => openEdge(link) }, figures);
}

const stepKey = (...more) => howToRead(["+2–9", TERMS.lag], CIRCUIT && ["~68%", TERMS.share], ["53% ✓", [TERMS.measured, " ✓ passes, ✗ fails, and ? is inconclusive. With no mark, it is not tested."]], ...more);

/** For each head, the selection's edges of which it carries a part, the busiest head first. */
function carriedByHead() {
  const parts = selection.edges.flatMap((edge) => headsOf(edge).map((head) => ({ edge: { ...edge, selection: selection.name }, head })));
  const carried = (own) => own.reduce((sum, { head }) => sum + Math.min(1, head.share), 0);
  return [...Map.groupBy(parts, ({ head }) => headName(head))].sort(([, one], [, other]) => carried(other) - carried(one));
}

function headsSheet() {
  const heads = carriedByHead();
  if (!modesRun().length) return aside("This selection's edges are not tested in the model, so their heads are not known. ", lacking("intervene"));
  if (!heads.length) return aside("No head is known to carry an edge that passes its test.");
  const [chosen, parts] = heads.find(([name]) => name === place.head) ?? heads[0];
  const chip = ([name, own]) => {
    const input = html("input", { type: "radio", name: "head", value: name, id: `head-${name}`, checked: name === chosen, onchange: () => go({ head: name }) });
    return html("label", input, html("span", html("b", name), ` ${new Set(own.map(({ edge }) => edge.key)).size}`));
  };
  const through = parts.some(({ edge }) => edge.through_predicts);
  const titles = ["Source", "Lag and share", "Target", "This head's part", through ? "Predicts" : "The source raises"];
  const row = ({ edge, head }) => {
    const words = through && !edge.through_predicts ? [] : raisedBy(edge).slice(0, 3);
    const cells = [featureName(edge.source), step(edge), featureName(edge.target), `${portion(head.share)} by ${head.via}`, tokenChips(words.map((token) => [token]), "")];
    return html("tr", cells.map((cell, index) => html("td", { "data-title": titles[index] }, cell)));
  };
  const rows = parts.toSorted((one, other) => other.head.share - one.head.share).map(row);
  const [block, head] = chosen.split(".");
  return [
    aside("Each attention head, with the number of this selection's passing edges of which it carries 5% or more."),
    html("div.chips", { role: "radiogroup", "aria-label": "Head" }, heads.map(chip)),
    card(
      `Head ${chosen}`,
      aside(`Head ${head} of block ${block}. By key, the source draws its attention. By value, the source is what it copies.`),
      html("table.carried", html("thead", html("tr", titles.map((title) => html("th", { scope: "col" }, title)))), html("tbody", rows)),
      stepKey(["This head's part", HEADS_PART], [titles.at(-1), through ? TERMS.predicts : TERMS.raises]),
    ),
  ];
}

/** A circuit's edges at a feature, the largest share first. `known` are those of the selections. */
function edgesAt(id, end, known) {
  const others = DATA.features[id].neighbours.map(([source, target, lag, share, lag_low, lag_high]) => ({ source, target, lag, share, lag_low, lag_high }));
  const own = [...known, ...others].filter((link) => link[end] === id && link.share);
  return [...Map.groupBy(own, (link) => `${link.source} ${link.target} ${lagsOf(link)}`).values()].map(([first]) => first).sort(byShare);
}

/** Two edges in a row that begin, pass or end at the feature. A path's share is the product of theirs. */
function pathsOf(id, known) {
  const [into, outOf] = ["target", "source"].map((end) => (at) => edgesAt(at, end, known).filter((link) => link.share > 0));
  const pairs = [
    ...into(id).flatMap((second) => into(second.source).map((first) => [first, second])),
    ...into(id).flatMap((first) => outOf(id).map((second) => [first, second])),
    ...outOf(id).flatMap((first) => outOf(first.target).map((second) => [first, second])),
  ];
  const paths = pairs.map(([first, second]) => ({ first, second, share: first.share * second.share })).sort(byShare);
  const [staying, moving] = [false, true].map((moves) => paths.filter(({ first, second }) => first.lag_high + second.lag_high > 0 === moves));
  return [...moving.slice(0, PATHS - Math.min(2, staying.length)), ...staying.slice(0, 2)];
}

/** The largest edges of each kind. If any is larger than its whole target, only bars compare them. */
function contributors(links, end) {
  const largest = Math.max(1, ...links.map((link) => Math.abs(link.share)));
  const row = (link) => html("li", featureButton(link[end]), meter(link.share / largest), step(link, largest < 1.005));
  const kinds = [[end === "source" ? "From earlier tokens" : "At later tokens", true], ["At the same token", false]];
  return kinds.map(([title, delayed]) => {
    const own = links.filter((link) => link.lag_high > 0 === delayed);
    return own.length > 0 && [html("p.quiet.small", title), html("ul.contributors", own.map(row))];
  });
}

/** `rest` is 1 less the shares of all the edges from one block. Only between 0 and 1 is it a share itself. */
function restInWords(rest) {
  if (rest < 0) return "By gradients, this block's edges add up to more than the whole feature. Read their order, and not their sizes.";
  if (rest > 1) return "Together this block's edges hold the feature down, so they do not explain why it fires.";
  return `All its edges from this block account for ${share(1 - rest)} of it. Unexplained: ${share(rest)}.`;
}

function leftOut(total, links, end) {
  const more = total - new Set(links.map((link) => link[end])).size;
  return more > 0 && html("p.quiet.small.left-out", `These are the largest of each kind. It has ${counted(more, `more ${end}`)}.`);
}

function circuitLists(id) {
  const [known, feature] = [knownEdges(), DATA.features[id]];
  const [earlier, later, paths] = [edgesAt(id, "target", known), edgesAt(id, "source", known), pathsOf(id, known)];
  function fromBlock([layer, rest]) {
    const links = earlier.filter((link) => layerOf(link.source) === Number(layer));
    return html("section", { "data-from": layer }, html("h3", `Computed from block ${layer}`), contributors(links, "source"), html("p.quiet.small", restInWords(rest)));
  }
  const line = ({ first, second }) => html("li.path", featureButton(first.source), step(first, false), featureButton(first.target), step(second, false), featureButton(second.target));
  return [
    layerOf(id) === DATA.blocks[0].layer && aside("It is at the circuit's first block, so its sources lie outside the circuit."),
    isUnweighed(feature) ? notWeighed(id) : [Object.entries(feature.unexplained ?? {}).reverse().map(fromBlock), leftOut(feature.sources, earlier, "source")],
    later.length > 0 && part("It computes", contributors(later, "target"), leftOut(feature.targets, later, "target")),
    paths.length > 0 && part("Paths through three blocks", html("ol", paths.map(line))),
    earlier.length + later.length > 0 && stepKey(["Bars", "The predicted share. A red bar is a source that holds its target down."]),
  ];
}
