// Selection, search, zoom and the side panel. All text goes in as text nodes, never as markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const cards = data.cards;
const before = cards.slice(0, data.firstAfter);
const after = cards.slice(data.firstAfter);
const details = document.getElementById("details");
const search = document.getElementById("search");
const fold = document.getElementById("fold");
const canvases = [...document.querySelectorAll(".canvas")];
const SMALLEST_READABLE_SCALE = 0.6;
const MOST_ROWS = 8;
const MOST_LETTERS = 33;
let selected = null;

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const secondsOf = (some) => sum(some.map((card) => card.seconds));
const computing = (some) => some.filter((card) => !["input", "output"].includes(card.role));
const share = (seconds) => `${((100 * seconds) / data.seconds).toFixed(1)}%`;
const colourOf = (card) => (card.role === "torch" ? "torch" : card.colour);

cards.forEach((card, id) => {
  Object.assign(card, { id, seconds: sum(card.steps.map((step) => step.seconds)), replaced: [] });
});
for (const card of before) cards[card.became]?.replaced.push(card);

function duration(seconds) {
  const [size, unit] = seconds >= 0.9995 ? [1, "s"] : seconds >= 9.995e-4 ? [1e-3, "ms"] : [1e-6, "µs"];
  return `${Number((seconds / size).toPrecision(3))} ${unit}`;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return groups;
}

function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  element.className = classes;
  element.append(...children.flat().filter(Boolean));
  return element;
}

function button(classes, action, ...children) {
  const element = make("button", classes, ...children);
  element.addEventListener("click", action);
  return element;
}

// The side panel.

const part = (title, rows) => (rows.length ? [make("h4", "", title), ...rows] : []);
const row = (left, right, classes = "") =>
  make("div", `row ${classes}`, make("span", "", left), make("span", "", right));
const fact = (name, value) => (value ? [row(name, value, "fact")] : []);
const link = (card, note, name = card.name || card.op) =>
  button("row", () => select(card), make("span", `swatch ${colourOf(card)}`, name), make("span", "", note));
const reason = (classes, card, source, text) =>
  button(`reason ${classes}`, () => select(card), make("small", "", source), text);
const tail = (path) => (path.length > MOST_LETTERS ? `…${path.slice(1 - MOST_LETTERS)}` : path);
const andOthers = (name, count) => (count > 1 ? `${name} and ${count - 1} more` : name);

function showOverview() {
  const slowest = after.filter((card) => card.seconds).sort((a, b) => b.seconds - a.seconds);
  const inTorch = groupBy(after.filter((card) => card.whyTorch), (card) => card.whyTorch);
  const refusals = after.flatMap((card) => card.declined.map((entry) => ({ card, ...entry })));
  const declined = groupBy(refusals, (x) => `${x.pattern} ${x.reason.replace(/_\d+/g, "")}`);
  details.replaceChildren(
    make("h3", "", "Overview"),
    make("p", "faint", "Click a node for its kernels, what it replaced, and its reasons."),
    ...part("This run", data.facts.flatMap(([name, value]) => fact(name, value))),
    ...part("Slowest nodes", slowest.slice(0, MOST_ROWS).map((card) =>
      link(card, duration(card.seconds), tail(card.module || card.name)))),
    ...part("Runs in torch", [...inTorch].map(([why, some]) =>
      reason("torch", some[0], andOthers(some[0].name, some.length), why))),
    ...part("Declined", [...declined.values()].map(([first, ...rest]) =>
      reason("", first.card, `${first.pattern}: ${andOthers(first.node, rest.length + 1)}`, first.reason))),
    ...part("Notes", data.notes.map((note) => make("p", "", note))),
  );
}

