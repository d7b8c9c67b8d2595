// The search and the filters: which edges and features pass them, and where the search found its words.

const KINDS = {
  all: ["All", () => true],
  delayed: ["Delayed", isDelayed],
  instantaneous: ["Instantaneous", (edge) => !isDelayed(edge)],
};
// An edge with a range of lags passes if any of them does.
const LAGS = {
  1: ["1", (edge) => edge.lag_low === 1],
  any: ["Any lag", () => true],
  ...Object.fromEntries([2, 3, 5, 10].filter((least) => least <= DATA.shape?.tau).map((least) => [`${least}+`, [`${least}+`, (edge) => edge.lag_high >= least]])),
};

const BLOCKS = {
  any: ["All blocks", () => true],
  ...Object.fromEntries((DATA.blocks ?? []).map(({ layer }) => [layer, [`Block ${layer}`, (id) => layerOf(id) === layer]])),
};

/** 3/ names every feature of block 3. */
function namesId(query, id) {
  const named = query.trim().replace(/^#/, "");
  return named === String(id) || (/^\d+\/$/.test(named) && String(id).startsWith(named));
}

/** The characters that the page shows as signs. */
const unshown = (text) => text.replace(/↵|\\n/g, "\n").replace(/⇥|\\t/g, "\t").replaceAll("␣", " ");

/** A space before a word is part of its token, and so is a query of only spaces. One after a word is just typing. */
const sought = (query) => (query.trim() ? query.trimEnd() : query);
const isBlank = (text) => /^ +$/.test(text);

/** What the query finds in text, whatever the case. A query such as #12 finds only an id. */
function pattern(query) {
  const words = sought(query);
  if (!words || /^\s*#[\d/]+$/.test(words)) return null;
  const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return new RegExp(`${escaped(words)}|${escaped(unshown(words))}`, "giu");
}

/** As spans for `spanned`. Spaces alone are found only in a token that is nothing else. */
function matches(text, query, isToken = false) {
  const wanted = !(isBlank(unshown(query)) && !(isToken && isBlank(text))) && pattern(query);
  const at = (index) => [...text.slice(0, index)].length;
  return wanted ? [...text.matchAll(wanted)].map((found) => ["mark.match", at(found.index), at(found.index + found[0].length)]) : [];
}

/** The best place in which the query is found, as {level, firings, token, text}, or null. Level 0 is the best, and whole words come before parts. */
function finding(ids, texts, query, wanted, word) {
  const asked = [sought(query), unshown(sought(query))];
  const has = (text) => wanted != null && text.search(wanted) >= 0;
  const folded = (text) => text.replace(/^ +(?=[^ ])|(?<=[^ ]) +$/g, "").toLowerCase();
  const isWhole = (text) => asked.some((words) => folded(words) === folded(text));
  const labels = ids.map((id) => (labelOf(id) ?? "").replace(WEAK, ""));
  const counts = ids.flatMap((id) => DATA.features[id].top_tokens);
  const tokens = counts.map(([token]) => token);
  const blank = isBlank(asked[1]);
  const isAsked = ([token]) => has(token) && (blank ? isBlank(token) : isWhole(token));
  const leading = ids.flatMap((id) => DATA.features[id].top_tokens.slice(0, 1)).filter(isAsked);
  const firings = Math.max(...leading.map(([, count]) => count));
  const exact = asked[1].startsWith(" ") && leading.some(([token]) => token === asked[1]);
  const [whole, fired] = counts.find(isAsked) ?? [];
  if (blank) return leading.length ? { level: 0, exact, firings } : whole == null ? null : { level: 1, firings: fired, token: whole };
  // A label leaves out its tokens' spaces.
  const labelled = labels.some((label) => asked.some((words) => label.toLowerCase().includes(folded(words))));
  if (leading.length && labelled) return { level: 0, exact, firings };
  if (ids.some((id) => namesId(query, id))) return { level: 1, firings: -1 }; // after the features of a token such as 12
  if (labels.some((label) => label.split(" | ").some(isWhole))) return { level: 0 };
  if (whole != null) return { level: 1, firings: fired, token: labels.some(has) ? null : whole };
  if (labels.some((label) => word?.test(label))) return { level: 2 };
  const passage = texts.find((text) => word?.test(text));
  if (passage != null) return { level: 3, text: passage };
  if (labels.some(has)) return { level: 4 };
  const token = tokens.find(has);
  if (token != null) return { level: 5, token };
  const text = texts.find(has);
  return text == null ? null : { level: 6, text };
}

/** Those of `items` that the search finds, the best first, each with `found`. `about` gives an item's ids and texts. */
function searched(items, about) {
  const [active, wanted] = [place.search, pattern(place.search)];
  const start = /^[ ␣]/.test(active) ? "" : "(?<![\\p{L}\\p{N}])";
  const word = wanted && new RegExp(`${start}(?:${wanted.source})(?![\\p{L}\\p{N}])`, "iu");
  for (const item of items) item.found = active ? finding(...about(item), place.search, wanted, word) : null;
  const better = ({ found: a }, { found: b }) => a.level - b.level || Boolean(b.exact) - Boolean(a.exact) || (b.firings ?? 0) - (a.firings ?? 0);
  return active ? items.filter((item) => item.found).sort(better) : items;
}

/** Why a row is in the results, where its labels do not show it. */
function foundIn({ found }) {
  if (found?.token == null && found?.text == null) return null;
  const text = found.token ?? found.text;
  if (found.token != null) return html("small.found", "top token ", html("bdi", spanned(spaced(text), matches(text, place.search, true))));
  const [, start, end] = matches(text, place.search)[0];
  const near = [...text].slice(Math.max(0, start - 14), end + 14).join("");
  return html("small.found", "passage ", html("bdi", spanned(near, matches(near, place.search))));
}

const inBlock = (id) => BLOCKS[place.block][1](id);

function filteredEdges() {
  const tests = [KINDS[place.kind], LAGS[place.lag], EVIDENCE[place.evidence]].map(([, test]) => test);
  const passing = selection.edges.filter((edge) => tests.every((test) => test(edge)) && [edge.source, edge.target].some(inBlock));
  return searched(passing, (edge) => [[edge.source, edge.target], edge.examples.map((example) => example.text)]);
}

const filteredFeatures = () => searched(FEATURES.filter((feature) => inBlock(feature.id)), (feature) => [[feature.id], feature.contexts.map(([text]) => text)]);

function buildFilters() {
  for (const [name, options] of [["kind", KINDS], ["lag", LAGS], ["block", BLOCKS]]) {
    const chip = (value) => {
      const input = html("input", { type: "radio", name, value, autocomplete: "off", onchange: () => go({ [name]: value }) });
      return html("label", input, html("span", options[value][0]));
    };
    fill(byId(name), [...new Set([DEFAULTS[name], ...Object.keys(options)])].map(chip));
  }
  byId("evidence").addEventListener("change", (event) => go({ evidence: event.target.value }));
  byId("search").addEventListener("input", (event) => go({ search: event.target.value, edge: "" }, "typing"));
  byId("search").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing || !listed.length) return;
    event.preventDefault();
    openItem(listed[0]);
    rowOf(listed[0])?.focus();
  });
}

/** Set every control from the address. */
function showFilters() {
  if (byId("search").value !== place.search) byId("search").value = place.search;
  for (const input of document.querySelectorAll("#filters .chips input")) input.checked = place[input.name] === input.value;
  const option = ([value, [title, test]]) => {
    const count = selection.edges.filter(test).length;
    return (count > 0 || [place.evidence, "any"].includes(value)) && html("option", { value }, value === "any" ? title : `${title} (${count})`);
  };
  fill(byId("evidence"), Object.entries(EVIDENCE).map(option));
  byId("evidence").value = place.evidence;
  for (const name of ["kind", "lag", "evidence"]) byId(name).hidden = place.view === "features";
  byId("block").hidden = !CIRCUIT;
}
