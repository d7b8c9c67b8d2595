// The filters, and the table of the edges that pass them.

const ROWS = 500; // drawn at a time
const filters = { search: "", kind: "all", lag: "any", evidence: "any" };
const sorting = { column: "rank", descending: false };

const KINDS = {
  all: ["All", () => true],
  delayed: ["Delayed", isDelayed],
  instantaneous: ["Instantaneous", (edge) => !isDelayed(edge)],
};
const LAGS = new Map([
  ["any", ["Any lag", () => true]],
  ["1", ["1", (edge) => edge.lag === 1]],
  ...[2, 3, 5, 10]
    .filter((least) => least <= DATA.shape?.tau)
    .map((least) => [`${least}+`, [`${least}+`, (edge) => edge.lag >= least]]),
]);

const ORDER = new Map(DATA.edges.map((edge, index) => [edge, index]));
const STRONGEST = DATA.edges.reduce((most, edge) => Math.max(most, Math.abs(edge.strength)), 0);

function strengthCell(edge) {
  const width = `width: ${(100 * Math.abs(edge.strength)) / STRONGEST}%`;
  return [fixed(edge.strength), html("span.meter", html(`span.${edge.kind}`, { style: width }))];
}

function evidenceScore(edge) {
  return ({ pass: 8, fail: 4 }[edge.verdict] ?? 0) + (edge.beyond_token ? 2 : 0) + (edge.recurs ?? 0) / (COMPARED || 1);
}

// `value` is what a column sorts by. A numeric one sorts from the largest down at the first click.
const COLUMNS = {
  rank: { title: "#", hint: "Rank within its kind", value: (edge) => ORDER.get(edge), cell: (edge) => edge.rank ?? "·" },
  source: { title: "Source", value: (edge) => labelOf(edge.source) ?? edge.source, cell: (edge) => featureName(edge.source) },
  lag: {
    title: "Lag",
    hint: "Tokens from source to target. M is the same token.",
    numeric: true,
    value: (edge) => edge.lag,
    cell: (edge) => html(`span.lag.${edge.kind}`, edge.lag ? `+${edge.lag}` : "M"),
  },
  target: { title: "Target", value: (edge) => labelOf(edge.target) ?? edge.target, cell: (edge) => featureName(edge.target) },
  strength: {
    title: "Strength",
    hint: "Weight × sd of source / sd of target",
    numeric: true,
    value: (edge) => Math.abs(edge.strength),
    cell: strengthCell,
  },
  lift: {
    title: "Lift",
    hint: "The target's rate after the source, over its base rate",
    numeric: true,
    value: (edge) => edge.lift,
    cell: (edge) => brief(edge.lift),
  },
  support: {
    title: "Support",
    hint: "Held-out times that both fired",
    numeric: true,
    value: (edge) => edge.support,
    cell: (edge) => whole(edge.support),
  },
  evidence: { title: "Evidence", numeric: true, value: evidenceScore, cell: badges },
};
if (DATA.dense) for (const name of ["lift", "support"]) delete COLUMNS[name];

/** 2 if the search finds an id, label or top token, 1 if it finds an example's text, and otherwise 0. */
function relevance(edge, query) {
  const ends = [edge.source, edge.target];
  if (/^#\d+$/.test(query)) return ends.includes(Number(query.slice(1))) ? 2 : 0;
  const finds = (texts) => texts.some((text) => text.toLowerCase().includes(query));
  const words = ends.flatMap((id) => [labelOf(id) ?? "", ...(DATA.features[id].top_tokens ?? []).map(([token]) => token)]);
  if (ends.map(String).includes(query) || finds(words)) return 2;
  return finds(edge.examples.map((example) => example.text)) ? 1 : 0;
}

function filteredEdges() {
  const query = filters.search.trim().toLowerCase();
  const tests = [KINDS[filters.kind], LAGS.get(filters.lag), EVIDENCE[filters.evidence]].map(([, test]) => test);
  const passing = DATA.edges.filter((edge) => tests.every((test) => test(edge)));
  return query ? [2, 1].flatMap((level) => passing.filter((edge) => relevance(edge, query) === level)) : passing;
}

function sorted(edges) {
  if (sorting.column === "rank") return sorting.descending ? [...edges].reverse() : edges;
  const { value } = COLUMNS[sorting.column];
  const collator = new Intl.Collator("en", { numeric: true });
  return [...edges].sort((one, other) => {
    const [a, b] = [value(one), value(other)];
    if (a == null || b == null) return (a == null) - (b == null);
    const order = typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b);
    return sorting.descending ? -order : order;
  });
}

function heading([name, column]) {
  function onclick() {
    sorting.descending = sorting.column === name ? !sorting.descending : Boolean(column.numeric);
    sorting.column = name;
    drawEdges();
    document.querySelector(`th.of-${name} button`).focus();
  }
  const order = sorting.column === name && (sorting.descending ? "descending" : "ascending");
  return html(`th.of-${name}`, { scope: "col", "aria-sort": order }, html("button", { onclick, title: column.hint }, column.title));
}

/** The table is one stop for the Tab key, and the arrows move through it. */
function onRowKey(event) {
  const row = event.target;
  const rows = row.parentNode.children;
  const next = { ArrowDown: row.nextSibling, ArrowUp: row.previousSibling, Home: rows[0], End: rows[rows.length - 1] }[event.key];
  if (event.key === "Enter") byId("detail").focus();
  if (!next && !["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  next?.focus();
  go({ edge: (next ?? row).dataset.edge }, { replace: Boolean(next) });
}

function edgeRow(edge) {
  const cells = Object.entries(COLUMNS).map(([name, column]) => html(`td.of-${name}`, column.cell(edge)));
  const attributes = { "data-edge": edge.key, tabindex: -1, onclick: () => go({ edge: edge.key }) };
  return html("tr", attributes, cells);
}

function edgeTable(edges) {
  const waiting = [...sorted(edges)];
  const body = html("tbody", { onkeydown: onRowKey });
  const more = html("button.more", { onclick: extend }, "Show more");
  function extend() {
    body.append(...waiting.splice(0, ROWS).map(edgeRow));
    more.hidden = !waiting.length;
  }
  extend();
  return [html("table.edges", html("thead", html("tr", Object.entries(COLUMNS).map(heading))), body), more];
}

function buildFilters() {
  function change(name, value) {
    filters[name] = value;
    drawEdges();
  }
  const count = (test) => DATA.edges.filter(test).length;
  for (const [name, options] of [["kind", Object.entries(KINDS)], ["lag", [...LAGS]]]) {
    const chip = ([value, [title, test]]) => {
      const input = html("input", { type: "radio", name, value, checked: value === filters[name], onchange: () => change(name, value) });
      return html("label", { title: counted(count(test), "edge") }, input, html("span", title));
    };
    fill(byId(name), options.map(chip));
  }
  const option = ([value, [title, test]]) =>
    html("option", { value, disabled: value !== "any" && !count(test) }, value === "any" ? title : `${title} (${count(test)})`);
  fill(byId("evidence"), Object.entries(EVIDENCE).map(option));
  byId("evidence").addEventListener("change", (event) => change("evidence", event.target.value));
  byId("search").addEventListener("input", (event) => change("search", event.target.value));
}