function showCard(card, alike) {
  const isAfter = card.id >= data.firstAfter;
  const became = cards[card.became];
  const kernels = card.steps.map((step) => row(step.kernel, duration(step.seconds)));
  if (isAfter && data.seconds && !kernels.length && computing([card]).length) {
    kernels.push(make("p", "faint", card.role === "view"
      ? "None: it changes how memory is read, and moves nothing."
      : "None of its own: its work is part of another node's step, or is done once for each shape."));
  }
  const whyTorch = card.whyTorch || became?.whyTorch;
  details.replaceChildren(
    button("back", () => select(null), "← Overview"),
    make("h3", `swatch ${colourOf(card)}`, card.name || card.op),
    make("p", "faint", card.module),
    ...(alike.length > 1 ? [chooser(card, alike)] : []),
    ...part("Node", [
      ...fact("Op", card.op),
      ...fact("Pattern", card.pattern),
      ...fact("Precision", card.precision),
      ...fact("Shape", card.shape),
      ...fact("In this run", data.seconds && /[a-z]/.test(card.shape) && card.sized),
      ...fact("Time", card.seconds && `${duration(card.seconds)}, ${share(card.seconds)}`),
      ...fact(`All ${alike.length} in this box`, alike.length > 1 && secondsOf(alike) &&
        `${duration(secondsOf(alike))}, ${share(secondsOf(alike))}`),
    ]),
    ...part("Runs in torch", whyTorch ? [reason("torch", card, card.op, whyTorch)] : []),
    ...part("Declined", card.declined.map((x) => reason("", card, `${x.pattern}: ${x.node}`, x.reason))),
    ...part("Kernels", kernels),
    ...part(became?.pattern ? "Fused into" : "Not fused",
      became && computing([card]).length ? [link(became, became.seconds && duration(became.seconds))] : []),
    ...part("Replaces", card.pattern ? card.replaced.map((x) => link(x, x.sized)) : []),
    ...part("Reads", card.sources.map((id) => link(cards[id], cards[id].sized))),
    ...part("Weights", card.weights.map(([name, type]) =>
      row(name.startsWith(`${card.module}.`) ? name.slice(card.module.length) : name, type))),
    ...part("Attributes", card.attrs.map(([name, value]) => row(name, value))),
  );
}

// A folded box stands for several nodes.
function chooser(card, alike) {
  const menu = make("select", "", alike.map((x, index) => {
    const label = `${index + 1} of ${alike.length}: ${x.module || x.name}`;
    return new Option(label, x.id, false, x === card);
  }));
  menu.ariaLabel = "The nodes in this box";
  menu.addEventListener("change", () => {
    select(cards[menu.value]);
    details.querySelector("select").focus();
  });
  return menu;
}

// The drawings.

const shown = (selector, within = document) => [...within.querySelectorAll(`.canvas > :not([hidden]) ${selector}`)];
const cardsOf = (node) => node.dataset.cards.split(" ").map((id) => cards[id]);

function select(card, clicked = null) {
  selected = card;
  const whole = card && (cards[card.became] ?? card);
  const related = new Set(card ? [whole, ...whole.replaced] : []);
  let alike = [];
  for (const node of shown(".node")) {
    const inside = cardsOf(node);
    if (inside.includes(card)) alike = inside;
    node.classList.toggle("selected", inside.includes(card));
    node.classList.toggle("related", inside.some((x) => related.has(x)));
  }
  for (const edge of shown(".edge")) {
    const touches = edge.dataset.ends.split(" ").includes(String(alike[0]?.id));
    edge.classList.toggle("related", touches);
    // Edges share their way, so a marked one must lie on top.
    if (touches) edge.parentNode.querySelector(".caption, .node").before(edge);
  }
  for (const canvas of canvases.filter((x) => !x.contains(clicked))) {
    reveal(canvas, shown(".node.selected", canvas)[0] ?? shown(".node.related", canvas)[0]);
  }
  if (card) showCard(card, alike);
  else showOverview();
  details.scrollTop = 0;
}

function reveal(canvas, node) {
  if (!node) return;
  const [inner, outer] = [node.getBoundingClientRect(), canvas.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom || inner.left < outer.left || inner.right > outer.right) {
    node.scrollIntoView({ block: "center", inline: "center" });
  }
}

function find() {
  const query = search.value.trim().toLowerCase();
  const matches = (card) => [card.name, card.op, card.module, card.precision, card.role === "torch" ? "torch" : ""]
    .some((text) => text.toLowerCase().includes(query));
  for (const node of shown(".node")) node.classList.toggle("dimmed", !cardsOf(node).some(matches));
  return query ? [...after, ...before].filter(matches) : [];
}

