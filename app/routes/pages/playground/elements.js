// The makings of every list. Text reaches the page as text nodes, except through markdown.js.

const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;
const FENCE = /^\s*(```|~~~)[^`]*$/;
const STATEMENT = /^\s*[A-Za-z_][\w.]*(\(| = )/;

/** `kind` is a tag with optional classes, such as "p.warning". Children that are falsy are left out. */
export function element(kind, ...children) {
  const [tag, ...classes] = kind.split("."), made = document.createElement(tag);
  if (classes.length) made.classList.add(...classes);
  for (const child of children.flat()) if (child) made.append(child);
  return made;
}

export function action(label, name, value) {
  const button = Object.assign(element("button.link", label), {value});
  button.dataset.action = name;
  return button;
}

export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** A text runs the way that most of its words do, whatever its first word is. Code runs left to right. */
export function direction(text) {
  if (STATEMENT.test(text)) return "ltr";
  const words = text.match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const lead = 2 * words.filter(word => RIGHT_TO_LEFT.test(word)).length - words.length;
  return lead ? (lead > 0 ? "rtl" : "ltr") : "auto";
}

/** Pieces of text as they are, with a block for each line, so that each can run its own way. */
export function lines(pieces, {decorate = () => {}, code = false} = {}) {
  const block = element("div.text", element("div"));
  for (const piece of pieces) {
    piece.text.split("\n").forEach((text, place) => {
      if (place) block.append(element("div"));
      if (text) decorate(block.lastChild.appendChild(element("span", text)), piece);
    });
  }
  let fenced = false;
  for (const line of block.children) {
    const fence = FENCE.test(line.textContent);
    if (code || fenced || fence) Object.assign(line, {dir: "ltr", className: "code"});
    else line.dir = direction(line.textContent);
    fenced = fenced !== fence;
    if (!line.firstChild) line.append(element("br"));  // a selection copies nothing of an empty block
  }
  return block;
}

export const plain = text => lines([{text}]);
