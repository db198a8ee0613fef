// Draws a picture with its labelled boxes.

/** @typedef {{name: string, kind: number, score: number, box: number[]}} Found The box's edges go from 0 to 1. */

/**
 * @param {HTMLCanvasElement} canvas
 * @param {ImageBitmap} picture
 * @param {Found[]} objects
 */
export function draw(canvas, picture, objects) {
  const { width, height } = picture;
  Object.assign(canvas, { width, height, hidden: false });
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.drawImage(picture, 0, 0);
  // The page shrinks a large picture, and its labels must stay legible.
  const unit = Math.max(1, width / (canvas.clientWidth || width));
  Object.assign(pen, { lineWidth: 2 * unit, font: `${14 * unit}px system-ui, sans-serif`, textBaseline: "middle" });
  // The best comes first, and is drawn last to lie on top.
  for (const { name, kind, score, box } of [...objects].reverse()) {
    const [left, top, right, bottom] = box.map((edge, index) => edge * (index % 2 ? height : width));
    const label = `${name} ${Math.round(100 * score)}%`;
    const [labelWidth, labelHeight] = [pen.measureText(label).width + 8 * unit, 20 * unit];
    const labelLeft = Math.max(0, Math.min(left, width - labelWidth));
    // Steps of the golden angle keep neighbouring classes apart.
    pen.strokeStyle = pen.fillStyle = `hsl(${120 + 137.5 * kind} 100% 70%)`;
    pen.strokeRect(left, top, right - left, bottom - top);
    pen.fillRect(labelLeft, top, labelWidth, labelHeight);
    pen.fillStyle = "black";
    pen.fillText(label, labelLeft + 4 * unit, top + labelHeight / 2);
  }
}
