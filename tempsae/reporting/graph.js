// The graph of the top edges that pass the filters. Each connected group reads from left to right.

const GRAPH_SIZES = { 10: 10, 30: 30, 100: 100 };
const NODE = { widest: 190, height: 26 };
const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, size) {
  ruler.font = `600 ${size}px ${getComputedStyle(document.body).fontFamily}`;
  return Math.ceil(ruler.measureText(text).width);
}

/** Lists of edges that share no feature with one another, the largest first. */
function connectedGroups(edges) {
  const graph = new vendor.graphlib.Graph();
  for (const edge of edges) graph.setEdge(`${edge.source}`, `${edge.target}`);
  const groups = vendor.graphlib.alg.components(graph).map((ids) => edges.filter((edge) => ids.includes(`${edge.source}`)));
  return groups.sort((a, b) => b.length - a.length);
}

/** dagre gives each lag's tag a place of its own, as it does each feature, so that none overlap. */
function laidOut(edges) {
  const graph = new vendor.graphlib.Graph({ multigraph: true });
  graph.setGraph({ rankdir: "LR", nodesep: 10, edgesep: 6, ranksep: 52, marginx: 12, marginy: 12 });
  for (const edge of edges) {
    for (const id of [edge.source, edge.target]) {
      const label = (labelOf(id) ?? "").replace(new RegExp(INVISIBLE, "g"), glyph);
      graph.setNode(`${id}`, { width: Math.min(NODE.widest, textWidth(label, 12) + textWidth(`#${id}`, 11) + 28), height: NODE.height });
    }
    const tag = isDelayed(edge) || edge.weight < 0 ? { width: textWidth(`+${lagsOf(edge)}`, 11) + 4, height: 14 } : { width: 1, height: 1 };
    graph.setEdge(`${edge.source}`, `${edge.target}`, { ...tag, labelpos: "c" }, edge.key);
  }
  vendor.layout(graph);
  return graph;
}

/** From the side of one feature to the side of the other, through the points that dagre chose between them. */
function route(edge, graph) {
  const [from, to] = [graph.node(`${edge.source}`), graph.node(`${edge.target}`)];
  const tag = graph.edge(`${edge.source}`, `${edge.target}`, edge.key);
  if (from === to) {
    const [left, right, y] = [from.x - 16, from.x + 16, from.y + from.height / 2];
    return { tag, path: `M${left},${y} C${left},${y + 20} ${right},${y + 24} ${right},${y + 7}`, tip: [right, y], angle: -90 };
  }
  const side = Math.sign(to.x - from.x);
  const between = tag.points.slice(1, -1).map(({ x, y }) => [x, y]);
  const port = (node, [, y], sign) => [node.x + (sign * node.width) / 2, node.y + Math.max(-7, Math.min(7, (y - node.y) / 4))];
  const [start, tip] = [port(from, between[0], side), port(to, between.at(-1), -side)];
  // It stays level across each column of features, so that it passes behind none that is wider than its own.
  const boxes = graph.nodes().map((id) => graph.node(id));
  const reach = (x) => (side * Math.max(0, ...boxes.filter((box) => Math.abs(box.x - x) < 1).map((box) => box.width))) / 2;
  const level = between.flatMap(([x, y]) => [[x - reach(x), y], [x + reach(x), y]]);
  const gap = isOfM(edge) ? 0 : side * 7; // for the arrow's head
  const points = [start, [from.x + reach(from.x), start[1]], ...level, [to.x - reach(to.x) - gap, tip[1]], [tip[0] - gap, tip[1]]];
  return { tag, path: vendor.line().curve(vendor.curveBumpX)(points), tip, angle: side > 0 ? 0 : 180 };
}

function arrow(edge, graph, strongest) {
  const { tag, path, tip, angle } = route(edge, graph);
  const words = `${plainName(edge.source)} ${joiner(edge)} ${plainName(edge.target)}, lag ${lagsOf(edge)}, strength ${fixed(edge.strength)}: ${edge.finding}`;
  function onkeydown(event) {
    if (event.key !== "Enter") return;
    openItem(edge);
    byId("detail").focus();
  }
  const tone = verdictOf(edge, modesRun()[0]) ?? "selected";
  const lines = [
    svg("title", words),
    svg("path.reach", { d: path }),
    svg("path.line", { d: path, "stroke-width": 1 + (3 * Math.abs(edge.strength)) / strongest }),
    !isOfM(edge) && svg("path.head", { d: edge.weight < 0 ? "M-7,-6 h3 v12 h-3z" : "M0,0 L-8,-4.5 v9z", transform: `translate(${tip}) rotate(${angle})` }),
    isDelayed(edge) && svg("text", { x: tag.x, y: tag.y + 4 }, `+${lagsOf(edge)}`),
    isOfM(edge) && edge.weight < 0 && svg("text", { x: tag.x, y: tag.y + 4 }, "−"),
  ];
  const attributes = { "data-edge": edge.key, role: "button", tabindex: 0, "aria-label": words, onclick: () => openItem(edge), onkeydown };
  return svg(`g.arrow.${edge.kind}.${tone}${edge.supported === false ? ".unsupported" : ""}`, attributes, lines);
}

function groupDiagram(edges, strongest, room) {
  const graph = laidOut(edges);
  const { width, height } = graph.graph();
  const nodes = graph.nodes().map((id) => {
    const box = graph.node(id);
    const style = `left: ${box.x - box.width / 2}px; top: ${box.y - box.height / 2}px; width: ${box.width}px; height: ${box.height}px`;
    return html("button.node", { style, "data-feature": id, onclick: () => go({ feature: id }) }, featureName(id, place.search));
  });
  const zoom = Math.max(0.75, Math.min(1, room / width)); // beyond that, it scrolls
  const arrows = edges.map((edge) => arrow(edge, graph, strongest));
  return html("div.group", html("div", { style: `zoom: ${zoom}` }, svg("svg", { width, height }, arrows), nodes));
}

/** The top edges of each kind, and the one that is open. */
function edgeGraph(edges, open) {
  const firsts = [true, false].flatMap((delayed) => edges.filter((edge) => isDelayed(edge) === delayed).slice(0, GRAPH_SIZES[place.top]));
  const top = edges.filter((edge) => firsts.includes(edge) || edge === open);
  if (top.length < edges.length) byId("count").append(`; the top ${whole(top.length)} are drawn`);
  function onchange(event) {
    go({ top: event.target.value });
    byId("graph-top").focus();
  }
  const sizes = Object.keys(GRAPH_SIZES).map((size) => html("option", { selected: size === place.top }, size));
  const key = (tone, text) => html("span", svg(`svg.arrow.${tone}`, { width: 22, height: 8 }, svg("path.line", { d: "M0,4 h22", "stroke-width": 2.5 })), text);
  const [mode] = modesRun();
  const legend = html(
    "p.legend.quiet",
    html("label", "Top ", html("select", { id: "graph-top", onchange }, sizes), " of each kind"),
    key("delayed", "delayed, +lags: not tested in the model"),
    mode && [key("pass", `passes ${mode}`), key("fail", "fails"), key("inconclusive", "inconclusive")],
    top.some((edge) => edge.supported === false) && key("delayed.unsupported", "not supported"),
    key("instantaneous", CIRCUIT ? "at one token" : "together at one token (M); − seldom together"),
    html("span", "⊣ negative"),
  );
  const strongest = Math.max(1e-9, ...top.map((edge) => Math.abs(edge.strength)));
  const room = byId("graph").clientWidth - 40;
  return [legend, html("div.groups", connectedGroups(top).map((group) => groupDiagram(group, strongest, room)))];
}
