// The table of a view. Names come from strangers' files, so they enter the page only as text nodes.
const ROWS_A_PAGE = 200;
const LONGEST_NAME = 120;
const INDEX = /^[0-9]{1,9}$/;
const collator = new Intl.Collator("en", { numeric: true });

function start() {
  for (const host of document.querySelectorAll(".shardax-view[data-content]:not([data-taken])")) {
    host.dataset.taken = "";
    decoded(host.dataset.content).then((content) => show(host, content));
  }
}

async function decoded(data) {
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  const content = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  for (const column of content.columns) {
    column.cells = column.cells.map((cell) => decodedCell(column, cell));
  }
  return content;
}

function decodedCell(column, cell) {
  if (column.texts) return column.texts[cell];
  return cell === null ? null : Number(cell);
}

function element(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "rect", "text", "title"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

function written(value, unit) {
  if (value === null || unit === "text") return value ?? "";
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  if (unit === "count") return value.toLocaleString("en");
  if (unit === "share") return value ? `${Number((100 * value).toPrecision(3))}%` : "0";
  if (unit === "bytes") {
    const power = Math.min(Math.floor(Math.log10(value || 1) / 3), 4);
    return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
  }
  const isPlain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5);
  return isPlain ? String(Number(value.toPrecision(3))) : value.toExponential(2);
}

// Returns what a group of rows shows in a column.
function folded(column, rows) {
  const values = rows.map((row) => column.cells[row]).filter((value) => value !== null);
  if (values.length < 2) return values[0] ?? null;
  if (column.fold === "same") return values.every((value) => value === values[0]) ? values[0] : "various";
  if (column.fold === "max") return values.reduce((a, b) => Math.max(a, b));
  if (column.fold === "min") return values.reduce((a, b) => Math.min(a, b));
  if (column.fold === "norm") return values.reduce((a, b) => Math.hypot(a, b));
  return values.reduce((a, b) => a + b) / (column.fold === "mean" ? values.length : 1);
}

function groupedBy(rows, keyOf) {
  const groups = new Map();
  for (const row of rows) {
    const key = keyOf(row);
    if (groups.has(key)) groups.get(key).push(row);
    else groups.set(key, [row]);
  }
  return groups;
}

// Names of one kind differ only in their indices.
function kindsOf(view, rows) {
  return [...groupedBy(rows, (row) => view.kinds[row]).values()].map((own) => groupOf(view, own));
}

// Returns the rows as one line of the table. It unfolds along the first index in which they differ.
function groupOf(view, rows) {
  const steps = view.steps[rows[0]];
  const varies = steps.map((step, at) => rows.some((row) => view.steps[row][at] !== step));
  const name = steps.map((step, at) => (varies[at] ? "*" : step)).join(".");
  return { name, rows, index: varies.indexOf(true) };
}

function membersOf(view, group) {
  return [...groupedBy(group.rows, (row) => view.steps[row][group.index]).values()].map((own) => groupOf(view, own));
}

function sorted(view, groups) {
  const { column, direction } = view.order;
  const keyed = groups.map((group) => [column ? folded(column, group.rows) : group.name, group]);
  const isText = !column || column.unit === "text";
  const compare = isText ? compareTexts : compareNumbers;
  keyed.sort(([a], [b]) => direction * compare(a, b));
  return keyed.map(([, group]) => group);
}

function compareTexts(a, b) {
  return collator.compare(a ?? "", b ?? "");
}

// An empty cell is below every number, and a NaN above.
function compareNumbers(a, b) {
  const rank = (value) => {
    if (value === null) return -Infinity;
    return Number.isNaN(value) ? Infinity : value;
  };
  return rank(a) - rank(b) || 0;
}

// Every word of the filter must occur in the name, and * stands for anything.
function matching(view, filter) {
  const words = filter.toLowerCase().split(/\s+/).map((word) => word.split("*"));
  const matches = (row) => words.every((pieces) => occursInOrder(view.names[row].toLowerCase(), pieces));
  return [...view.names.keys()].filter(matches);
}

function occursInOrder(name, pieces) {
  let from = 0;
  for (const piece of pieces) {
    const found = name.indexOf(piece, from);
    if (found < 0) return false;
    from = found + piece.length;
  }
  return true;
}

function linesOf(view, groups, depth, key) {
  const shown = view.pages.get(key) ?? ROWS_A_PAGE;
  const lines = sorted(view, groups).slice(0, shown).flatMap((group) => linesOfGroup(view, group, depth));
  if (groups.length > shown) {
    const more = () => {
      view.pages.set(key, shown + 4 * ROWS_A_PAGE);
      drawTable(view);
    };
    lines.push(wideLine(view, depth, element("button", { class: "note", click: more }, `... ${groups.length - shown} more`)));
  }
  return lines;
}

