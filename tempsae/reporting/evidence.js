// What is known about an edge: as badges, as filters, and in words.

const STRONG_LIFT = 3;
const COMPARED = DATA.eval?.against.length ?? 0;

const edgeKey = (source, target, lag) => `${source}-${target}-${lag}`;
const EDGES = new Map(DATA.edges.map((edge) => [(edge.key = edgeKey(edge.source, edge.target, edge.lag)), edge]));

const isDelayed = (edge) => edge.kind === "delayed";
const isTwin = (edge) => edge.source !== edge.target && Math.abs(edge.overlap) >= DATA.same_feature;

const EVIDENCE = {
  any: ["Any evidence", () => true],
  pass: ["Passes steering", (edge) => edge.verdict === "pass"],
  fail: ["Fails steering", (edge) => edge.verdict === "fail"],
  beyond: ["Predicts beyond the token", (edge) => edge.beyond_token === true],
  token: ["Not shown beyond the token", (edge) => edge.beyond_token === false],
  lift: [`Lift surely ${STRONG_LIFT} or more`, (edge) => edge.lift_low >= STRONG_LIFT],
  recurs: ["Recurs in every other run", (edge) => COMPARED > 0 && edge.recurs === COMPARED],
  twin: ["Near-duplicate features", isTwin],
  selected: ["In the selection", (edge) => edge.rank != null],
  further: ["Outside the selection", (edge) => edge.rank == null],
};

function badges(edge) {
  const badge = (tone, text, title) => html(`span.badge.${tone}`, { title }, text);
  return [
    edge.verdict === "pass" && badge("good", "✓ passes", "Steering the source moved the target"),
    edge.verdict === "fail" && badge("bad", "✗ fails", "Steering the source did not significantly move the target"),
    edge.beyond_token && badge("plain", "beyond token", "It predicts even given the source's token"),
    edge.recurs != null && badge("plain", `${edge.recurs}/${COMPARED} runs`, "The other runs in which it recurs"),
    (!isDelayed(edge) || isTwin(edge)) &&
      badge(isTwin(edge) ? "warn" : "faint", `overlap ${edge.overlap.toFixed(2).replace("-", "−")}`, "Cosine of the decoder vectors"),
    edge.rank == null && badge("faint", "untested", "A longer lag from outside the selection"),
  ];
}

const interval = (low, high) => `${number(low)} to ${number(high)}`;

function steeringFact(edge) {
  if (!isDelayed(edge)) return ["Steering", "no verdict", "At one token, it would only measure the vectors' overlap."];
  if (!edge.verdict) return DATA.site && ["Steering", "not tested", edge.rank != null && (lacking("intervene") ?? raiseTop("intervene"))];
  const p = edge.p_value < 0.001 ? "p < 0.001" : `p = ${brief(edge.p_value)}`;
  return [
    "Steering",
    [html(edge.verdict === "pass" ? "b.good" : "b.bad", edge.verdict === "pass" ? "passes" : "fails"), `, ${p}`],
    `The target moved by ${number(edge.effect)} (${interval(edge.effect_low, edge.effect_high)}) against random ` +
      `features, corrected for ${counted(DATA.intervene.tested, "test")}.`,
  ];
}

const raiseTop = (step) => ["Run ", command(`tempsae ${step}`), " with a larger ", command("--top"), "."];

function evidenceFacts(edge) {
  const documents = edge.documents != null && ` in ${counted(edge.documents, "document")}`;
  return facts([
    ["Strength", [fixed(edge.strength), html("span.quiet", ` from a weight of ${number(edge.weight)}`)]],
    edge.lift != null && [
      "Lift",
      [`${brief(edge.lift)}×`, edge.lift_low != null && html("span.quiet", ` 95%: ${interval(edge.lift_low, edge.lift_high)}`)],
    ],
    edge.support != null && ["Support", [counted(edge.support, "time"), documents, html("span.quiet", ", held out")]],
    edge.beyond_token != null && [
      "Beyond token",
      [edge.beyond_token ? "yes" : "not shown", html("span.quiet", `, partial correlation ${fixed(edge.partial_correlation)}`)],
    ],
    edge.recurs != null && ["Recurs", `in ${edge.recurs} of ${counted(COMPARED, "other run")}`],
    ["Vector overlap", fixed(edge.overlap), isTwin(edge) && "The two features are near-duplicates."],
    steeringFact(edge),
  ]);
}
