// A line through points in time that stops wherever they do, as in a pause or while a sender is away.

const NEIGHBOURS = 5;
const UNUSUAL = 3;

/** @param {number[]} values */
const median = (values) => values.toSorted((a, b) => a - b)[(values.length - 1) >> 1] ?? 0;

/**
 * A gap breaks the line if it is unusual on both sides, so a change of pace does not.
 * @param {CanvasRenderingContext2D} pen
 * @param {{x: number, y: number, until?: number}[]} points in pixels, in order. `until` is where one's work ends
 */
export function strokeBrokenLine(pen, points) {
  const steps = points.slice(1).map(({ x }, place) => x - points[place].x);
  /** @param {number} place of the point before the gap */
  function breaksAfter(place) {
    const sides = [steps.slice(Math.max(0, place - NEIGHBOURS), place), steps.slice(place + 1, place + 1 + NEIGHBOURS)];
    const idle = points[place + 1].x - (points[place].until ?? points[place].x);
    return idle > UNUSUAL * Math.max(1, ...sides.map(median));
  }
  pen.beginPath();
  points.forEach(({ x, y }, place) => {
    if (!place || breaksAfter(place - 1)) pen.moveTo(x - 1, y); // so that a point by itself shows
    pen.lineTo(x, y);
  });
  pen.stroke();
}