function linesOfGroup(view, group, depth) {
  const detail = group.rows.length === 1 ? view.details[group.rows[0]] : undefined;
  const unfolds = group.index >= 0 || detail !== undefined;
  const isOpen = unfolds && view.open.has(group.name);
  const toggle = () => {
    if (!view.open.delete(group.name)) view.open.add(group.name);
    drawTable(view, group.name);
  };
  const name = group.name.length > LONGEST_NAME ? `${group.name.slice(0, LONGEST_NAME)}...` : group.name;
  const label = unfolds
    ? element("button", { click: toggle, "aria-expanded": isOpen, "data-key": group.name }, isOpen ? "\u25be " : "\u25b8 ", name)
    : `\u00a0\u00a0${name}`;
  const cells = view.columns.map((column) => {
    const value = folded(column, group.rows);
    const classes = `${column.unit === "text" ? "" : "figures"} ${isAlarming(column, value) ? "alarm" : ""}`;
    return element("td", { class: classes }, written(value, column.unit));
  });
  const first = element("td", { style: `padding-left:${2 * depth}ch`, class: hasAlarm(view, group.rows) ? "alarm" : "" }, label);
  const count = element("td", { class: "figures" }, group.rows.length > 1 ? written(group.rows.length, "count") : "");
  const line = element("tr", {}, first, count, ...cells);
  if (!isOpen) return [line];
  if (detail) return [line, wideLine(view, depth + 1, ...detailOf(detail))];
  return [line, ...linesOf(view, membersOf(view, group), depth + 1, group.name)];
}

function hasAlarm(view, rows) {
  return view.columns.some((column) => rows.some((row) => isAlarming(column, column.cells[row])));
}

function isAlarming(column, value) {
  return column.alarm && value !== null && value !== column.calm;
}

function wideLine(view, depth, ...children) {
  const attributes = { colspan: view.columns.length + 2, style: `padding-left:${2 * depth + 2}ch` };
  return element("tr", {}, element("td", attributes, ...children));
}

function detailOf({ histogram, channels }) {
  const lines = channels.map((axis, at) => {
    const peaks = axis.map(([index, peak]) => `${index} (${written(Number(peak), "number")})`);
    return element("div", { class: "note" }, `Largest channels of axis ${at}: ${peaks.join(", ")}`);
  });
  return histogram.length ? [histogramOf(histogram), ...lines] : lines;
}

// The heights are logarithmic, so that a single outlier shows.
function histogramOf(bins) {
  const lowest = bins[0][0];
  const highest = bins.at(-1)[0] + 1;
  const width = Math.min(18, 480 / (highest - lowest));
  const tallest = Math.log(1 + Math.max(...bins.map(([, count]) => count)));
  const bars = bins.map(([exponent, count]) => {
    const height = (44 * Math.log(1 + count)) / tallest;
    const tip = element("title", {}, `${written(count, "count")} from ${written(2 ** exponent, "number")}`);
    return element("rect", { x: (exponent - lowest) * width, y: 48 - height, width: width - 1, height, fill: "#4c9be8" }, tip);
  });
  const range = `Magnitudes from ${written(2 ** lowest, "number")} to ${written(2 ** highest, "number")}, by powers of two`;
  return element("svg", { width: 560, height: 66 }, ...bars, element("text", { y: 62, fill: "currentColor" }, range));
}

function headerOf(view, name, column) {
  const isChosen = view.order.column === column;
  const isText = !column || column.unit === "text";
  const sort = () => {
    const firstDirection = isText ? 1 : -1;
    view.order = { column, direction: isChosen ? -view.order.direction : firstDirection };
    drawTable(view, `sort ${name}`);
  };
  let arrow = "";
  if (isChosen) arrow = view.order.direction > 0 ? " \u2191" : " \u2193";
  const button = element("button", { click: sort, "data-key": `sort ${name}` }, name + arrow);
  return element("th", { class: isText ? "" : "figures" }, button);
}

function drawTable(view, focused) {
  const headers = view.columns.map((column) => headerOf(view, column.name, column));
  const head = element("tr", {}, headerOf(view, "name", null), headerOf(view, "count", view.counts), ...headers);
  const body = element("tbody", {}, ...linesOf(view, view.groups, 0, null));
  view.table.replaceChildren(element("thead", {}, head), body);
  [...view.table.querySelectorAll("button")].find((button) => button.dataset.key === (focused ?? null))?.focus();
}

function filter(view, rows, text) {
  view.input.value = text;
  view.groups = kindsOf(view, rows);
  view.status.textContent = `${written(rows.length, "count")} of ${written(view.names.length, "count")}`;
  if (view.groups.length === 1 && text) view.open.add(view.groups[0].name);
  drawTable(view);
}

function show(host, content) {
  const view = { ...content, open: new Set(), pages: new Map(), order: { column: null, direction: 1 } };
  view.steps = view.names.map((name) => name.split("."));
  view.kinds = view.steps.map((steps) => steps.map((step) => (INDEX.test(step) ? "\n" : step)).join("."));
  view.counts = { unit: "count", fold: "sum", cells: view.names.map(() => 1) };
  view.table = element("table");
  view.status = element("span", { class: "note" });
  const typed = () => filter(view, matching(view, view.input.value), view.input.value);
  view.input = element("input", { type: "search", placeholder: "Filter, as in: layers.3 mlp", "aria-label": "Filter", input: typed });
  filter(view, [...view.names.keys()], "");
  host.replaceChildren(
    element("style", {}, STYLE),
    element("div", { class: "title" }, view.title),
    ...view.notes.map((note) => element("div", { class: "note" }, note)),
    ...layerPicture(view),
    element("div", {}, view.input, view.status),
    element("div", { class: "scroll" }, view.table),
  );
  host.classList.add("live");
}
