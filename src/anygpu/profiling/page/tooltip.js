// The details that follow the pointer over the timeline and the roofline.

import { html } from "./dom.js";
import { counted, duration, percentage, quantity, shapeList } from "./format.js";

/** @import { Kernel } from "./profile.js" */

const POINTER_GAP = 14;
const NODES_IN_TOOLTIP = 3;

export const tooltip = html("div", { id: "tooltip", role: "tooltip", hidden: "" });

/**
 * @param {HTMLElement | SVGElement} element
 * @param {() => string[]} describe A heading and the lines under it.
 */
export function showOnHover(element, describe) {
  element.onpointerenter = (event) => {
    tooltip.replaceChildren(...describe().map((line) => html("div", {}, line)));
    tooltip.hidden = false;
    followPointer(event);
  };
  element.onpointermove = followPointer;
  element.onpointerleave = () => (tooltip.hidden = true);
}

/** @param {PointerEvent} event */
function followPointer({ clientX, clientY }) {
  const { clientWidth, clientHeight } = document.documentElement;
  const { offsetWidth, offsetHeight } = tooltip;
  const fitsBelow = clientY + POINTER_GAP + offsetHeight < clientHeight;
  tooltip.style.left = `${Math.max(0, Math.min(clientX + POINTER_GAP, clientWidth - offsetWidth - POINTER_GAP))}px`;
  tooltip.style.top = `${fitsBelow ? clientY + POINTER_GAP : clientY - POINTER_GAP - offsetHeight}px`;
}

/** @param {Kernel} kernel */
export function describeKernel(kernel) {
  const unlisted = kernel.nodes.length - NODES_IN_TOOLTIP;
  const calls = kernel.calls > 1 ? ` in ${counted(kernel.calls, "call")}` : "";
  const arithmetic = kernel.flops > 0 ? `${quantity(kernel.flops_per_s, "FLOP/s")}, ` : "";
  return [
    kernel.name,
    `${duration(kernel.gpu_ms)}${calls}, ${percentage(kernel.percent)} of GPU time`,
    `${arithmetic}${quantity(kernel.bytes_per_s, "B/s")}`,
    `${shapeList(kernel.inputs)} → ${shapeList(kernel.outputs)}`,
    kernel.nodes.slice(0, NODES_IN_TOOLTIP).join(", ") + (unlisted > 0 ? ` and ${unlisted} more` : ""),
  ];
}
