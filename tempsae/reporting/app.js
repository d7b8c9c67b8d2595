// The page's frame, which is drawn from the address.

const LISTS = ["edges", "graph", "features"];
const SHEETS = { summary: summarySheet, heads: headsSheet, evaluation: evaluationSheet, training: trainingSheet };
const NARROW = matchMedia("(max-width: 1000px)"); // as in narrow.css
let panelOf; // what the side panel shows

const selectionTitle = (one) => one.title ?? (one.name || "the run's own");

/** The edge or feature that the address names, or undefined if it is not here. If it names none, the first row. */
function subject() {
  if (place.feature) return FEATURES.find((feature) => feature.key === place.feature);
  return place.edge ? edgeIn(selection, place.edge) : listed[0];
}

function withoutRows() {
  if (!DATA.finished) return lacking("train");
  if (place.view === "features") return "No feature matches.";
  if (selection.edges.length) return "No edge passes these filters.";
  if (!DATA.entries && CIRCUIT) return "No source has a sure share in any target.";
  if (!DATA.entries) return ["This run has no edges. Train with more text, a lower ", code("--refit-penalty"), ", or without ", code("--no-refit"), "."];
  return [`This selection is empty. It asked for features that fired ${whole(selection.options.min_count)} times. Select again with a lower `, code("--min-count"), " or ", code("--min-lag"), "."];
}

function drawList() {
  const features = place.view === "features";
  listed = features ? sorted(filteredFeatures()) : place.view === "graph" ? filteredEdges() : sorted(filteredEdges());
  if (foldsFamilies()) listed = families(listed).flat();
  drawKey();
  const total = features ? counted(FEATURES.length, "live feature") : counted(selection.edges.length, "edge");
  fill(byId("count"), `${whole(listed.length)} of ${total}`);
  for (const view of LISTS) fill(byId(view));
  const drawn = !listed.length ? html("p.empty.quiet", withoutRows()) : place.view === "graph" ? edgeGraph(listed, subject()) : table(subject());
  fill(byId(place.view), drawn);
  byId(place.view).scrollTop = 0;
}

function drawPanel(item, changed) {
  const panel = byId("detail");
  const missing = !item && (place.feature ? missingFeature : place.edge && missingEdge);
  const focused = panel.contains(document.activeElement);
  panel.hidden = !DATA.finished || !(item || missing);
  if (panel.hidden) fill(panel);
  else fill(panel, missing ? missing(place.feature || place.edge) : isEdge(item) ? edgeDetail(item) : featureDetail(item));
  if (changed) panel.scrollTop = 0;
  if (focused) panel.focus();
}

/** Mark the subject in the list, and bring it into sight. `far` is whether the list has just been drawn. */
function reveal(item, far) {
  const selector = item && `#browser [data-${isEdge(item) ? "edge" : "feature"}="${item.key}"]`;
  if (listed.includes(item) && !document.querySelector(selector)) {
    drawList();
    far = true;
  }
  if (place.edge && item?.family != null) setFamily(familyKey(item), true);
  const own = item && document.querySelector(selector);
  for (const element of document.querySelectorAll('#browser [aria-current="true"]')) element.removeAttribute("aria-current");
  own?.setAttribute("aria-current", "true");
  for (const row of document.querySelectorAll('#browser tr[tabindex="0"]')) row.tabIndex = -1;
  (own && !own.hidden ? own : document.querySelector("#browser tbody tr:not(.family, [hidden])"))?.setAttribute("tabindex", 0);
  // On a narrow screen the page itself scrolls, and must not take away a control that is in use.
  if (!(place.edge || place.feature) || (NARROW.matches && byId("filters").contains(document.activeElement))) return;
  own?.scrollIntoView({ block: NARROW.matches ? "start" : far ? "center" : "nearest", inline: "nearest" });
}

/** The list never hides what is open. If that has just been opened the filters give way, and otherwise it closes. */
function keepInList(opened) {
  const features = place.view === "features";
  const item = LISTS.includes(place.view) && (features ? place.feature : place.edge) && subject();
  if (!item || (features ? filteredFeatures() : filteredEdges()).includes(item)) return;
  place = { ...place, ...(opened ? FILTERS : { edge: "", feature: "" }) };
  history.replaceState(history.state, "", hashOf(place));
}

function show() {
  const before = place;
  place = addressed();
  const changed = (...names) => names.some((name) => place[name] !== before[name]);
  if (!changed(...Object.keys(place))) return;
  gesture = null;
  selection = selectionNamed(place.selection) ?? DATA.selections[0];
  keepInList(changed("edge", "feature", "view", "selection"));
  if (changed("selection")) drawHeader();
  for (const view of VIEWS) byId(view).hidden = view !== place.view;
  for (const tab of document.querySelectorAll("[data-view]")) tab.setAttribute("aria-current", tab.dataset.view === place.view);
  byId("explorer").hidden = !LISTS.includes(place.view);
  document.body.classList.toggle("open", LISTS.includes(place.view) && Boolean(place.edge || place.feature));
  if (place.view in SHEETS) {
    const focused = document.activeElement.id;
    fill(byId(place.view), SHEETS[place.view]());
    return byId(focused)?.focus();
  }
  const redrawn = changed("view", "selection", ...Object.keys(FILTERS), "sort", "top");
  byId("detail").hidden = false; // the graph is fitted to the room beside it
  if (redrawn) {
    showFilters();
    drawList();
  }
  const item = subject();
  drawPanel(item, item !== panelOf);
  panelOf = item;
  reveal(item, redrawn);
}

