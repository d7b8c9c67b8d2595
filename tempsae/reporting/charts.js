// Bars of weight by lag, and lines of training curves.

function gridLines(values, y, left, right, format = number) {
  return values.map((value) => [
    svg("line.grid", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    svg("text.end", { x: left - 6, y: y(value) + 4 }, format(value)),
  ]);
}

/** The lags that the edge's evidence covers are darker. */
function lagChart(edge) {
  const weights = edge.by_lag;
  if (!weights.some(Boolean)) return aside("The run gives this pair no weight at any lag.");
  const [width, height, left] = [400, 104, 48];
  const y = vendor.scaleLinear([Math.min(0, ...weights), Math.max(0, ...weights)], [height - 20, 8]);
  const x = vendor.scaleBand(weights.keys(), [left, width]).padding(weights.length > 8 ? 0.25 : 0.6);
  const bar = (weight, lag) => {
    const box = { x: x(lag), width: x.bandwidth(), y: y(Math.max(weight, 0)), height: Math.max(1, Math.abs(y(weight) - y(0))) };
    const tone = (lag ? ".delayed" : ".instantaneous") + (edge.lag_low <= lag && lag <= edge.lag_high ? ".own" : "");
    return weight !== 0 && svg(`rect.bar${tone}`, box, svg("title", `Lag ${lag}: ${number(weight)}`));
  };
  const lags = vendor.scaleLinear([0, weights.length - 1], [0, 1]).ticks(10).filter(Number.isInteger);
  const spoken = weights.flatMap((weight, lag) => (weight ? [`lag ${lag}: ${number(weight)}`] : [])).join(", ");
  return svg(
    "svg.chart",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `Weight by lag. ${spoken}` },
    gridLines(y.ticks(3), y, left, width),
    weights.map(bar),
    lags.map((lag) => svg("text", { x: x(lag) + x.bandwidth() / 2, y: height - 4 }, lag || (CIRCUIT ? "0" : "M"))),
  );
}

/** Runs differ in colour and then, once the colours run out, in dashes. */
function runStroke(index) {
  return { stroke: `var(--run-${index % 6})`, "stroke-dasharray": ["none", "6 3", "2 3"][Math.floor(index / 6) % 3] };
}

/** `series` is a list of {index, name, x, y}. Pointing at the chart reads off each line's value. */
function lineChart(title, series, logarithmic) {
  const [width, height, left, right] = [400, 210, 58, 382];
  const drawable = (value) => !logarithmic || value > 0;
  const all = series.flatMap((one) => one.y);
  const drawn = all.filter(drawable);
  const domain = drawn.length ? [Math.min(...drawn), Math.max(...drawn)] : [1, 1];
  const y = (logarithmic ? vendor.scaleLog : vendor.scaleLinear)(domain, [height - 24, 10]);
  const labelled = y.tickFormat(4);
  const levels = y.ticks(4).filter((value) => drawn.length && labelled(value));
  const last = Math.max(...series.map((one) => one.x.at(-1)));
  const x = vendor.scaleLinear([0, last], [left, right]).clamp(true);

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
    read(x.invert(((event.clientX - box.left) / box.width) * width));
  }
  read(Infinity);

  const line = (one) => vendor.line((_, index) => x(one.x[index]), y).defined(drawable).digits(1)(one.y);
  const chart = svg(
    "svg.chart",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title, onpointermove, onpointerleave: () => read(Infinity) },
    gridLines(levels, y, left, right),
    x.ticks(5).map((value) => svg("text", { x: x(value), y: height - 6 }, compact(value))),
    series.map((one) => svg("path.curve", { d: line(one), ...runStroke(one.index) }, svg("title", one.name))),
    cursor,
  );
  const omitted = drawn.length < all.length && html("p.readout", `Left out: ${counted(all.length - drawn.length, "point")} at zero, which a logarithmic axis cannot show.`);
  return html("figure.card", html("figcaption", title), chart, readout, omitted);
}
