// Places a network's layers one to a row, in columns that wrap like a newspaper's, so that a deep network fills the
// screen at a readable size. Connections run on rails beside the layers, as branches do in a commit graph.

export const NODE = { height: 20, letter: 6.1, padding: 54 };
const [NARROWEST, WIDEST] = [120, 290];
const PITCH = 23;
const GUTTER = 22;
const MARGIN = 18;
const RAIL = 11;
const WIDEST_RAILS = 150;
const DEEPEST = 8;

/** @typedef {{layer: Layer, x: number, y: number, width: number, column: number, dot: number | null}} Placed */

/** @param {Layer} a @param {Layer} b */
const inRunOrder = (a, b) =>
  (a.order ?? Number.MAX_VALUE) - (b.order ?? Number.MAX_VALUE) || Number(BigInt(a.id) - BigInt(b.id));

/**
 * Each layer once, depth first, with no recursion: a chain can be thousands long.
 * @param {Layer[]} starts @param {(layer: Layer) => Layer[]} next @param {boolean} afterwards puts a layer after those
 */
function walk(starts, next, afterwards) {
  const [entered, left] = [new Set(), new Set()];
  for (const stack = [...starts].reverse(); stack.length;) {
    const layer = stack[stack.length - 1];
    if (entered.has(layer)) left.add(stack.pop());
    else {
      entered.add(layer);
      stack.push(
        ...next(layer)
          .filter((other) => !entered.has(other))
          .reverse(),
      );
    }
  }
  return /** @type {Layer[]} */ ([...(afterwards ? left : entered)]);
}

/**
 * A layer comes after its inputs, a branch stays together, and a constant is next to its use.
 * @param {Layer[]} layers
 */
function byConnection(layers) {
  const byId = new Map(layers.map((layer) => [layer.id, layer]));
  const inputs = (/** @type {Layer} */ layer) =>
    layer.inputs
      .flatMap((id) => byId.get(id) ?? [])
      .sort((a, b) => Number(!a.inputs.length) - Number(!b.inputs.length) || inRunOrder(a, b));
  const used = new Set(layers.flatMap((layer) => layer.inputs));
  const rows = walk([...layers.filter(({ id }) => !used.has(id)), ...layers], inputs, true);
  // A layer's output keeps its rail until the last layer that uses it.
  const lastUse = new Map(rows.flatMap((layer, row) => layer.inputs.map((id) => [id, row])));
  /** @type {number[]} */
  const takenUntil = [];
  const places = rows.map((layer, row) => {
    const free = takenUntil.findIndex((until) => until <= row);
    const rail = free < 0 ? takenUntil.length : free;
    takenUntil[rail] = lastUse.get(layer.id) ?? row;
    return rail;
  });
  return { rows, places };
}

/** A layer comes under the one that contains it. @param {Layer[]} layers */
function byNesting(layers) {
  /** @type {Map<string | null, Layer[]>} */
  const children = new Map(layers.map(({ id }) => [id, []]));
  for (const layer of layers) children.get(layer.parent)?.push(layer);
  const tops = layers.filter(({ parent }) => !children.has(parent));
  const rows = walk([...tops, ...layers], ({ id }) => children.get(id) ?? [], false);
  /** @type {Map<string | null, number>} */
  const depths = new Map();
  for (const { id, parent } of rows) depths.set(id, Math.min(DEEPEST, (depths.get(parent) ?? -1) + 1));
  return { rows, places: [...depths.values()] };
}

/**
 * If no layer has inputs, as with PyTorch and ONNX Runtime, it shows their nesting in the order that they ran.
 * @param {Layer[]} all @param {number} room is the height to fill
 */
export function layOut(all, room) {
  const used = new Set(all.flatMap((layer) => layer.inputs));
  const flows = used.size > 0;
  const layers = all.filter((layer) => !flows || !layer.parent || layer.inputs.length || used.has(layer.id));
  const { rows, places } = (flows ? byConnection : byNesting)(layers.sort(inRunOrder));
  const columns = Math.ceil(rows.length / Math.max(4, Math.floor((room - 2 * MARGIN) / PITCH)));
  const perColumn = Math.ceil(rows.length / columns);
  const height = 2 * MARGIN + (perColumn - 1) * PITCH + NODE.height;
  const rails = 1 + Math.max(0, ...places);
  const step = Math.min(RAIL, WIDEST_RAILS / rails);
  const indent = (/** @type {number} */ row) => (flows ? rails * step + 4 : places[row] * RAIL);
  /** @type {Map<string, Placed & {row: number}>} */
  const nodes = new Map();
  const lefts = [MARGIN];
  for (let column = 0; column < columns; column++) {
    const first = column * perColumn;
    const members = rows.slice(first, first + perColumn);
    const needs = members.map(({ name, op }, n) => {
      const letters = name.length + (op && !flows ? op.length + 2 : 0);
      return indent(first + n) + Math.min(WIDEST, Math.max(NARROWEST, NODE.padding + NODE.letter * letters));
    });
    members.forEach((layer, n) => {
      const [row, left] = [first + n, lefts[column]];
      const dot = flows ? left + (places[row] + 0.5) * step : null;
      const width = Math.max(...needs) - indent(row);
      nodes.set(layer.id, { layer, row, column, dot, width, x: left + indent(row), y: MARGIN + n * PITCH });
    });
    lefts.push(lefts[column] + Math.max(...needs) + GUTTER);
  }

  /**
   * Down the rail of `from`, through any columns between, and then into `to`.
   * @param {Placed & {row: number}} from @param {Placed} to
   */
  function path(from, to) {
    const rail = (/** @type {number} */ column) => lefts[column] + (places[from.row] + 0.5) * (flows ? step : RAIL);
    const end = to.y + NODE.height / 2;
    let line = `M${rail(from.column)} ${from.y + NODE.height / 2}`;
    for (let column = from.column + 1; column <= to.column; column++) line += `V${height - 6}M${rail(column)} 6`;
    const x = rail(to.column);
    return `${line}V${end - RAIL}${to.dot === x ? `V${end}` : `Q${x} ${end} ${to.dot ?? to.x} ${end}`}`;
  }
  const edges = [...nodes.values()].flatMap((to) =>
    (flows ? to.layer.inputs : [to.layer.parent ?? ""]).flatMap((id) => {
      const from = nodes.get(id);
      // An edge that closes a cycle has no rail. The layer's details still list it.
      return from && from.row < to.row ? [{ from: id, to: to.layer.id, path: path(from, to) }] : [];
    }),
  );
  return { nodes, edges, flows, height, width: lefts[columns] - GUTTER + MARGIN };
}
