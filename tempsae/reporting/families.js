// A family is the edges that are one mechanism. In the ranking's own order it is one row, which opens into its members.

const openFamilies = new Set();

const familyKey = (edge) => `${selection.name} ${edge.family}`;
const foldsFamilies = () => place.view === "edges" && !place.sort && !place.search;
const summed = (edges, field) => (edges.every((edge) => edge[field] != null) ? edges.reduce((sum, edge) => sum + edge[field], 0) : null);

/** Lists of edges: each family's, and each edge that has none. Family 1 leads, unless the user chose the order. */
function families(edges) {
  const groups = [...Map.groupBy(edges, (edge) => edge.family ?? edge).values()];
  if (selection.options?.edge || ["raw", "standardised"].includes(selection.options?.rank)) return groups;
  const number = ([first]) => first.family ?? Number.MAX_SAFE_INTEGER;
  return groups.sort((one, other) => number(one) - number(other));
}

function familyTests(members) {
  const tested = members.filter(ownVerdict);
  if (!tested.length) return "not tested";
  const passes = tested.filter((edge) => ownVerdict(edge) === "pass").length;
  return `${outOf(passes, tested.length)} pass${tested.length < members.length ? `, ${members.length - tested.length} not tested` : ""}`;
}

function setFamily(key, open) {
  openFamilies[open ? "add" : "delete"](key);
  for (const row of document.querySelectorAll("#edges tr[data-family]")) {
    if (row.dataset.family !== key) continue;
    if (row.classList.contains("member")) row.hidden = !open;
    else row.querySelector("button").setAttribute("aria-expanded", open);
  }
}

/** It is told by its first member, and has the summed worth of the members that pass the filters. */
function familyRow(members, columns) {
  const [first] = members;
  const key = familyKey(first);
  const size = selection.edges.filter((edge) => edge.family === first.family).length;
  const count = members.length < size ? `${outOf(members.length, size)} edges` : counted(size, "edge");
  const opener = html("button.opener", { "aria-expanded": `${openFamilies.has(key)}`, "aria-label": `Family ${first.family}, ${count}` });
  const own = {
    rank: opener,
    worth: summed(members, "worth") != null && millinats(summed(members, "worth")),
    evidence: html("span.badges", badge("delayed", `family ${first.family}: ${count} like this`), badge("plain", familyTests(members))),
  };
  const cells = columns.map(([name, column]) => tableCell(name, column, own[name] ?? (column.told && column.cell(first))));
  return html("tr.family", { "data-family": key, onclick: () => setFamily(key, !openFamilies.has(key)) }, cells);
}
