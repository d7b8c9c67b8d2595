// The address holds all that is on show, as in #view=graph&selection=legal&search=court&sort=-lift&edge=12-34-1.
// Every control changes the address, and the page is drawn from it, so a reload, a bookmark and Back all agree.

const VIEWS = ["summary", "edges", "graph", "features", "heads", "evaluation", "training"];
const FILTERS = { search: "", kind: "all", lag: "any", block: "any", evidence: "any" };
const DEFAULTS = { ...FILTERS, sort: "", top: "30", log: "", head: "", edge: "", feature: "" };

let place = {};
let selection = DATA.selections[0];
let gesture = null; // what made the current entry of the history

/** A circuit trains nothing. */
const hasView = (view) => VIEWS.includes(view) && !(CIRCUIT && view === "training");
const edgeIn = (one, key) => one.edges.find((edge) => edge.key === key);
const selectionNamed = (name) => DATA.selections.find((one) => one.name === name);

/** An address that names an edge and no selection means the first selection that has it. */
function addressed() {
  const given = new URLSearchParams(location.hash.slice(1));
  const found = Object.fromEntries(Object.entries(DEFAULTS).map(([name, value]) => [name, given.get(name) ?? value]));
  for (const [name, choices] of Object.entries({ kind: KINDS, lag: LAGS, block: BLOCKS, evidence: EVIDENCE, top: GRAPH_SIZES })) {
    if (!Object.hasOwn(choices, found[name])) found[name] = DEFAULTS[name];
  }
  const opening = Object.keys(DEFAULTS).some((name) => given.has(name)) ? "edges" : "summary";
  const view = hasView(given.get("view")) ? given.get("view") : DATA.finished ? opening : "training";
  const holder = DATA.selections.find((one) => edgeIn(one, found.edge)) ?? DATA.selections[0];
  return { view, selection: given.get("selection") ?? holder.name, ...found };
}

function hashOf(wanted) {
  const said = ([name, value]) => (name === "selection" ? DATA.selections.length > 1 : value !== DEFAULTS[name]);
  return `#${new URLSearchParams(Object.entries(wanted).filter(said))}`;
}

/** Change part of the address. Changes in a row by one `kind` of gesture, such as typing, are one step for Back. */
function go(changes, kind = null) {
  const opens = changes.edge != null || changes.feature != null;
  const hash = hashOf({ ...place, ...(opens && { edge: "", feature: "" }), ...changes });
  if (hash === location.hash) return;
  const adds = !kind || kind !== gesture;
  const depth = (history.state?.depth ?? 0) + adds; // how many steps Back can take without leaving the page
  location[adds ? "assign" : "replace"](hash);
  history.replaceState({ depth }, "");
  show();
  gesture = kind;
}

/** Open an edge in a view that lists edges. */
const openEdge = (link) => go({ view: place.view === "graph" ? "graph" : "edges", edge: link.key, selection: link.selection });

/** A sentence that names the command for a missing result, or null if the step's result is not missing. */
function lacking(step) {
  const gap = selection.missing.find((one) => one.step === step);
  if (!gap) return null;
  if (step === "train") return ["Training is unfinished. To resume it, repeat the ", code("train"), " command that began it."];
  const causes = {
    missing: `No ${gap.what} yet`,
    partial: `Some edges have no ${gap.what} yet`,
    outdated: `Some ${gap.what} are from an earlier release, and need a new test`,
  };
  return [`${causes[gap.state]}: run `, command(stepCall(step)), "."];
}

/** The command of one step, for a selection. A name that the page made up is no selection's. */
function stepCall(step, name = selection.options && selection.name, run = "RUN") {
  return `tempsae ${step} ${run}${name ? ` --name ${name}` : ""}`;
}
