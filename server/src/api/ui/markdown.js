// The Markdown that chat models write, as elements. HTML in it stays text, and an image becomes a link.
// An answer is rendered while it grows, so a code block needs no closing fence.

const MAX_NESTING = 12;

const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;

// Each span has a limit on its length, so that a long text of unclosed marks cannot freeze the page.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[^]{0,2000}?[^`])\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<address>https?:\/\/[^\s<>"'`*]{0,2000}[^\s<>"'`*.,;:!?)\]])/,
    /\*\*(?!\s)(?<strong>[^]{0,2000}?\S)\*\*(?!\*)/,
    /(?<!\w)__(?!\s)(?<lowStrong>[^]{0,2000}?\S)__(?!\w)/,
    /(?<![\w*])\*(?![\s*])(?<em>[^*]{0,2000}?[^\s*])\*/,
    /(?<!\w)_(?![\s_])(?<lowEm>[^_]{0,2000}?[^\s_])_(?!\w)/,
    /~~(?!\s)(?<struck>[^]{0,2000}?\S)~~/,
  ].map((part) => part.source).join("|"),
  "g",
);

function link(address, label, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return source;
  return element("a", { href: address, target: "_blank", rel: "noreferrer" }, label);
}

function inlineSpan(match, depth) {
  const { escaped, code, label, target, address, strong, lowStrong, em, lowEm, struck } = match.groups;
  const inner = (text) => renderInline(text, depth + 1);
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (target) return link(target, label ? inner(label) : target, match[0]);
  if (address) return link(address, address, address);
  if (strong || lowStrong) return element("strong", {}, inner(strong ?? lowStrong));
  if (struck) return element("del", {}, inner(struck));
  return element("em", {}, inner(em ?? lowEm));
}

function renderInline(text, depth = 0) {
  if (depth > MAX_NESTING) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), inlineSpan(match, depth));
    end = match.index + match[0].length;
  }
  nodes.push(text.slice(end));
  return nodes;
}

const indentOf = (line) => line.length - line.trimStart().length;
const unindent = (line, most) => line.slice(Math.min(most, indentOf(line)));

/** Takes lines off the front of `lines` for as long as they pass `test`. */
function takeWhile(lines, test) {
  const end = lines.findIndex((line, index) => !test(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

// Each of these functions takes one block off the front of `lines`.

function takeCode(lines) {
  const [, indent, fence, language] = lines.shift().match(FENCE);
  const closing = new RegExp(`^\\s*${fence}${fence[0]}*\\s*$`);
  const code = takeWhile(lines, (line) => !closing.test(line)).map((line) => unindent(line, indent.length)).join("\n");
  lines.shift();
  const bar = element("div", {}, element("small", {}, language), copyButton(code));
  return element("div", { className: "code" }, bar, element("pre", {}, element("code", {}, code)));
}

function takeList(lines, depth) {
  const [, indent, start] = lines[0].match(ITEM);
  const list = start ? element("ol", { start: Number(start) }) : element("ul");
  const isSibling = (item) => item && item[1].length <= indent.length + 1 && !item[2] === !start;
  while (lines.length && isSibling(lines[0].match(ITEM)) && !RULE.test(lines[0])) {
    const marker = lines[0].match(ITEM)[0];
    const first = lines.shift().slice(marker.length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    list.append(element("li", {}, renderBlocks([first, ...rest.map((line) => unindent(line, marker.length))], depth + 1)));
  }
  return list;
}

function takeTable(lines) {
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", {}, cells(line).map((cell) => element(tag, {}, renderInline(cell.trim()))));
  const [head] = lines.splice(0, 2);
  const body = takeWhile(lines, (line) => line.includes("|"));
  return element("table", {}, row(head, "th"), body.map((line) => row(line, "td")));
}

const startsTable = (lines, index) => lines[index].includes("|") && TABLE_RULE.test(lines[index + 1] ?? "");

function takeBlock(lines, depth) {
  const line = lines[0];
  if (FENCE.test(line)) return takeCode(lines);
  if (HEADING.test(line)) {
    const [, marks, title] = lines.shift().match(HEADING);
    return element(`h${marks.length}`, {}, renderInline(title));
  }
  if (RULE.test(line)) {
    lines.shift();
    return element("hr");
  }
  if (QUOTE.test(line)) {
    const quoted = takeWhile(lines, (next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
    return element("blockquote", {}, renderBlocks(quoted, depth + 1));
  }
  if (ITEM.test(line)) return takeList(lines, depth);
  if (startsTable(lines, 0)) return takeTable(lines);
  const startsBlock = (next, index) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(next)) || startsTable(lines, index);
  const paragraph = takeWhile(lines, (next, index) => next.trim() && !startsBlock(next, index));
  return element("p", {}, renderInline(paragraph.join("\n")));
}

function renderBlocks(lines, depth) {
  if (depth > MAX_NESTING) return [element("p", {}, lines.join("\n"))];
  const blocks = [];
  while (lines.length) {
    if (lines[0].trim()) blocks.push(takeBlock(lines, depth));
    else lines.shift();
  }
  return blocks;
}

function renderMarkdown(text) {
  return renderBlocks(text.split(/\r?\n/), 0);
}
