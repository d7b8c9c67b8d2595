// The tables of edges and of features.

const ROWS = 400; // drawn at a time
let listed = []; // the edges or features that pass the filters, in the order shown

const isEdge = (item) => item.kind != null;
const openItem = (item, kind) => go(isEdge(item) ? { edge: item.key } : { feature: item.key }, kind);
const rowOf = (item) => document.querySelector(`#browser tr[data-${isEdge(item) ? "edge" : "feature"}="${item.key}"]`);

const figure = (title, value, format) => ({ title, numeric: true, figure: true, value, cell: (item) => value(item) != null && format(value(item)) });
const end = (title, id) => ({ title, told: true, value: (item) => labelOf(id(item)) ?? id(item), cell: (item) => featureName(id(item), place.search) });

/** Words that were measured in different ways never share a column. */
function predictedWords(title, through) {
  const words = (edge) => (selection.edges.some((one) => one.through_predicts) === through && Boolean(edge.through_predicts) === through ? raisedBy(edge) : []);
  return { title, told: true, value: (edge) => words(edge)[0]?.trim(), cell: (edge) => words(edge).length > 0 && tokenChips(words(edge).slice(0, 3).map((token) => [token]), "") };
}

function evidenceScore(edge) {
  const passes = testsOf(edge).filter(([mode]) => verdictOf(edge, mode) === "pass").length;
  return 100 * passes + 20 * Boolean(edge.supported) - edge.doubts.length + (edge.recurs ?? 0) / ((edge.compared_runs ?? 0) + 1);
}

// `value` is what a column sorts by. A numeric one sorts from the largest down at the first click. TERMS explains each.
// The `told` ones tell an edge: its source, its head, its target and the words that it predicts.
const EDGE_COLUMNS = {
  rank: { title: "#", cell: (edge) => edge.rank },
  source: { ...end("Source", (edge) => edge.source), cell: (edge) => [featureName(edge.source, place.search), foundIn(edge)] },
  lag: { title: "Lag", told: true, numeric: true, value: (edge) => edge.lag_low + edge.lag_high / 1000, cell: lagTag },
  head: { title: "Head", told: true, value: (edge) => headsOf(edge).map(headName)[0], cell: (edge) => headsOf(edge).map(headName)[0] },
  target: end("Target", (edge) => edge.target),
  predicts: predictedWords("Predicts", true),
  raises: predictedWords("The source raises", false),
  worth: figure("Worth", (edge) => edge.worth, millinats),
  through: figure("Through target", (edge) => edge.through_kl, millinats),
  strength: { ...figure("Strength", (edge) => (CIRCUIT ? null : Math.abs(edge.strength))), cell: (edge) => fixed(edge.strength) },
  share: figure("Share", (edge) => edge.share, predictedShare),
  measured: figure("Measured", (edge) => (CIRCUIT ? edge.effect_share : null), portion),
  lift: figure("Lift", (edge) => edge.lift, brief),
  within: figure("Lift within", (edge) => edge.lift_within, brief),
  support: figure("Support", (edge) => edge.support, whole),
  context: figure("Context", (edge) => edge.context_share, share),
  phrase: figure("Phrase", (edge) => edge.phrase_share, share),
  repeated: figure("Repeats", (edge) => (CIRCUIT ? null : edge.repeated_share), share),
  evidence: { title: "Evidence", numeric: true, value: evidenceScore, cell: badges },
};

const sourceCount = (feature) => (CIRCUIT && layerOf(feature.id) > DATA.blocks[0].layer && !isUnweighed(feature) ? feature.sources : null);

const FEATURE_COLUMNS = {
  feature: { ...end("Feature", (feature) => feature.id), cell: (feature) => [featureName(feature.id, place.search), foundIn(feature)] },
  score: figure("Score", (feature) => feature.score, fixed),
  fired: figure("Fired", (feature) => feature.count, whole),
  sources: { ...figure("Sources", sourceCount), cell: (feature) => (isUnweighed(feature) ? "not weighed" : sourceCount(feature)) },
  tokens: { title: "Top tokens", value: (feature) => feature.top_tokens[0]?.[0].trim(), cell: (feature) => tokenChips(feature.top_tokens.slice(0, 4).map(([token]) => [token])) },
};

