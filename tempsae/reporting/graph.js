// The graph of the top edges that pass the filters. Each connected group reads from left to right.

const NODE = { width: 106, height: 26, across: 56, down: 10, margin: 10 };
let graphTop = 30;

/** Lists of edges that share no feature with one another, the largest first. */
function connectedGroups(edges) {
  const parent = new Map();
  const root = (id) => (parent.has(id) ? root(parent.get(id)) : id);
  for (const { source, target } of edges) if (root(source) !== root(target)) parent.set(root(target), root(source));
  const groups = new Map(edges.map((edge) => [root(edge.source), []]));
  for (const edge of edges) groups.get(root(edge.source)).push(edge);
  return [...groups.values()].sort((a, b) => b.length - a.length);
}

/** Each feature's column. An edge points rightwards unless stronger ones already lead the other way. */
function columnsOf(edges) {
  const next = new Map(edges.flatMap((edge) => [[edge.source, []], [edge.target, []]]));
  const reaches = (from, to, seen = new Set()) =>
    from === to || (!seen.has(from) && seen.add(from) && next.get(from).some((id) => reaches(id, to, seen)));
  for (const { source, target } of edges) if (!reaches(target, source)) next.get(source).push(target);
  const column = new Map([...next.keys()].map((id) => [id, 0]));
  function push(id) {
    for (const target of next.get(id)) {
      if (column.get(target) > column.get(id)) continue;
      column.set(target, column.get(id) + 1);
      push(target);
    }
  }
  for (const id of next.keys()) push(id);
  for (const id of [...next.keys()].sort((a, b) => column.get(b) - column.get(a))) {
    if (next.get(id).length) column.set(id, Math.min(...next.get(id).map((target) => column.get(target))) - 1);
  }
  return column;
}

/** Each feature's {column, row}. Sorting a column by its neighbours' mean row removes most crossings. */
function layOut(edges) {
  const places = new Map([...columnsOf(edges)].map(([id, column]) => [id, { column, row: 0, near: [] }]));
  for (const edge of edges) {
    places.get(edge.source).near.push(places.get(edge.target));
    places.get(edge.target).near.push(places.get(edge.source));
  }
  const columns = [];
  for (const place of places.values()) (columns[place.column] ??= []).push(place);
  const rows = Math.max(...columns.flatMap((column) => column.length));
  const pull = (place) => place.near.reduce((sum, other) => sum + other.row, 0) / place.near.length;
  for (let sweep = 0; sweep < 8; sweep++) {
    columns.forEach((column) => {
      if (sweep) column.sort((a, b) => pull(a) - pull(b));
      column.forEach((place, index) => (place.row = ((index + 0.5) * rows) / column.length - 0.5));
    });
  }
  return { places, rows, columns: columns.length };
}

