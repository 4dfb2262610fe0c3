"use strict";
// Everything from the report reaches the page as a text node, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const results = data.results.map(([kind, name, backend, mode, precision, verdict, kernel, ratio, text, curves]) => (
  { kind, name, backend, mode, precision, verdict, kernel, ratio, text, curves, rank: data.severity.indexOf(verdict) }
));
const byId = (id) => document.getElementById(id);
const title = (result) => [result.name, result.backend && "on", result.backend, result.mode, result.precision].filter(Boolean).join(" ");
const worst = (some) => some.reduce((a, b) => (b.rank < a.rank ? b : a));

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// The grid. Only a page of its rows is drawn, so that it stays quick with any number of results.
const PAGE = 150;
const filters = byId("filters").elements;
const CHOICES = ["kind", "backend", "mode", "verdict"];

function drawGrid(limit) {
  const text = filters.text.value.trim().toLowerCase();
  const chosen = CHOICES.map((name) => [name, filters[name].value]).filter(([, value]) => value);
  const shown = results.filter((result) => chosen.every(([name, value]) => result[name] === value)
    && (result.name.toLowerCase().includes(text) || result.kernel.includes(text)));
  const groups = new Map();
  for (const result of shown) {
    const key = result.kind === "op" ? result.name : `${result.name} (${result.kind})`;
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(result);
  }
  const failing = (own) => Math.min(worst(own).rank, data.severity.indexOf("known"));
  const rows = [...groups].map(([name, own]) => ({ name, own, rank: failing(own) }));
  rows.sort((a, b) => a.rank - b.rank || (a.name < b.name ? -1 : 1));
  const present = new Set(shown.map((result) => result.precision));
  const columns = data.precisions.filter((precision) => present.has(precision));
  const head = element("tr", {}, ...["", ...columns].map((name) => element("th", {}, name)));
  const body = rows.slice(0, limit).map(({ name, own }) => element("tr", {}, element("th", {}, name),
    ...columns.map((precision) => cell(own.filter((result) => result.precision === precision)))));
  byId("grid").replaceChildren(element("thead", {}, head), element("tbody", {}, ...body));
  byId("count").textContent = `${shown.length} results in ${rows.length} rows`;
  Object.assign(byId("more"), { hidden: rows.length <= limit, onclick: () => drawGrid(limit + 4 * PAGE) });
}

function cell(own) {
  if (!own.length) return element("td");
  const onclick = () => byId("cell").replaceChildren(...own.slice(0, 200).map((result) => element("div", {},
    element("span", { className: `chip ${result.verdict}` }, result.verdict), ` ${title(result)}`,
    result.ratio === null ? "" : `; worst error ${result.ratio} of its budget`,
    result.text ? element("pre", {}, result.text) : "")));
  return element("td", {}, element("button", { className: worst(own).verdict, onclick }, worst(own).verdict));
}

for (const name of CHOICES) {
  filters[name].append(...[...new Set(results.map((result) => result[name]))].map((value) => new Option(value, value)));
}
Object.assign(byId("filters"), { oninput: () => drawGrid(PAGE), onsubmit: () => false });
drawGrid(PAGE);

function drawAccuracy(limit) {
  const words = byId("accuracy-filter").value.toLowerCase().split(" ");
  const rows = data.accuracy.filter((row) => words.every((word) => row.slice(0, 4).join(" ").toLowerCase().includes(word)));
  byId("ulps").replaceChildren(...rows.slice(0, limit).map((row) => element("tr", {}, ...row.map((text) => element("td", {}, text)))));
  Object.assign(byId("more-ulps"), { hidden: rows.length <= limit, onclick: () => drawAccuracy(Infinity) });
}

byId("accuracy").hidden = !data.accuracy.length;
byId("accuracy-filter").oninput = () => drawAccuracy(PAGE);
drawAccuracy(PAGE);

