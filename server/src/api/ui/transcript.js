// Showing a chat's messages, and keeping the newest in sight unless the user has scrolled away from it.

const MARKS = {
  stopped: "Stopped.",
  cut: "Cut off by the token limit, or by the end of the model's context window.",
  interrupted: "Interrupted before its end.",
};

let followsEnd = true;
let lastScrollTop = 0;

function scrollToEnd() {
  followsEnd = true;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

// Only scrolling up stops the following. The end also moves away when text or a picture arrives.
$("scroller").onscroll = ({ target }) => {
  const isAtEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 40;
  followsEnd = isAtEnd || (followsEnd && target.scrollTop >= lastScrollTop);
  lastScrollTop = target.scrollTop;
};
const sizes = new ResizeObserver(() => followsEnd && scrollToEnd());
sizes.observe($("transcript"));
sizes.observe($("scroller"));

/** `actions` are the buttons below it. */
function questionView({ text, images }, actions) {
  const pictures = images.map(({ name, url }) => element("img", { src: url, alt: name }));
  const body = text && element("div", { className: "text" }, text);
  return element("article", { className: "user" }, pictures, body, element("div", { className: "actions" }, actions));
}

/** The answers whose reasoning the user has opened. */
const unfolded = new WeakSet();

function reasoningView(answer) {
  const ontoggle = ({ target }) => (target.open ? unfolded.add(answer) : unfolded.delete(answer));
  const properties = { className: "reasoning", hidden: !answer.reasoning, open: unfolded.has(answer), ontoggle };
  return element("details", properties, element("summary", {}, "Reasoning"), element("div", {}, answer.reasoning));
}

function answerView(answer, actions) {
  const { text, mark, figures } = answer;
  return element(
    "article",
    { className: "assistant" },
    reasoningView(answer),
    element("div", { className: "markdown" }, renderMarkdown(text)),
    mark && element("p", { className: "mark" }, MARKS[mark]),
    element("div", { className: "actions" }, text && copyButton(text), actions, element("small", {}, figures)),
  );
}

/** An answer that is still coming. It is drawn at most once in a frame. */
class GrowingAnswer {
  constructor(answer) {
    this.answer = answer;
    this.reasoning = reasoningView(answer);
    this.body = element("div", { className: "markdown" });
    this.status = element("div", { className: "status" }, "Waiting for the model…");
    this.view = element("article", { className: "assistant", ariaBusy: "true" }, this.reasoning, this.body, this.status);
  }

  showProgress({ processed, total }) {
    const bar = element("progress", { value: processed, max: total });
    this.status.replaceChildren(`Reading the prompt: ${processed.toLocaleString()} of ${total.toLocaleString()} tokens`, bar);
  }

  showText() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.status.hidden = Boolean(this.answer.text);
      this.status.replaceChildren("Thinking…");
      this.reasoning.hidden = !this.answer.reasoning;
      this.reasoning.lastChild.textContent = this.answer.reasoning;
      // Blocks that are finished stay as they are, so that text in them can be selected. A Copy button holds its
      // block's code, which is the same if the elements are.
      const blocks = renderMarkdown(this.answer.text);
      const old = [...this.body.children];
      const firstChanged = blocks.findIndex((block, index) => !block.isEqualNode(old[index]));
      const kept = firstChanged < 0 ? blocks.length : firstChanged;
      old.slice(kept).forEach((block) => block.remove());
      this.body.append(...blocks.slice(kept));
    });
  }
}