// Keeps the point at (x, y) of the canvas where it is.
function zoom(canvas, scale, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  const [svg] = shown("svg", canvas);
  const { width, height } = svg.viewBox.baseVal;
  const change = (scale = Math.min(Math.max(scale, 0.02), 3)) / scaleOf(canvas);
  const [left, top] = [(canvas.scrollLeft + x) * change - x, (canvas.scrollTop + y) * change - y];
  svg.setAttribute("width", width * scale);
  svg.setAttribute("height", height * scale);
  canvas.scrollTo(left, top);
}

function scaleOf(canvas) {
  const [svg] = shown("svg", canvas);
  return svg.width.baseVal.value / svg.viewBox.baseVal.width;
}

function fit(canvas, whole) {
  const { width, height } = shown("svg", canvas)[0].viewBox.baseVal;
  const across = Math.min(1, canvas.clientWidth / width);
  zoom(canvas, whole ? Math.min(across, canvas.clientHeight / height) : Math.max(across, SMALLEST_READABLE_SCALE));
  canvas.scrollTo((canvas.scrollWidth - canvas.clientWidth) / 2, 0);
}

function wire(canvas) {
  let dragged = 0;
  const choose = (event) => {
    const node = event.target.closest(".node");
    select(node && cardsOf(node)[0], canvas);
  };
  canvas.addEventListener("pointerdown", () => (dragged = 0));
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons !== 1 || event.pointerType !== "mouse") return;
    dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    canvas.scrollBy(-event.movementX, -event.movementY);
  });
  canvas.addEventListener("click", (event) => dragged < 5 && choose(event));
  canvas.addEventListener("keydown", (event) => event.key === "Enter" && choose(event));
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { left, top } = canvas.getBoundingClientRect();
    zoom(canvas, scaleOf(canvas) * Math.exp(-event.deltaY / 400), event.clientX - left, event.clientY - top);
  }, { passive: false });

  const control = (label, title, action) => Object.assign(button("", action, label), { title, ariaLabel: title });
  canvas.parentNode.querySelector(".zoom").append(
    control("−", "Zoom out", () => zoom(canvas, scaleOf(canvas) / 1.25)),
    control("+", "Zoom in", () => zoom(canvas, scaleOf(canvas) * 1.25)),
    control("Fit", "Show the whole graph", () => fit(canvas, true)),
  );
}

function redraw() {
  for (const view of document.querySelectorAll(".canvas > div")) {
    view.hidden = view.classList.contains("folded") !== fold.checked;
  }
  for (const canvas of canvases) fit(canvas, false);
  find();
  select(selected);
}

// The header.

function showHeader() {
  const nodes = computing(after);
  const figures = [
    ["Nodes", `${computing(before).length} → ${nodes.length}`],
    ["Fused", String(nodes.filter((card) => card.pattern).length)],
    ["In torch", String(nodes.filter((card) => card.whyTorch).length)],
    ["All steps", data.seconds && duration(data.seconds)],
    ["Backend", data.backends.join(", ")],
  ];
  document.getElementById("figures").append(...figures.filter(([, value]) => value).map(
    ([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value))));

  const kindOf = (card) => (card.whyTorch ? "in torch" : card.pattern ? card.title
    : card.role === "view" ? "views and casts" : "not fused");
  const kinds = [...groupBy(nodes, kindOf)].sort(([, a], [, b]) => secondsOf(b) - secondsOf(a));
  const bar = kinds.filter(([, some]) => secondsOf(some)).map(([title, some]) => {
    const piece = Object.assign(make("span", colourOf(some[0])), { title });
    piece.style.flex = (100 * secondsOf(some)) / data.seconds;
    return piece;
  });
  const legend = kinds.map(([name, some]) =>
    make("span", `swatch ${colourOf(some[0])}`, `${name} `,
      make("span", "faint", `×${some.length}`, secondsOf(some) && `, ${share(secondsOf(some))}`)));
  if (nodes.some((card) => card.declined.length)) legend.push(make("span", "swatch warn", "a pattern declined"));
  document.getElementById("shares").append(...(bar.length ? [make("div", "bar", bar)] : []), make("div", "legend", legend));
}

canvases.forEach(wire);
fold.addEventListener("change", redraw);
search.addEventListener("input", find);
search.addEventListener("keydown", (event) => {
  const found = event.key === "Enter" ? find() : [];
  if (found.length) select(found[(found.indexOf(selected) + 1) % found.length]);
});
document.addEventListener("keydown", (event) => event.key === "Escape" && select(null));
showHeader();
redraw();
