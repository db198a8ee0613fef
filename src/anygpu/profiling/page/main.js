// Lays out the page. A section with nothing to show is null, and is left out.

import { memorySection, phasesSection, readBacksSection, totalsSection } from "./breakdown.js";
import { html } from "./dom.js";
import { rooflineSection } from "./roofline.js";
import { findingsSection, headlineFigures, methodSection, pageHeader } from "./summary.js";
import { KernelTable } from "./table.js";
import { timelineSection } from "./timeline.js";
import { tooltip } from "./tooltip.js";

/** @param {import("./profile.js").Profile} profile */
function showProfile(profile) {
  const kernels = new KernelTable(profile);
  const openKernel = kernels.reveal.bind(kernels);
  const left = [phasesSection(profile), readBacksSection(profile), memorySection(profile), methodSection(profile)];
  const right = [totalsSection(profile), rooflineSection(profile, openKernel)];
  const main = html(
    "main",
    {},
    headlineFigures(profile),
    findingsSection(profile),
    timelineSection(profile, openKernel),
    html("div", { class: "columns" }, html("div", {}, ...left), html("div", {}, ...right)),
    // Last, as it may have thousands of rows.
    kernels.section,
  );
  document.title = `${profile.title} · anygpu profile`;
  document.body.append(pageHeader(profile), main, tooltip);
}

showProfile(JSON.parse(document.getElementById("profile")?.textContent ?? ""));
