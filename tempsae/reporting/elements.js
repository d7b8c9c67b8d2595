// Building elements, and writing numbers and a model's text. No string is ever parsed as HTML.

const byId = (id) => document.getElementById(id);
const DATA = JSON.parse(byId("data").textContent);
const CIRCUIT = DATA.blocks?.length > 0;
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
const share = formatter({ style: "percent" });
const number = (value) => (value && Math.abs(value) < 1e-3 ? value.toExponential(1).replaceAll("-", "−") : brief(value));
/** A part of a whole. Gradients can make one larger than the whole, and then its size says nothing. */
const portion = (value) => (Math.abs(value) < 1.005 ? share(value) : value > 0 ? "over 100%" : "below −100%");
const millinats = (nats) => (nats == null ? NONE : number(1000 * nats));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const outOf = (count, total) => `${whole(count)} of ${whole(total)}`;
const interval = (low, high) => `${number(low)} to ${number(high)}`;
const sentence = (words) => words[0].toUpperCase() + words.slice(1).replace(/\.?$/, ".");

const INVISIBLE = /([\x00-\x1f\x7f-\x9f\xad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff])/;
const GLYPHS = { "\n": "↵", "\t": "⇥", "\r": "\\r" };

function glyph(character) {
  const point = character.charCodeAt(0);
  return GLYPHS[character] ?? (point < 256 ? "\\x" : "\\u") + point.toString(16).padStart(point < 256 ? 2 : 4, "0");
}

/** Text as it is. A character with no shape stays in it, so that copying is exact, and gets a sign to show it. */
function literal(text) {
  return text.split(INVISIBLE).map((part, index) => {
    if (index % 2 === 0) return part;
    return html(part === "\n" ? "span.control.newline" : "span.control", { "data-glyph": glyph(part) }, part);
  });
}

const SEGMENTER = Intl.Segmenter && new Intl.Segmenter();

/** Text with `spans`, a list of [element, start, end] in code points. A span grows to cover whole characters. */
function spanned(text, spans) {
  spans = spans.filter(([, from, to]) => from < to && from < text.length);
  if (!spans.length) return literal(text);
  const runs = [];
  let start = 0;
  for (const character of SEGMENTER && /[^\x00-\x7f]/.test(text) ? Array.from(SEGMENTER.segment(text), (one) => one.segment) : text) {
    const end = start + [...character].length;
    const names = spans.filter(([, from, to]) => from < end && start < to).map(([name]) => name);
    if (runs.at(-1)?.names.join() === names.join()) runs.at(-1).text += character;
    else runs.push({ names, text: character });
    start = end;
  }
  return runs.map((run) => run.names.reduce((inner, name) => html(name, inner), literal(run.text)));
}

/** `roles` is {class: [start, end]}. */
function passage(text, roles, others = []) {
  return html("p.passage", spanned(text, [...others, ...Object.entries(roles).map(([role, span]) => [`mark.${role}`, ...span])]));
}

/** Rows of [term, value, explanation]. */
function facts(rows) {
  const row = ([term, value, note]) => html("div", html("dt", term), html("dd", value, note && html("small", note)));
  return html("dl.facts", rows.filter(Boolean).map(row));
}

const part = (title, ...children) => html("section", html("h3", title), children);
const aside = (...children) => html("p.quiet", children);
const badge = (tone, text, title) => html(`span.badge.${tone}`, { title }, text);
const code = (text) => html("code", text);

/** A command to paste. The page does not know where any run is, so those words are marked, to be filled in. */
function command(text) {
  const parts = text.split(/((?<=^tempsae \w+ )RUNS?\b|(?<=--out )THIS_CIRCUIT)/);
  return html("code.command", parts.map((words, index) => (index % 2 ? html("var", words) : words)));
}
