// Where pictures come from: a file or the camera. Failures have messages for the page's visitor.

// Large enough for the screen, and within every device's limit on textures.
const LONGEST_SIDE = 2048;

/** @type {Record<string, string>} */
const CAMERA_FAULTS = {
  NotAllowedError: "This page may not use the camera. Allow it in the browser's settings for this site.",
  NotFoundError: "No camera was found.",
  NotReadableError: "The camera could not be started. Another program may be using it.",
};

/** @param {File} file */
export async function readPicture(file) {
  const whole = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read. Try a JPEG or a PNG.`);
  });
  const scale = LONGEST_SIDE / Math.max(whole.width, whole.height);
  if (scale >= 1) return whole;
  const [resizeWidth, resizeHeight] = [whole.width, whole.height].map((side) => Math.ceil(side * scale));
  return createImageBitmap(whole, { resizeWidth, resizeHeight, resizeQuality: "high" }).finally(() => whole.close());
}

/**
 * The camera's video, once for each frame of the screen.
 * @param {AbortSignal} signal Turns the camera off.
 * @param {string} facingMode
 */
export async function* cameraFrames(signal, facingMode) {
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode } }).catch((error) => {
    throw new Error(CAMERA_FAULTS[error.name] ?? `The camera could not be started: ${error.message}`);
  });
  const [track] = stream.getTracks();
  signal.addEventListener("abort", () => track.stop());
  try {
    const video = Object.assign(document.createElement("video"), { srcObject: stream, muted: true, playsInline: true });
    await video.play();
    while (!signal.aborted) {
      if (track.readyState === "ended") throw new Error("The camera was disconnected.");
      yield video;
      await new Promise(requestAnimationFrame);
    }
  } finally {
    track.stop();
  }
}
