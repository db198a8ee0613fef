// The three kinds of error, told apart by name so that they survive the way out of a worker.

/** @param {string} name */
const errorNamed = (name) => (/** @type {string} */ message) => Object.assign(new Error(message), { name });

export const inputError = /* @__PURE__ */ errorNamed("InputError");
export const modelError = /* @__PURE__ */ errorNamed("ModelError");
export const deviceError = /* @__PURE__ */ errorNamed("DeviceError");

/** @param {unknown} name */
export const quoted = (name) => JSON.stringify(name);

/** @param {readonly unknown[]} shape */
export const shapeText = (shape) => `[${shape.join(", ")}]`;

/** @param {any} error */
export const reasonOf = (error) => error?.message ?? String(error);

export const disposedError = () => deviceError("the model is disposed. Load it again to run it.");
