// Building elements, and writing numbers and a model's text. No string is ever parsed as HTML.

const byId = (id) => document.getElementById(id);
const DATA = JSON.parse(byId("data").textContent);
const NONE = "–";

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const fill = (element, ...children) => element.replaceChildren(...present(children));

function build(element, classes, children) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

/** html("p.quiet", {title: "optional attributes"}, ...children). Children that are null or false are skipped. */
function html(name, ...children) {
  const [tag, ...classes] = name.split(".");
  return build(document.createElement(tag), classes, children);
}

function svg(name, ...children) {
  const [tag, ...classes] = name.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

function formatter(options) {
  const format = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? NONE : format.format(value).replace("-", "−"));
}
const whole = formatter({ maximumFractionDigits: 0 });
const fixed = formatter({ minimumFractionDigits: 3, maximumFractionDigits: 3 });
const brief = formatter({ maximumSignificantDigits: 3 });
const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
const percent = formatter({ style: "percent", minimumFractionDigits: 1, maximumFractionDigits: 1 });
const number = (value) => (value && Math.abs(value) < 1e-3 ? value.toExponential(1).replaceAll("-", "−") : brief(value));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

const INVISIBLE = /([\x00-\x1f\x7f-\x9f\xad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff])/;
const GLYPHS = { "\n": "↵", "\t": "⇥", "\r": "\\r" };

function glyph(character) {
  const code = character.charCodeAt(0);
  return GLYPHS[character] ?? (code < 256 ? "\\x" : "\\u") + code.toString(16).padStart(code < 256 ? 2 : 4, "0");
}

/** Text as it is. A character with no shape stays in it, so that copying is exact, and gets a sign to show it. */
function literal(text) {
  return text.split(INVISIBLE).map((part, index) => {
    if (index % 2 === 0) return part;
    return html(part === "\n" ? "span.control.newline" : "span.control", { "data-glyph": glyph(part) }, part);
  });
}

/** Text with `spans`, {class: [start, end]} in code points, marked. A mark grows to cover whole characters. */
function passage(text, spans) {
  const characters = Intl.Segmenter ? Array.from(new Intl.Segmenter().segment(text), (one) => one.segment) : [...text];
  const runs = [];
  let start = 0;
  for (const character of characters) {
    const end = start + [...character].length;
    const roles = Object.keys(spans).filter((role) => spans[role][0] < end && start < spans[role][1]).join(".");
    if (runs.at(-1)?.roles === roles) runs.at(-1).text += character;
    else runs.push({ roles, text: character });
    start = end;
  }
  return html("p.passage", runs.map((run) => (run.roles ? html(`mark.${run.roles}`, literal(run.text)) : literal(run.text))));
}

const labelOf = (id) => DATA.features[id].label;
const plainName = (id) => labelOf(id) ?? `#${id}`;

/** A feature's label and id. In an automatic label, the commonest token leads and the others recede. */
function featureName(id) {
  const label = labelOf(id);
  if (label == null) return html("span.name", html("bdi", `#${id}`));
  const [first, ...others] = label.split(" | ");
  const rest = others.length > 0 && html("span.quiet", literal(` | ${others.join(" | ")}`));
  return html("span.name", { title: label }, html("bdi", literal(first), rest), " ", html("span.id", `#${id}`));
}

/** Rows of [term, value, explanation]. */
function facts(rows) {
  const row = ([term, value, note]) => html("div", html("dt", term), html("dd", value, note && html("small", note)));
  return html("dl.facts", rows.filter(Boolean).map(row));
}

const command = (text) => html("code", text);

/** A sentence that names the command for a missing result, or null if the step's result is not missing. */
function lacking(step) {
  const gap = DATA.missing.find((one) => one.step === step);
  if (!gap) return null;
  if (step === "train") return ["Training is unfinished. Run the same ", command("tempsae train"), " again to resume it."];
  const cause = gap.state === "outdated" ? `The ${gap.what} are outdated, so they are not shown` : `No ${gap.what} yet`;
  return [`${cause}: run `, command(gap.command), "."];
}
