// Made by anygpu 0.1.0. Bundlers need literal addresses.
const exported = {
  webgpu: {
    code: new URL("./runtime-webgpu.js", import.meta.url),
    plans: [
      [new URL("./plan-b401d6ead477f445.json", import.meta.url), 24712, "b401d6ead477f445"],
    ],
    shards: [
      [new URL("./weights-ce58991990e8e9d1.bin", import.meta.url), 3968, "ce58991990e8e9d1"],
    ],
  },
  webgl: {
    code: new URL("./runtime-webgl.js", import.meta.url),
    plans: [
      [new URL("./plan-aa4face0c5695b2e.json", import.meta.url), 48036, "aa4face0c5695b2e"],
    ],
    shards: [
      [new URL("./weights-531254ea5253aff1.bin", import.meta.url), 3968, "531254ea5253aff1"],
    ],
  },
};
var t=e=>r=>Object.assign(new Error(r),{name:e}),n=t("InputError"),s=t("ModelError");async function u(e={}){let r=e.backend??(e.device||e.gpu?"webgpu":await c()),o=Object.hasOwn(exported,r)&&exported[r];if(!o)throw n(`this export has no backend "${r}". It has ${Object.keys(exported).join(" and ")}.`);return(await import(/* @vite-ignore */ /* webpackIgnore: true */ String(o.code)).catch(a=>{throw s(a.message)})).load(o,e)}async function c(){let{webgpu:e,webgl:r}=exported,o=!r||globalThis.isSecureContext===void 0;return e&&(o||await navigator.gpu?.requestAdapter())?"webgpu":"webgl"}export{u as load};
