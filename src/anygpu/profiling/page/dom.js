// Builds elements. A string always becomes a text node, so nothing in a profile is ever parsed as markup.

/** @typedef {Node | string | null} Child */
/** @typedef {Record<string, string | number>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  for (const child of children) if (child !== null) element.append(child);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @param {string} id
 * @param {string} heading
 * @param {Child[]} children
 */
export function section(id, heading, ...children) {
  return html("section", { id }, html("h2", {}, heading), ...children);
}

/** @param {string} text */
export function remark(text) {
  return html("p", { class: "remark" }, text);
}

/** @param {string} colour */
export function swatch(colour) {
  return html("span", { class: "swatch", style: `background: ${colour}` });
}

/**
 * A table whose first column names the rows, and whose others hold figures.
 * @param {string[]} headings
 * @param {Child[][]} rows
 */
export function figureTable(headings, rows) {
  const body = rows.map(([name, ...cells]) =>
    html("tr", {}, html("th", { scope: "row" }, name), ...cells.map((cell) => html("td", {}, cell))),
  );
  const head = html("tr", {}, ...headings.map((heading) => html("th", { scope: "col" }, heading)));
  return html("table", { class: "figures" }, html("thead", {}, head), html("tbody", {}, ...body));
}
