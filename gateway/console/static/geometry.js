// Computes the SVG path of a link between two spots. A spot is a dial (one service) or a cell (the services of
// one role in one zone), given as {x, y, halfWidth, halfHeight, isRound, column} in pixels.

const CLEARANCE = 5;
// The distance from a link to the middle of its label.
const LIFT = 15;
// How far an arc may bend, in dial widths, in the order in which the values are tried.
const BOWS = [1.55, 2.1, 2.6, 3.1, -2.1, -2.6, -3.1, 3.6];

/** Return a link's path, label position and arrow transform. `field` is {dials, cells, size}. */
export function curve(from, to, field) {
  const columns = Math.abs(to.column - from.column);
  if (from.isRound || !columns) return arc(from, to, field, columns === 1);
  return (columns === 1 ? bridge : detour)(from, to, field);
}

/** Return a link between cells in adjacent columns, which stays within the gap between the columns. */
function bridge(from, to, { size }) {
  const way = Math.sign(to.x - from.x);
  // Each direction keeps to its left, and a link to another zone starts and ends towards that zone.
  const lean = Math.abs(to.y - from.y) < size ? 0 : Math.sign(to.y - from.y);
  const port = (spot, side) => ({
    x: spot.x + side * way * (spot.halfWidth + CLEARANCE),
    y: spot.y - (way * size) / 4 + side * lean * spot.halfHeight * 0.6,
  });
  const [start, end] = [port(from, 1), port(to, -1)];
  const apex = between(start, end);
  return {
    d: `M${start.x} ${start.y}C${apex.x} ${start.y} ${apex.x} ${end.y} ${end.x} ${end.y}`,
    labelAt: { x: apex.x, y: apex.y - way * LIFT },
    tip: tipAt(end, { x: apex.x, y: end.y }),
  };
}

/** Return a link that skips columns. It passes above their cells in the target's zone, or below going left. */
function detour(from, to, { cells }) {
  const way = Math.sign(to.x - from.x);
  const edge = (cell) => cell.y - way * (cell.halfHeight + CLEARANCE);
  const passed = cells.filter(
    (c) => c.zone === to.zone && (c.column - from.column) * (c.column - to.column) <= 0,
  );
  const lane = way * Math.min(...passed.map((cell) => way * edge(cell))) - way * 2.5 * CLEARANCE;
  const widest = Math.max(
    ...cells.filter((cell) => cell.column === from.column).map((cell) => cell.halfWidth),
  );
  const lead =
    from.zone === to.zone
      ? [{ x: from.x + (way * from.halfWidth) / 2, y: edge(from) }]
      : [from.halfWidth + CLEARANCE, widest + 4 * CLEARANCE].map((dx) => ({
          x: from.x + way * dx,
          y: from.y,
        }));
  const end = { x: to.x - (way * to.halfWidth) / 2, y: edge(to) };
  const [first, last] = [lead.at(-1), end].map(({ x }) => ({ x, y: lane }));
  return { d: rounded([...lead, first, last, end]), labelAt: between(first, last), tip: tipAt(end, last) };
}

function rounded(points) {
  const near = (corner, other) =>
    between(corner, other, Math.min(0.5, LIFT / Math.hypot(other.x - corner.x, other.y - corner.y)));
  const corners = points.slice(1, -1).map((corner, index) => {
    const [before, after] = [near(corner, points[index]), near(corner, points[index + 2])];
    return `L${before.x} ${before.y}Q${corner.x} ${corner.y} ${after.x} ${after.y}`;
  });
  return `M${points[0].x} ${points[0].y}${corners.join("")}L${points.at(-1).x} ${points.at(-1).y}`;
}

/** Return an arc: slight between neighbours, to separate the two directions, and else around other dials. */
function arc(from, to, { size, dials }, areNeighbours) {
  const length = Math.hypot(to.x - from.x, to.y - from.y);
  const slight = Math.min(length / 8, size / 2.5);
  if (areNeighbours || !from.isRound) return labelled(bowed(from, to, slight), size, dials);
  const side = to.x - from.x > size && to.y - from.y > size / 2 ? -1 : 1;
  const arcs = BOWS.map((bow) => bowed(from, to, side * bow * Math.min(size, length / 3)));
  // A link that passed under a dial would seem to end there.
  const others = dials.filter((dial) => dial !== from && dial !== to);
  const isClear = (point) => others.every(({ x, y }) => Math.hypot(x - point.x, y - point.y) > size * 0.62);
  const clear = arcs.find(({ points }) => points.every((point) => point.y > size / 2 && isClear(point)));
  return labelled(clear ?? arcs[0], size, dials);
}

/** Return the link with its label as near the middle as possible without covering a dial or a caption. */
function labelled({ places, ...link }, size, dials) {
  const isFree = ({ x, y }) =>
    dials.every(
      (dial) => Math.abs(x - dial.x) > size / 2 + 2 * LIFT || y < dial.y - size / 2 || y > dial.bottom,
    );
  return { ...link, labelAt: places.find(isFree) ?? places[0] };
}

/** Return a parabola from one spot's edge to the other's, pulled `bow` pixels to its left. */
function bowed(from, to, bow) {
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  const length = Math.hypot(dx, dy) || 1;
  const pull = { x: from.x + dx / 2 + (dy / length) * bow, y: from.y + dy / 2 - (dx / length) * bow };
  const [start, end] = [rim(from, pull), rim(to, pull)];
  const control = from.isRound ? pull : between(start, end);
  const at = (t) => between(between(start, control, t), between(control, end, t), t);
  return {
    d: `M${start.x} ${start.y}Q${control.x} ${control.y} ${end.x} ${end.y}`,
    points: Array.from({ length: 21 }, (_, index) => at(index / 20)),
    places: [0.5, 0.35, 0.65, 0.2, 0.8]
      .map(at)
      .map(({ x, y }) => ({ x, y: y + (dx * bow < 0 ? LIFT : -LIFT) })),
    tip: tipAt(end, control),
  };
}

const between = (a, b, t = 0.5) => ({ x: a.x + (b.x - a.x) * t, y: a.y + (b.y - a.y) * t });

const tipAt = (end, before) =>
  `translate(${end.x} ${end.y}) rotate(${(Math.atan2(end.y - before.y, end.x - before.x) * 180) / Math.PI})`;

/** Return the point at which a line from the spot's centre towards `aim` leaves the spot. */
function rim(spot, aim) {
  const [dx, dy] = [aim.x - spot.x, aim.y - spot.y];
  const [across, down] = [dx / (spot.halfWidth + CLEARANCE), dy / (spot.halfHeight + CLEARANCE)];
  const reach = (spot.isRound ? Math.hypot(across, down) : Math.max(Math.abs(across), Math.abs(down))) || 1;
  return { x: spot.x + dx / reach, y: spot.y + dy / reach };
}