/** `from` and `to` are the nodes' top left corners; `twin` counts earlier edges between the same two. */
function arrow(edge, from, to, twin) {
  const forward = to.x > from.x;
  const shift = (forward ? 0 : 7) + (twin % 2 ? -1 : 1) * Math.ceil(twin / 2) * 5;
  const [y1, y2] = [from.y + NODE.height / 2 + shift, to.y + NODE.height / 2 + shift];
  const side = forward ? 1 : -1;
  const [x1, x2] = forward ? [from.x + NODE.width, to.x] : [from.x, to.x + NODE.width];
  const skips = Math.abs(x2 - x1) > NODE.width;
  const bow = skips ? -side * (NODE.height * 0.75 + 3) : 0; // round the nodes between
  const [middle, end, level] = [(x1 + x2) / 2, x2 - side * 7, (y1 + y2) / 2 + bow];
  const reach = (side * NODE.across) / 2;
  let path = skips
    ? `M${x1},${y1} C${x1 + reach},${y1} ${x1 + reach},${level} ${x1 + 2 * reach},${level} H${x2 - 2 * reach} ` +
      `C${x2 - reach},${level} ${x2 - reach},${y2} ${end},${y2}`
    : `M${x1},${y1} C${middle},${y1} ${middle},${y2} ${end},${y2}`;
  let tag = { x: middle - side * 3 + (skips ? 0 : shift * 2), y: level };
  if (edge.source === edge.target) {
    path = `M${x2},${y2 - 14} c26,-8 26,14 7,14`;
    tag = { x: x2 + 26, y: y2 - 8 };
  }
  const words = `${plainName(edge.source)} → ${plainName(edge.target)}, lag ${edge.lag}, strength ${fixed(edge.strength)}`;
  const open = () => go({ edge: edge.key });
  const onkeydown = (event) => event.key === "Enter" && open();
  return svg(
    `g.arrow.${edge.kind}.${edge.verdict ?? (edge.rank ? "selected" : "further")}`,
    { "data-edge": edge.key, role: "button", tabindex: 0, "aria-label": words, onclick: open, onkeydown },
    svg("title", words),
    svg("path.reach", { d: path }),
    svg("path.line", { d: path, "stroke-width": 1 + (3 * Math.abs(edge.strength)) / STRONGEST }),
    svg("path.head", { d: edge.weight < 0 ? `M${end},${y2 - 6} h${side * 3} v12 h${-side * 3}z` : `M${x2},${y2} L${end - side},${y2 - 5} v10z` }),
    isDelayed(edge) && svg("text", { x: tag.x, y: tag.y + 4 }, `+${edge.lag}`),
  );
}

function groupDiagram(edges) {
  const { places, rows, columns } = layOut(edges);
  const bows = edges.some((edge) => Math.abs(places.get(edge.target).column - places.get(edge.source).column) > 1);
  const above = NODE.margin * (bows ? 2.5 : 1);
  const corner = (id) => ({
    x: NODE.margin + places.get(id).column * (NODE.width + NODE.across),
    y: above + places.get(id).row * (NODE.height + NODE.down),
  });
  const loops = edges.some((edge) => edge.source === edge.target);
  const width = 2 * NODE.margin + columns * (NODE.width + NODE.across) - NODE.across + (loops ? 26 : 0);
  const height = 2 * above + rows * (NODE.height + NODE.down) - NODE.down;
  const arrows = edges.map((edge, index) => {
    const twins = edges.slice(0, index).filter((other) => other.source === edge.source && other.target === edge.target);
    return arrow(edge, corner(edge.source), corner(edge.target), twins.length);
  });
  const nodes = [...places.keys()].map((id) => {
    const style = `left: ${corner(id).x}px; top: ${corner(id).y}px; width: ${NODE.width}px; height: ${NODE.height}px`;
    return html("button.node", { style, "data-feature": id, onclick: () => go({ feature: id }) }, featureName(id));
  });
  const zoom = Math.max(0.65, Math.min(1, (byId("graph").clientWidth - 40) / width)); // beyond that, it scrolls
  return html("div.group", html("div", { style: `zoom: ${zoom}` }, svg("svg", { width, height }, arrows), nodes));
}

function edgeGraph(edges) {
  const top = [true, false].flatMap((delayed) => edges.filter((edge) => isDelayed(edge) === delayed).slice(0, graphTop));
  function onchange(event) {
    graphTop = Number(event.target.value);
    drawEdges();
    byId("graph-top").focus();
  }
  const sizes = [10, 30, 100].map((size) => html("option", { selected: size === graphTop }, size));
  const key = (tone, text) => html("span", svg(`svg.arrow.${tone}`, { width: 22, height: 8 }, svg("path.line", { d: "M0,4 h22", "stroke-width": 2.5 })), text);
  const legend = html(
    "p.legend.quiet",
    html("label", "Top ", html("select", { id: "graph-top", onchange }, sizes), " of each kind"),
    key("delayed", "delayed, +lag"),
    DATA.intervene && [key("pass", "passes steering"), key("fail", "fails")],
    top.some((edge) => edge.rank == null) && key("further", "outside the selection"),
    key("instantaneous", "instantaneous"),
    html("span", "⊣ negative"),
  );
  return [legend, html("div.groups", connectedGroups(top).map(groupDiagram))];
}
