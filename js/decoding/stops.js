// Ends streamed text at a stop string.

export class Stops {
  #strings;
  /** What may be the start of a stop string. It is held back until that is clear. */
  held = "";
  isMet = false;

  /** @param {string[]} strings */
  constructor(strings) {
    this.#strings = strings;
  }

  /**
   * The text that this piece sets free.
   * @param {string} piece
   */
  passed(piece) {
    const text = this.held + piece;
    const found = this.#strings.map((stop) => [text.indexOf(stop), stop.length]).filter(([at]) => at >= 0);
    if (found.length) {
      this.isMet = true;
      // The first to end, as it would be if the text came a character at a time.
      const [[at]] = found.sort((a, b) => a[0] + a[1] - b[0] - b[1] || a[0] - b[0]);
      return text.slice(0, at);
    }
    let free = 0;
    while (free < text.length && !this.#strings.some((stop) => stop.startsWith(text.slice(free)))) free++;
    this.held = text.slice(free);
    return text.slice(0, free);
  }
}
