// The page's frame, and its address: #view=graph&edge=12-34-1 or #view=edges&feature=12.

const VIEWS = ["edges", "graph", "evaluation", "training"];
let place = {};

function addressed() {
  const { view, edge, feature } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const subject = Object.hasOwn(DATA.features, feature) ? { feature } : { edge: EDGES.has(edge) ? edge : DATA.edges[0]?.key };
  return { view: VIEWS.includes(view) ? view : DATA.finished ? "edges" : "training", ...subject };
}

/** Change the view, or the subject of the side panel. With `replace`, Back skips the place being left. */
function go({ view = place.view, ...subject }, { replace = false } = {}) {
  const opens = Object.keys(subject).length > 0;
  const wanted = Object.entries({ view, ...(opens ? subject : { edge: place.edge, feature: place.feature }) });
  location[replace ? "replace" : "assign"](`#${new URLSearchParams(wanted.filter(([, value]) => value != null))}`);
  show();
  if (opens && !replace) byId("detail").scrollIntoView({ block: "nearest" }); // on a narrow screen it lies below
}

function markSubject() {
  for (const element of document.querySelectorAll("#browser [data-edge], #browser [data-feature]")) {
    const { edge, feature } = element.dataset;
    element.setAttribute("aria-current", edge ? edge === place.edge : feature === place.feature);
  }
  const rows = [...document.querySelectorAll("#edges tbody tr")];
  const stop = rows.find((row) => row.dataset.edge === place.edge) ?? rows[0];
  for (const row of rows) row.tabIndex = row === stop ? 0 : -1;
}

function withoutEdges() {
  if (DATA.edges.length) return "No edge passes these filters.";
  if (!DATA.finished) return lacking("train");
  if (DATA.entries) return [`No edge joins two features that fired ${whole(DATA.selection.min_count)} times, or has a long enough lag. Run `, command("tempsae aggregate"), " with a lower ", command("--min-count"), " or ", command("--min-lag"), "."];
  return ["This run has no edges. Train with more text, a lower ", command("--refit-penalty"), ", or without ", command("--no-refit"), "."];
}

function drawEdges() {
  const edges = filteredEdges();
  const further = edges.filter((edge) => edge.rank == null).length;
  const longer = further > 0 && `, with ${whole(further)} untested at longer lags, from outside the selection`;
  fill(byId("count"), `${whole(edges.length)} of ${counted(DATA.edges.length, "edge")}`, longer);
  const [shown, other, draw] = place.view === "graph" ? ["graph", "edges", edgeGraph] : ["edges", "graph", edgeTable];
  fill(byId(shown), edges.length ? draw(edges) : html("p.empty.quiet", withoutEdges()));
  fill(byId(other));
  byId(shown).scrollTop = 0;
  markSubject();
}

function show() {
  const before = place;
  place = addressed();
  if (place.view !== before.view) {
    for (const view of VIEWS) byId(view).hidden = view !== place.view;
    for (const tab of document.querySelectorAll("[data-view]")) tab.setAttribute("aria-current", tab.dataset.view === place.view);
    byId("explorer").hidden = !["edges", "graph"].includes(place.view);
    drawEdges();
  }
  if (place.edge !== before.edge || place.feature !== before.feature) {
    const panel = byId("detail");
    const focused = panel.contains(document.activeElement);
    fill(panel, place.feature ? featureDetail(Number(place.feature)) : edgeDetail(EDGES.get(place.edge)));
    panel.scrollTop = 0;
    if (focused) panel.focus();
    markSubject();
  }
}

function buildHeader() {
  if (!DATA.finished) return;
  const { shape, eval: scores, intervene, selection } = DATA;
  const about = [
    DATA.site ?? `an array of width ${shape.width}`,
    `${counted(shape.features, "feature")} (${shape.k ? `top ${shape.k}` : shape.activation})`,
    `lags to ${shape.tau}`,
    DATA.tokens && `${compact(DATA.tokens)} tokens seen`,
    selection.min_lag > 1 && `selected from lags of ${selection.min_lag} and more`,
    selection.rank === "raw" && "ranked by raw weight",
  ];
  fill(byId("about"), about.filter(Boolean).join(" · "));
  const figures = [
    ["variance explained", percent(DATA.quality.explained_variance)],
    scores && ["R² from earlier tokens", fixed(scores.r2)],
    scores?.split_half_overlap != null && ["split-half overlap", whole(scores.split_half_overlap)],
    intervene && ["pass steering", outOf(intervene.passed, intervene.tested)],
  ];
  fill(byId("headline"), figures.filter(Boolean).map(([term, value]) => html("div", html("dt", term), html("dd", value))));
}

function start() {
  buildHeader();
  const gaps = DATA.missing.length > 0 && html("p.notice", DATA.missing.map((gap) => html("span", lacking(gap.step), " ")));
  fill(byId("notices"), DATA.doubts.map((doubt) => html("p.notice", doubt)), gaps);
  buildFilters();
  fill(byId("evaluation"), evaluationSheet());
  fill(byId("training"), trainingSheet());
  byId("detail").hidden = !DATA.edges.length;
  for (const tab of document.querySelectorAll("[data-view]")) tab.addEventListener("click", () => go({ view: tab.dataset.view }));
  byId("theme").addEventListener("click", () => {
    const { style } = document.documentElement;
    const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = dark ? "light" : "dark";
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    if (byId("explorer").hidden) go({ view: "edges" });
    byId("search").focus();
  });
  addEventListener("hashchange", show);
  show();
}

start();
