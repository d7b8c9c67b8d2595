// Bars of weight by lag, and lines of training curves.

const scale = (low, high, from, to) => (value) => from + ((value - low) / (high - low || 1)) * (to - from);

/** Round values from `low` to `high`, about `count` of them. */
function ticks(low, high, count) {
  if (!(high > low)) return [low];
  const power = 10 ** Math.floor(Math.log10((high - low) / count));
  const step = power * [1, 2, 5, 10].find((times) => (high - low) / (power * times) <= count);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step + 0);
}

function gridLines(values, y, left, right) {
  return values.map((value) => [
    svg("line.grid", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    svg("text.end", { x: left - 6, y: y(value) + 4 }, number(value)),
  ]);
}

function lagChart(edge) {
  const weights = edge.by_lag;
  const [width, height, left] = [400, 112, 44];
  const [low, high] = [Math.min(0, ...weights), Math.max(0, ...weights)];
  const y = scale(low, high, height - 20, 8);
  const slot = (width - left) / weights.length;
  const thickness = Math.min(26, slot * 0.75);
  const every = Math.ceil(weights.length / 12);
  const bars = weights.map((weight, lag) => {
    const x = left + (lag + 0.5) * slot;
    const box = { x: x - thickness / 2, width: thickness, y: y(Math.max(weight, 0)), height: Math.max(1, Math.abs(y(weight) - y(0))) };
    const tone = (lag ? ".delayed" : ".instantaneous") + (lag === edge.lag ? ".own" : "");
    return [
      weight !== 0 && svg(`rect.bar${tone}`, box, svg("title", `Lag ${lag}: ${number(weight)}`)),
      (lag === edge.lag || (lag % every === 0 && Math.abs(lag - edge.lag) * slot > 15)) &&
        svg(lag === edge.lag ? "text.own" : "text", { x, y: height - 4 }, lag || "M"),
    ];
  });
  const spoken = weights.flatMap((weight, lag) => (weight ? [`lag ${lag}: ${number(weight)}`] : [])).join(", ");
  const frame = { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `Weight by lag. ${spoken}` };
  return svg("svg.chart", frame, gridLines(ticks(low, high, 4), y, left, width), bars);
}

/** Runs differ in colour and then, once the colours run out, in dashes. */
function runStroke(index) {
  return { stroke: `var(--run-${index % 6})`, "stroke-dasharray": ["none", "6 3", "2 3"][Math.floor(index / 6) % 3] };
}

/** `series` is a list of {index, name, x, y}. Pointing at the chart reads off each line's value. */
function lineChart(title, series, logarithmic) {
  const [width, height, left, right] = [400, 210, 58, 382];
  const all = series.flatMap((one) => one.y).filter((value) => !logarithmic || value > 0);
  const [low, high] = [Math.min(...all), Math.max(...all)];
  const log = logarithmic && high > low;
  const warp = log ? (value) => Math.log(Math.max(value, low)) : (value) => value;
  const place = scale(warp(low), warp(high), height - 24, 10);
  const y = (value) => (all.length ? place(warp(value)) : height - 24);
  const last = Math.max(...series.map((one) => one.x.at(-1)));
  const x = scale(0, last, left, right);
  const levels = log ? [0, 1, 2, 3].map((step) => Number((low * (high / low) ** (step / 3)).toPrecision(3))) : ticks(low, high, 5);

  const readout = html("p.readout");
  const cursor = svg("line.cursor", { y1: 10, y2: height - 24 });
  function read(tokens) {
    const value = (one) => one.y.at(one.x.findIndex((at) => at >= tokens));
    const shown = series.filter((one) => tokens === Infinity || tokens <= one.x.at(-1));
    const values = shown.map((one) => html("b", { style: `color: ${runStroke(one.index).stroke}` }, number(value(one))));
    fill(readout, tokens === Infinity ? "At the end" : `At ${compact(tokens)} tokens`, values);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, tokens === Infinity ? -10 : x(tokens));
  }
  function onpointermove(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const tokens = scale(left, right, 0, last)(((event.clientX - box.left) / box.width) * width);
    read(Math.min(last, Math.max(0, tokens)));
  }
  read(Infinity);

  const points = (one) => one.x.map((at, index) => `${x(at).toFixed(1)},${y(one.y[index]).toFixed(1)}`).join(" ");
  const chart = svg(
    "svg.chart",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title, onpointermove, onpointerleave: () => read(Infinity) },
    gridLines(all.length ? levels : [0], y, left, right),
    ticks(0, last, 6).map((value) => svg("text", { x: x(value), y: height - 6 }, compact(value))),
    series.map((one) => svg("polyline.curve", { points: points(one), ...runStroke(one.index) }, svg("title", one.name))),
    cursor,
  );
  return html("figure.card", html("figcaption", title), chart, readout);
}
