// The table of kernels, which sorts, filters and opens a row's details.

import { kernelColour } from "./colours.js";
import { html, section, swatch } from "./dom.js";
import { counted, duration, percentage, quantity, shapeList } from "./format.js";

/** @import { Kernel, Profile } from "./profile.js" */
/**
 * @typedef {object} Column
 * @property {string} heading
 * @property {string} className
 * @property {(kernel: Kernel, index: number) => string | number} value What it sorts by.
 * @property {(value: number) => string} [format]
 * @property {boolean} [largestFirst]
 */

/**
 * @param {string} heading
 * @param {(kernel: Kernel) => number} value
 * @param {(value: number) => string} format
 * @returns {Column}
 */
function figureColumn(heading, value, format) {
  const formatUnlessZero = (/** @type {number} */ figure) => (figure ? format(figure) : "–");
  return { heading, className: "figure", value, format: formatUnlessZero, largestFirst: true };
}

const TIME_COLUMN = figureColumn("Time", (kernel) => kernel.gpu_ms, duration);
/** @type {Column} */
const NAME_COLUMN = { heading: "Kernel", className: "name", value: (kernel) => kernel.name };
/** @type {Column[]} */
const COLUMNS = [
  { heading: "#", className: "order", value: (_, index) => index + 1 },
  NAME_COLUMN,
  { heading: "Nodes", className: "nodes optional", value: (kernel) => kernel.nodes.join(", ") },
  { heading: "Output", className: "output optional", value: (kernel) => shapeList(kernel.outputs) },
  TIME_COLUMN,
  { ...figureColumn("Share", (kernel) => kernel.percent, percentage), className: "figure short" },
  { ...figureColumn("Calls", (kernel) => kernel.calls, String), className: "figure short optional" },
  figureColumn(
    "FLOP/s",
    (kernel) => kernel.flops_per_s,
    (rate) => quantity(rate, ""),
  ),
  figureColumn(
    "Bytes/s",
    (kernel) => kernel.bytes_per_s,
    (rate) => quantity(rate, ""),
  ),
  figureColumn(
    "Of ceiling",
    (kernel) => 100 * (kernel.ceiling_share ?? 0),
    (share) => (share ? percentage(share) : "-"),
  ),
];
const NATURAL_ORDER = new Intl.Collator("en", { numeric: true });

class KernelRow {
  /**
   * @param {Profile} profile
   * @param {number} index
   */
  constructor(profile, index) {
    const kernel = profile.kernels[index];
    this.kernel = kernel;
    this.index = index;
    this.shader = profile.shaders[kernel.shader];
    this.searchText = [kernel.name, kernel.variant, ...kernel.nodes, shapeList(kernel.outputs), kernel.unfused]
      .join("\n")
      .toLowerCase();
    this.button = html("button", { "aria-expanded": "false" }, swatch(kernelColour(profile, kernel.name)), kernel.name);
    const cells = COLUMNS.map((column) => {
      const value = column.value(kernel, index);
      const text = column.format?.(Number(value)) ?? String(value);
      return html("td", { class: column.className }, column === NAME_COLUMN ? this.button : text);
    });
    this.summary = html("tr", { class: "kernel" }, ...cells);
    this.summary.onclick = () => this.setOpen(this.button.getAttribute("aria-expanded") === "false");
    // A body for each kernel keeps its details with it through sorting and filtering.
    this.element = html("tbody", {}, this.summary);
  }

  /** @param {boolean} open */
  setOpen(open) {
    this.button.setAttribute("aria-expanded", String(open));
    this.summary.nextElementSibling?.remove();
    if (open) this.summary.after(this.details());
  }

  details() {
    const { name, variant, nodes, inputs, outputs, flops, bytes, unfused } = this.kernel;
    const facts = Object.entries({
      Kernel: variant ? `${name}, ${variant}` : name,
      "Source nodes": html("span", { class: "chips" }, ...nodes.map((node) => html("code", {}, node))),
      Inputs: shapeList(inputs),
      Outputs: shapeList(outputs),
      Work: `${quantity(flops, "FLOP")}, ${quantity(bytes, "B")}`,
      "Not fused": unfused,
    });
    const list = facts.flatMap(([term, fact]) => (fact ? [html("dt", {}, term), html("dd", {}, fact)] : []));
    const shader = html("pre", { tabindex: 0, role: "region", "aria-label": "Shader" }, this.shader);
    return html("tr", { class: "details" }, html("td", { colspan: COLUMNS.length }, html("dl", {}, ...list), shader));
  }
}

export class KernelTable {
  /** @param {Profile} profile */
  constructor(profile) {
    this.rows = profile.kernels.map((_, index) => new KernelRow(profile, index));
    this.headers = new Map(COLUMNS.map((column) => [column, this.header(column)]));
    this.table = html("table", {}, html("thead", {}, html("tr", {}, ...this.headers.values())));
    this.search = html("input", { type: "search", placeholder: "Filter by kernel or node", "aria-label": "Filter" });
    this.search.oninput = () => this.filter();
    this.status = html("span", { class: "remark", role: "status" });
    const controls = html("p", { class: "controls" }, this.search, this.status);
    this.section = this.rows.length > 0 ? section("kernels", "Kernels", controls, this.table) : null;
    this.sortBy(TIME_COLUMN);
    this.filter();
  }

  /** @param {Column} column */
  header(column) {
    const button = html("button", {}, column.heading);
    button.onclick = () => this.sortBy(column);
    return html("th", { scope: "col", class: column.className }, button);
  }

  /**
   * Sorting by the same column again reverses the order.
   * @param {Column} column
   */
  sortBy(column) {
    const present = this.headers.get(column)?.getAttribute("aria-sort");
    const descending = present ? present === "ascending" : column.largestFirst;
    for (const header of this.headers.values()) header.removeAttribute("aria-sort");
    this.headers.get(column)?.setAttribute("aria-sort", descending ? "descending" : "ascending");

    const keyed = this.rows.map((row) => ({ row, key: column.value(row.kernel, row.index) }));
    keyed.sort(({ key: a }, { key: b }) => {
      const order = typeof a === "string" ? NATURAL_ORDER.compare(a, String(b)) : a - Number(b);
      return descending ? -order : order;
    });
    // The head stays in place, so that its button keeps the focus.
    for (const { row } of keyed) this.table.append(row.element);
  }

  filter() {
    const words = this.search.value.toLowerCase().split(/\s+/);
    for (const row of this.rows) row.element.hidden = !words.every((word) => row.searchText.includes(word));
    const shown = this.rows.filter((row) => !row.element.hidden);
    const ms = shown.reduce((sum, { kernel }) => sum + kernel.gpu_ms, 0);
    const part = shown.length < this.rows.length ? `${shown.length.toLocaleString("en-US")} of ` : "";
    this.status.textContent = `${part}${counted(this.rows.length, "kernel")}${ms > 0 ? `, ${duration(ms)}` : ""}`;
  }

  /** @param {number} index The kernel's place in the order of execution. */
  reveal(index) {
    const row = this.rows[index];
    if (row.element.hidden) {
      this.search.value = "";
      this.filter();
    }
    row.setOpen(true);
    row.element.scrollIntoView({ block: "center" });
    row.button.focus({ preventScroll: true });
  }
}
