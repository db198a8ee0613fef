// Loads a page's exports behind its progress bar, and tells the visitor what goes wrong.

export const [status, bar] = ["#status", "progress"].map(
  (selector) => /** @type {any} */ (document.querySelector(selector)),
);

/** @param {string} text */
export const say = (text) => Object.assign(status, { textContent: text, className: "" });

/** @param {any} error */
export const report = (error) => Object.assign(status, { textContent: error.message, className: "failed" });

/**
 * Rejects after it has said why.
 * @param {string[]} folders Beside the page.
 * @param {object} [options] Of `load`.
 * @returns {Promise<any[]>}
 */
export async function loadModels(folders, options) {
  say("Loading the model…");
  bar.hidden = false;
  const shares = folders.map(() => 0);
  const loading = folders.map(async (folder, i) => {
    const { load } = await import(new URL(`${folder}/model.js`, location.href).href);
    const onProgress = (/** @type {{fraction: number}} */ { fraction }) => {
      shares[i] = fraction / folders.length;
      bar.value = shares.reduce((a, b) => a + b);
    };
    return load({ ...options, onProgress });
  });
  try {
    return await Promise.all(loading);
  } catch (error) {
    report(error);
    throw error;
  } finally {
    bar.hidden = true;
  }
}