const columnClasses = (name, column) => `.of-${name}${column.figure ? ".figure" : ""}`;
const tableCell = (name, column, content) => html(`td${columnClasses(name, column)}`, { "data-title": column.title }, content);

/** Without the columns that are empty in every row. */
function columnsNow() {
  const [columns, items] = place.view === "features" ? [FEATURE_COLUMNS, FEATURES] : [EDGE_COLUMNS, selection.edges];
  return Object.entries(columns).filter(([, { value }]) => !value || items.some((item) => value(item) != null));
}

/** The address says `sort=lift` for ascending, and `sort=-lift` for descending. */
const sortedBy = (name) => (place.sort === `-${name}` ? "descending" : place.sort === name || (!place.sort && name === "rank") ? "ascending" : null);

function sorted(items) {
  const [name, column] = columnsNow().find(([name]) => sortedBy(name)) ?? [];
  const sign = sortedBy(name) === "descending" ? -1 : 1;
  if (!column?.value) return sign < 0 ? items.toReversed() : items;
  const collator = new Intl.Collator("en", { numeric: true });
  return items.toSorted((one, other) => {
    const [a, b] = [column.value(one), column.value(other)];
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b));
  });
}

function heading([name, column]) {
  function onclick() {
    const descending = sortedBy(name) ? sortedBy(name) === "ascending" : column.numeric;
    go({ sort: descending ? `-${name}` : name });
    document.querySelector(`th.of-${name} button`).focus();
  }
  return html(`th${columnClasses(name, column)}`, { scope: "col", "aria-sort": sortedBy(name) }, html("button", { onclick, title: TERMS[name] }, column.title));
}

/** The table is one stop for the Tab key, and the arrows move through it. */
function onRowKey(event, item) {
  const at = listed.indexOf(item);
  const next = listed[{ ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: listed.length - 1 }[event.key]];
  if (!next && !["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  openItem(next ?? item, next && "arrows");
  (event.key === "Enter" ? byId("detail") : rowOf(next ?? item)).focus();
}

/** The rows of `listed` around `wanted`, with buttons for the rest. */
function table(wanted) {
  const columns = columnsNow();
  const kin = Map.groupBy(foldsFamilies() ? listed.filter((edge) => edge.family != null) : [], (edge) => edge.family);
  function row(item) {
    const cells = columns.map(([name, column]) => tableCell(name, column, column.cell(item)));
    const events = { onclick: () => openItem(item), onkeydown: (event) => onRowKey(event, item) };
    const attributes = { [isEdge(item) ? "data-edge" : "data-feature"]: item.key, tabindex: -1, ...events };
    const members = kin.get(item.family) ?? [];
    if (members.length < 2) return [html("tr", attributes, cells)];
    const member = html("tr.member", { ...attributes, "data-family": familyKey(item), hidden: !openFamilies.has(familyKey(item)) }, cells);
    return item === members[0] ? [familyRow(members, columns), member] : [member];
  }
  const at = listed.indexOf(wanted);
  let first = at < ROWS ? 0 : at - ROWS / 2;
  let last = first;
  const body = html("tbody");
  const earlier = html("button.more", { hidden: first === 0, onclick: prepend }, "Show earlier rows");
  const later = html("button.more", { onclick: append }, "Show more");
  function prepend() {
    const from = Math.max(0, first - ROWS);
    body.prepend(...listed.slice(from, first).flatMap(row));
    earlier.hidden = (first = from) === 0;
  }
  function append() {
    body.append(...listed.slice(last, (last += ROWS)).flatMap(row));
    later.hidden = last >= listed.length;
  }
  append();
  return [earlier, html(`table.list.of-${place.view}`, html("thead", html("tr", columns.map(heading))), body), later];
}
