// Elements for turns and episodes. Text reaches the page as text nodes alone, never as HTML.

const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;
const ENDINGS = {length: "Reached the token limit", stop_sequence: "Reached a stop string"};

/** `kind` is a tag with an optional class, such as "p.warning". Children that are falsy are left out. */
export function element(kind, ...children) {
  const [tag, className] = kind.split("."), made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children.flat()) if (child) made.append(child);
  return made;
}

function action(label, name, value) {
  const button = Object.assign(element("button.link", label), {value});
  button.dataset.action = name;
  return button;
}

/** Each line runs the way that most of its words do, whatever its first word is. */
function lines(pieces, decorate = () => {}) {
  const block = element("div.text", element("div"));
  for (const piece of pieces) {
    piece.text.split("\n").forEach((text, place) => {
      if (place) block.append(element("div"));
      if (text) decorate(block.lastChild.appendChild(element("span", text)), piece);
    });
  }
  for (const line of block.children) {
    const words = line.textContent.match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
    const lead = 2 * words.filter(word => RIGHT_TO_LEFT.test(word)).length - words.length;
    line.dir = lead ? (lead > 0 ? "rtl" : "ltr") : "auto";
  }
  return block;
}

const plain = text => lines([{text}]);
const warning = text => element("p.warning", `⚠ ${text}`);

function folded(name, summary, content, open) {
  return Object.assign(element(`details.${name}`, element("summary", summary), content), {open});
}

/** The longest gap between tokens. The first waits for the whole prompt, and would flatten them. */
export function slowest(tokens) {
  return tokens.slice(tokens.length > 1 ? 1 : 0).reduce((most, {ms}) => Math.max(most, ms), 1);
}

function shaded(reply, part, shade) {
  const top = slowest(reply.tokens);
  const pieces = reply.tokens.map(token => ({...token, text: token[part] ?? ""}));
  return pieces.some(piece => piece.text) && lines(pieces, (span, {ms, chance}) => {
    const heat = {latency: Math.min(1, ms / top) ** 2, probability: 1 - chance, none: 0}[shade];
    span.style.setProperty("--shade", (0.5 * heat).toFixed(2));
    span.title = `${ms.toFixed(1)} ms, ${(100 * chance).toFixed(1)}% likely`;
  });
}

function pictureElement({name, url, ratio}) {
  if (!url) return element("li.faint", `“${name}” was not kept, and the model no longer sees it.`);
  const image = Object.assign(element("img"), {src: url, alt: name, title: name});
  image.style.setProperty("--ratio", ratio);
  return element("li", image);
}

export function thumbnailElement(picture) {
  const item = pictureElement(picture);
  item.append(Object.assign(action("×", "removePicture", picture.id), {ariaLabel: `Remove ${picture.name}`}));
  return item;
}

function toolCall({function: called}) {
  return element("div.call", element("p.faint", "Calls a tool"), element("pre", `${called.name}(${called.arguments})`));
}

function beams(sequences) {
  const row = beam => element("li", element("span.faint", beam.score.toFixed(3)), plain(beam.generated_text));
  return folded("beams", "Beams, with their scores", element("ol", sequences.map(row)), true);
}

function sideBySide(reply, shade) {
  const row = part => element("li", plain(part.source), plain(part.generated_text), part.warnings.map(warning));
  const parts = reply.details?.parts;
  const rows = parts?.map(row) ?? element("li", plain(reply.source), shaded(reply, "text", shade));
  const whole = parts && folded("whole", "The whole result, in the source's layout", shaded(reply, "text", shade));
  return [element("ol.parts", rows), whole];
}

function footer(reply, place) {
  const {finish_reason: reason, seed, memory} = reply.details ?? {};
  const stored = memory?.written ? `Stored in “${memory.memory_id}”` : "Not stored";
  const facts = [
    reply.outcome === "stopped" ? "Stopped" : ENDINGS[reason],
    Number.isSafeInteger(seed) && `Seed ${seed}`,
    reply.remembering && stored,
  ];
  const total = reply.tokens.reduce((sum, {ms}) => sum + ms, 0) / 1000;
  const timing = action(`${reply.tokens.length} tokens in ${total.toFixed(2)} s`, "chart", place);
  return element("p.faint", timing, facts.filter(Boolean).map(fact => ` · ${fact}`));
}

export const activity = reply => (reply.looking ? "Looking at the pictures…" : "Generating…");

export function turnElement(turn, place, shade) {
  if (turn.role !== "assistant") {
    const caption = turn.role === "tool" && element("p.faint", "The tool's result");
    const pictures = turn.pictures?.length > 0 && element("ul.pictures", turn.pictures.map(pictureElement));
    return element(`article.${turn.role}`, caption, pictures, turn.text && plain(turn.text));
  }
  if (turn.result) return element("article.assistant", element("pre", turn.result));
  const {sequences, memory, warnings = []} = turn.details ?? {}, running = turn.outcome === "running";
  const ofParts = turn.details?.parts?.flatMap(part => part.warnings) ?? [];  // shown beside them
  const reasoning = shaded(turn, "reasoning", shade), hidden = memory?.hidden ?? [];
  const recalled = memory?.episodes.map(text => (memory.outdated?.includes(text) ? `${text} (outdated)` : text)) ?? [];
  return element(
    "article.assistant",
    recalled.length > 0 && folded("recalled", "Recalled from the memory", plain(recalled.join("\n")), true),
    hidden.length > 0 && folded("withheld", "Hidden from the memory", plain(hidden.join("\n")), true),
    reasoning && folded("reasoning", "Reasoning", reasoning, true),
    turn.source ? sideBySide(turn, shade) : shaded(turn, "text", shade),
    turn.calls?.map(toolCall),
    sequences?.length > 1 && beams(sequences),
    warnings.filter(text => !ofParts.some(own => text.endsWith(own))).map(warning),
    turn.error && element("p.error", turn.error),
    running ? element(turn.looking ? "p.looking" : "p.faint", activity(turn)) : footer(turn, place),
  );
}

/** Why an episode is not recalled as a current fact, with the button that overrules that. */
function standing({id, kind, hidden, replaced_by: correction}) {
  if (hidden) return [" · Hidden · ", action("Restore", "restore", id)];
  if (kind !== "fact") return [` · A ${kind}, never recalled · `, action("It is a fact", "makeFact", id)];
  return correction !== null && [" · Outdated · ", action("Still true", "makeCurrent", id)];
}

/** An erased one keeps its room, and has no button where "Erase" was, so a second click hits nothing. */
export function episodeElement(episode) {
  const {id, text, created, erased} = episode;
  if (erased) {
    const undo = element("p", action("Put back", "putBack", id));
    return element("li.erased", element("div", plain(text), undo), element("span.faint", "Erased"));
  }
  const when = new Date(created).toLocaleString([], {dateStyle: "medium", timeStyle: "short"});
  const about = element("p.faint", when, standing(episode));
  return element(episode.hidden ? "li.withheld" : "li", element("div", plain(text), about), action("Erase", "erase", id));
}
