// A model's Markdown as elements that run nothing and load nothing. The parser writes HTML and pictures
// as text, the sanitizer keeps only the tags below, and the page's content security policy backs both.

import {direction, element, plain} from "./elements.js";
import {Marked} from "./vendor/marked.esm.js";
import "./vendor/purify.min.js";

const BLOCKS = ["p", "h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "li", "blockquote", "table", "th", "td"];
const ALLOWED = {
  ALLOWED_TAGS: [...BLOCKS, "thead", "tbody", "tr", "pre", "code", "a", "em", "strong", "del", "br", "hr"],
  ALLOWED_ATTR: ["href", "start", "align"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ALLOW_DATA_ATTR: false,  // `data-action` would make a reply's words one of the page's buttons
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new Marked({
  breaks: true,
  // A tokenizer that finds nothing leaves HTML to be escaped like any other text.
  tokenizer: {html() {}, tag() {}},
  renderer: {
    checkbox: ({checked}) => (checked ? "☑ " : "☐ "),
    image({href, text}) {
      const label = `[picture${text && ": "}${text}]`;
      return this.link({href, text: label, tokens: [{type: "text", raw: label, text: label}]});
    },
  },
});

/** Give each line of a paragraph a block, so that each can run its own way. */
function divide(paragraph) {
  const blocks = [element("span.line")];
  for (const node of [...paragraph.childNodes]) {
    if (node.nodeName === "BR") blocks.push(element("span.line"));
    else blocks.at(-1).append(node);
  }
  paragraph.replaceChildren(...blocks);
}

function prose(block) {
  const copy = block.cloneNode(true);
  for (const code of copy.querySelectorAll("code")) code.remove();
  return copy.textContent;
}

export function markdown(text) {
  let html;
  try {
    html = parser.parse(text);
  } catch {  // nested too deeply for the parser's stack
    return plain(text);
  }
  const root = element("div.text.markdown", DOMPurify.sanitize(html, ALLOWED)), all = x => root.querySelectorAll(x);
  all("p:has(> br)").forEach(divide);
  for (const block of all([...BLOCKS, ".line"].join())) block.dir = direction(prose(block));
  for (const item of all("li")) item.removeAttribute("dir");  // its mark stays on the side of its list's indent
  for (const code of all("pre, code")) code.dir = "ltr";
  for (const link of all("a")) {
    if (link.href) Object.assign(link, {title: link.href, target: "_blank", rel: "noopener noreferrer"});
    else link.replaceWith(...link.childNodes);
  }
  return root;
}