function aboutRun() {
  const { shape } = DATA;
  const options = selection.options ?? {};
  const ids = (list) => list.map((id) => `#${id}`).join(", ");
  return [
    `folder ${DATA.name}`,
    DATA.site ?? `an array of width ${shape.width}`,
    counted(shape.features, "feature") + (CIRCUIT ? "" : ` (${shape.k ? `top ${shape.k}` : shape.activation})`),
    `lags to ${shape.tau}`,
    DATA.tokens && `${compact(DATA.tokens)} tokens seen`,
    !selection.options ? "tested, and in no selection" : options.edge ? "chosen by hand" : { raw: "ranked by raw weight", general: "general edges" }[options.rank],
    options.min_lag > 1 && `from lag ${options.min_lag}`,
    options.source && `out of ${ids(options.source)}`,
    options.target && `into ${ids(options.target)}`,
    options.group != null && `in ${options.group}${options.against_group != null ? `, against ${options.against_group}` : ""}`,
  ];
}

function drawHeader() {
  const gaps = selection.missing.map((gap) => lacking(gap.step));
  if (!CIRCUIT && selection.options && modesRun().length && !modesRun().includes("patch")) gaps.push(["For the most sensitive causal test, run ", command(stepCall("intervene")), "."]);
  const suits = DATA.site && !CIRCUIT && !DATA.dense && !DATA.selections.some((one) => one.options?.rank === "general");
  const pipe = () => [stepCall("aggregate", "general"), ...DATA.steps.map((step) => stepCall(step, "general", "-")), "tempsae report -"].join(" | ");
  const general = suits && html("details", html("summary", "The paper's ranking favours fixed phrases. The default ranking finds edges that go beyond them."), command(pipe()));
  const advice = (gaps.length > 0 || general) && html("div.notice", gaps.map((gap) => html("span", gap, " ")), general, DATA.finished && html("small.quiet", html("var", "RUN"), " stands for this run's folder."));
  const unknown = !selectionNamed(place.selection) && html("p.notice", `This report has no selection named “${place.selection}”, so it shows ${selectionTitle(selection)}.`);
  fill(byId("notices"), unknown, DATA.doubts.map((doubt) => html("p.notice", doubt)), advice);
  byId("selection").value = selection.name;
  if (!DATA.finished) return;

  fill(byId("about"), literal(aboutRun().filter(Boolean).join(" · ")));
  const judged = selection.edges.filter((edge) => isDelayed(edge) && edge.supported != null);
  const figures = [
    DATA.context?.explained != null && ["of context's gain: targets", share(DATA.context.explained)],
    selection.listed && ["listed edges", share(selection.listed.listed_edges)],
    CIRCUIT && ["edges listed", outOf(selection.edges.length, DATA.entries)],
    !CIRCUIT && DATA.quality.explained_variance != null && ["variance explained", percent(DATA.quality.explained_variance)],
    selection.eval && ["R² of B, refitted without M", fixed(selection.eval.r2)],
    judged.length > 0 && ["delayed edges hold in the text", outOf(judged.filter((edge) => edge.supported).length, judged.length)],
    ...modesRun().slice(0, 2).map((mode) => [`pass ${mode}`, modeTotals(mode)[1]]),
  ];
  const explained = (term) => html("button.term", { onclick: () => go({ view: "evaluation" }) }, term);
  fill(byId("headline"), figures.filter(Boolean).map(([term, value]) => html("div", html("dt", explained(term)), html("dd", value))));
}

/** A browser may refuse storage to a local file, and then the choice lasts until the page is left. */
function keepTheme(chosen) {
  try {
    if (chosen) localStorage.setItem("tempsae-theme", chosen);
    chosen = localStorage.getItem("tempsae-theme");
  } catch {}
  document.documentElement.style.colorScheme = chosen ?? "";
}

function start() {
  keepTheme();
  buildFilters();
  fill(byId("selection"), DATA.selections.map((one) => html("option", { value: one.name }, selectionTitle(one))));
  byId("selections").hidden = DATA.selections.length < 2;
  byId("selection").addEventListener("change", ({ target }) => {
    const kept = !place.edge || edgeIn(selectionNamed(target.value), place.edge);
    go({ selection: target.value, ...(!kept && { edge: "" }) });
  });
  for (const tab of document.querySelectorAll("[data-view]")) {
    tab.hidden = !hasView(tab.dataset.view) || (tab.dataset.view === "heads" && !knownEdges().some((edge) => headsOf(edge).length));
    tab.addEventListener("click", () => go({ view: tab.dataset.view, ...(NARROW.matches && { edge: "" }) }));
  }
  byId("theme").addEventListener("click", () => {
    const { colorScheme } = document.documentElement.style;
    const dark = colorScheme ? colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    keepTheme(dark ? "light" : "dark");
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && (place.edge || place.feature)) closePanel();
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    if (byId("explorer").hidden) go({ view: "edges" });
    byId("search").focus();
  });
  history.scrollRestoration = "manual";
  addEventListener("hashchange", show);
  addEventListener("pageshow", showFilters); // a browser may have restored the controls from an earlier visit
  show();
}

start();
