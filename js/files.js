// Downloads an export's files, and checks that each is what was exported.

/** @import { FileEntry, Plan } from "./formats.js" */

import { modelError, quoted, reasonOf } from "./errors.js";

/**
 * @param {FileEntry} file
 * @param {AbortSignal} [signal]
 * @param {(bytes: number) => void} [arrived]
 */
export async function download([address, size, hash], signal, arrived = () => {}) {
  const url = new URL(address);
  const name = quoted(url.protocol === "data:" ? hash : url.pathname.split("/").pop());
  const bytes = new Uint8Array(size);
  let length = 0;
  /** @param {Uint8Array} part */
  const add = (part) => {
    if (length + part.length <= size) {
      bytes.set(part, length);
      arrived(part.length);
    }
    length += part.length;
  };
  try {
    // Node's fetch takes no file, and a bundler would try to follow an import.
    const files = url.protocol === "file:" && globalThis.process?.getBuiltinModule?.("node:fs/promises");
    if (files) {
      add(await files.readFile(url));
    } else {
      const response = await fetch(url, { signal });
      if (!response.ok || !response.body) throw new Error(`the server answered ${response.status}`);
      const reader = response.body.getReader();
      for (let part; length <= size && (part = (await reader.read()).value);) add(part);
    }
  } catch (error) {
    throw modelError(`${name} could not be fetched: ${reasonOf(error)}`);
  }
  // Pages on plain http, where WebGL still runs, have no digests. There only the length is checked.
  const digest = await globalThis.crypto?.subtle?.digest("SHA-256", bytes);
  if (length !== size || (digest && new DataView(digest).getBigUint64(0) !== BigInt(`0x${hash}`))) {
    const how = length === size ? "its content has changed" : `it has ${length} bytes, not ${size}`;
    throw modelError(`${name} is damaged, or the server sent something else: ${how}.`);
  }
  return bytes;
}

/**
 * @param {Parameters<typeof download>} request
 * @returns {Promise<Plan>}
 */
export const downloadPlan = async (...request) => JSON.parse(new TextDecoder().decode(await download(...request)));
