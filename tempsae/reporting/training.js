// The sheet of training curves.

const hiddenRuns = new Set();

function runsTable(redraw) {
  const row = (run, index) => {
    const onchange = (event) => redraw(event.target.checked ? hiddenRuns.delete(index) : hiddenRuns.add(index));
    const logged = Boolean(run.curves.tokens);
    const swatch = svg("svg", { width: 26, height: 8 }, svg("path", { d: "M0,4 h26", "stroke-width": 3, ...runStroke(index) }));
    return html(
      "tr",
      html("td", html("label", html("input", { type: "checkbox", checked: logged && !hiddenRuns.has(index), disabled: !logged, onchange }), swatch, run.name)),
      html("td.quiet", run.differs.map((name) => `${name} ${setting(run.settings[name])}`).join(", ")),
      html("td", !run.finished && html("span.badge.warn", "unfinished"), !logged && html("span.badge.faint", "no training log")),
      html("td.quiet", run.quality?.explained_variance != null && `${percent(run.quality.explained_variance)} variance explained`),
    );
  };
  return html("table.runs", html("tbody", DATA.runs.map(row)));
}

const setting = (value) => (typeof value === "number" && !Number.isInteger(value) ? number(value) : String(value));

function trainingSheet() {
  const charts = html("div.cards.curves");
  const logarithmic = html("input", { id: "log", type: "checkbox", checked: Boolean(place.log), onchange: () => go({ log: logarithmic.checked ? "1" : "" }) });
  function redraw() {
    const runs = DATA.runs.map((run, index) => ({ ...run, index })).filter((run) => !hiddenRuns.has(run.index));
    const chart = ([key, title]) => {
      const series = runs.filter((run) => run.curves[key]).map(({ index, name, curves }) => ({ index, name, x: curves.tokens, y: curves[key] }));
      return series.length > 0 && lineChart(title, series, logarithmic.checked);
    };
    fill(charts, Object.entries(DATA.curves).map(chart));
  }
  redraw();
  const note = charts.children.length
    ? html("p.legend.quiet", "Stage 1, against tokens seen. The loss's terms are shown before their weights.", html("label", logarithmic, "Logarithmic"))
    : aside("No training log: a pretrained dictionary and the ICA solver take no gradient steps, and a new run has yet to log one.");
  const settings = Object.entries(DATA.runs[0].settings).map(([name, value]) => [name, setting(value)]);
  return [card("Runs", runsTable(redraw), note), charts, html("div.settings", card(`Settings of ${DATA.runs[0].name}`, facts(settings)))];
}