// Where in a tensor the errors lie: each pixel is the worst error of a block, as a share of its budget.
for (const canvas of document.querySelectorAll("canvas.errors")) {
  const grid = JSON.parse(canvas.dataset.grid);
  const pen = Object.assign(canvas, { width: grid[0].length, height: grid.length }).getContext("2d");
  grid.forEach((row, y) => row.forEach((share, x) => {
    pen.fillStyle = share <= 1 ? "#dcf2e2" : share <= 10 ? "#ef9a9a" : "#c62828";
    pen.fillRect(x, y, 1, 1);
  }));
}

// Loss curves. An honest band is often thinner than a line, so the difference has a chart of its own.
function plot(svg, heading, curves, { device, reference = [], low = [], high = [] }) {
  const [left, right, top, bottom] = [64, 550, 24, 236];
  const values = [device, reference, low, high].flat().filter((value) => value !== null);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const [first, last] = [curves.steps[0], curves.steps.at(-1)];
  const x = (step) => left + ((step - first) / (last - first || 1)) * (right - left);
  const y = (value) => bottom - ((value - least) / (most - least || 1)) * (bottom - top);
  const points = (line) => line.flatMap((value, i) => (value === null ? [] : [`${x(curves.steps[i])},${y(value)}`]));
  const add = (tag, attributes, text = "") => {
    const node = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.textContent = text;
  };
  svg.replaceChildren();
  add("text", { x: left, y: 13 }, heading);
  if (!values.length) return;
  for (const value of [least, (least + most) / 2, most]) {
    add("line", { class: "axis", x1: left, x2: right, y1: y(value), y2: y(value) });
    add("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, Math.abs(value) < 0.01 && value ? value.toExponential(1) : value.toPrecision(3));
  }
  add("text", { x: left, y: bottom + 17 }, `step ${first}`);
  add("text", { x: right, y: bottom + 17, "text-anchor": "end" }, last);
  add("polygon", { class: "band", points: [...points(low), ...points(high).reverse()].join(" ") });
  add("polyline", { class: "device", points: points(device).join(" ") });
  add("polyline", { class: "reference", points: points(reference).join(" ") });
  for (const [event, step] of [["reload", curves.reload], ["leaves", curves.left]].filter(([, step]) => step)) {
    add("line", { class: "reload", x1: x(step), x2: x(step), y1: top, y2: bottom });
    add("text", { x: x(step), y: bottom + 17, "text-anchor": "middle" }, `${event} at ${step}`);
  }
}

function drawRun({ curves }) {
  const gap = (line) => line.map((value, i) => (value === null || curves.reference[i] === null ? null : value - curves.reference[i]));
  plot(byId("loss"), curves.window > 1 ? `loss, in means of ${curves.window} points` : "loss", curves, curves);
  byId("gap").replaceChildren();
  if (curves.reference) plot(byId("gap"), "loss minus the reference's", curves,
    Object.fromEntries(["device", "reference", "low", "high"].map((name) => [name, gap(curves[name])])));
  const { paddle_rule: rule, timing } = curves;
  byId("run-facts").textContent = [
    rule && `Paddle's own rule for loss curves (atol=${rule.atol}) would ${rule.passed ? "pass" : "fail"} this run.`,
    timing?.samples_per_second && `${Math.round(timing.samples_per_second)} samples a second.`,
  ].filter(Boolean).join(" ");
}

const judged = results.filter((result) => result.curves).sort((a, b) => a.rank - b.rank);
const runs = [
  ...judged.map((result) => ({ ...result, heading: `${result.verdict}: ${title(result)}` })),
  ...data.watched.map((part) => ({ ...part, heading: `with no reference: ${part.name || "the watched run"}` })),
];
if (runs.length) {
  byId("training").hidden = false;
  byId("run").append(...runs.map((run, i) => new Option(run.heading, i)));
  byId("run").oninput = (event) => drawRun(runs[event.target.value]);
  drawRun(runs[0]);
}
