// Follows growing content, until the reader scrolls up, and again once they are back at the bottom.

const SLACK = 4; // pixels; scroll positions are fractional

export class Scroller {
  #element;
  #follows = true;
  #top = 0;

  constructor(element) {
    this.#element = element;
  }

  /** Looks before the change, since a scroll event may still be on its way. */
  around(change) {
    const { scrollTop, scrollHeight, clientHeight } = this.#element;
    if (!clientHeight) return change(); // the other view has the screen
    if (scrollHeight - clientHeight - scrollTop <= SLACK) this.#follows = true;
    else if (scrollTop < this.#top) this.#follows = false;
    change();
    if (this.#follows) this.toEnd();
  }

  toEnd() {
    this.#follows = true;
    this.#element.scrollTop = this.#element.scrollHeight;
    this.#top = this.#element.scrollTop;
  }
}
