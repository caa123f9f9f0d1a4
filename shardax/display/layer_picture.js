// The picture of layer against kind of weight. A cell shows the worst of its tensors, and a click finds them.
const MOST_KINDS = 64;
const MOST_COLUMNS = 128;
const LABEL_LENGTH = 52;
const CELL_HEIGHT = 15;
const RATIO_RANGE = 16;
const DECADES = 3;

function layerPicture(view) {
  const columns = view.columns.filter((column) => column.picture);
  if (!columns.length || view.names.length < 2) return [];
  const all = sorted(view, view.groups);
  const faulty = all.filter((kind) => hasAlarm(view, kind.rows));
  const layered = all.filter((kind) => kind.index >= 0);
  const byPriority = [...new Set([...faulty, ...layered, ...all])];
  const chosen = new Set(byPriority.slice(0, MOST_KINDS));
  const kinds = all.filter((kind) => chosen.has(kind));
  const holder = element("div", { class: "scroll", style: "max-height:none" });
  const legend = element("span", { class: "note" });
  const draw = () => {
    const column = columns[choice.selectedIndex];
    holder.replaceChildren(gridOf(view, kinds, column));
    const colours = column.picture === "ratio"
      ? "Orange is above its kind's median and blue below."
      : "The stronger the orange, the larger. Grey is zero.";
    const some = kinds.length < all.length ? ` ${kinds.length} of ${all.length} kinds are shown.` : "";
    legend.textContent = `by layer. ${colours}${faulty.length ? " Red is a NaN or an infinity." : ""}${some}`;
  };
  const options = columns.map((column) => element("option", {}, column.name));
  const choice = element("select", { "aria-label": "What the picture shows", change: draw }, ...options);
  draw();
  return [element("div", {}, choice, legend), holder];
}

function gridOf(view, kinds, column) {
  const layerOf = (kind, row) => (kind.index < 0 ? -1 : Number(view.steps[row][kind.index]));
  const found = new Set(kinds.flatMap((kind) => kind.rows.map((row) => layerOf(kind, row))));
  const layers = [...found].sort((a, b) => a - b);
  const layersPerColumn = Math.ceil(layers.length / MOST_COLUMNS);
  const places = new Map(layers.map((layer, at) => [layer, Math.floor(at / layersPerColumn)]));
  const count = Math.ceil(layers.length / layersPerColumn);
  const width = Math.max(4, Math.min(20, Math.floor(520 / count)));
  const left = 8 + 7.3 * Math.min(LABEL_LENGTH, Math.max(...kinds.map((kind) => kind.name.length)));
  const largest = column.cells.reduce((most, value) => (Number.isFinite(value) ? Math.max(most, value) : most), 0);
  const shapes = [];
  kinds.forEach((kind, line) => {
    const y = CELL_HEIGHT * (line + 1);
    const label = kind.name.length > LABEL_LENGTH ? `...${kind.name.slice(3 - LABEL_LENGTH)}` : kind.name;
    shapes.push(element("text", { x: left - 6, y: y + 11, "text-anchor": "end", fill: "currentColor" }, label));
    const values = kind.rows.map((row) => column.cells[row]).filter((value) => value > 0).sort((a, b) => a - b);
    const median = values[Math.floor((values.length - 1) / 2)];
    const strength = (row) => strengthOf(column.cells[row], column.picture, median, largest);
    for (const [place, rows] of groupedBy(kind.rows, (row) => places.get(layerOf(kind, row)))) {
      const faulty = rows.find((row) => hasAlarm(view, [row]));
      const worst = faulty ?? rows.reduce((a, b) => (Math.abs(strength(b)) > Math.abs(strength(a)) ? b : a));
      const x = left + place * width;
      const fill = faulty === undefined ? colourOf(strength(worst)) : "#f0303c";
      const tip = element("title", {}, `${view.names[worst]}: ${written(column.cells[worst], column.unit)}`);
      const click = () => filter(view, [worst], view.names[worst]);
      shapes.push(element("rect", { class: "cell", x, y, width: width - 1, height: CELL_HEIGHT - 1, fill, click }, tip));
      if (faulty !== undefined && width > 7) {
        const mark = { x: x + (width - 1) / 2, y: y + 11, "text-anchor": "middle", fill: "#fff", "pointer-events": "none" };
        shapes.push(element("text", mark, "\u00d7"));
      }
    }
  });
  const labelStep = layersPerColumn * Math.ceil(30 / width);
  layers.filter((layer) => layer >= 0).forEach((layer, at) => {
    if (at % labelStep === 0) shapes.push(element("text", { x: left + places.get(layer) * width, y: 11, fill: "currentColor" }, layer));
  });
  const size = { width: left + count * width + 24, height: CELL_HEIGHT * (kinds.length + 1) + 4 };
  return element("svg", { ...size, role: "img", "aria-label": `${column.name} by layer and kind` }, ...shapes);
}

// Returns how far a value stands out, from -1 to 1.
function strengthOf(value, picture, median, largest) {
  if (value === null || (!value && (picture === "scale" || !median))) return 0;
  if (picture === "scale") return Math.min(1, Math.max(0.1, 1 + Math.log10(value / largest) / DECADES));
  return Math.max(-1, Math.min(1, Math.log(value / median) / Math.log(RATIO_RANGE)));
}

// The colours are translucent over grey, so they suit light and dark themes.
function colourOf(strength) {
  const share = Math.min(1, 1.5 * Math.abs(strength));
  const full = strength > 0 ? [245, 140, 20] : [50, 140, 240];
  const channels = full.map((value) => Math.round(136 + share * (value - 136)));
  return `rgba(${channels}, ${0.2 + 0.8 * Math.abs(strength)})`;
}
