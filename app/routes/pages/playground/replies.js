// The elements of turns: what the user said, and each view's reply.

import {reworded} from "./advice.js";
import {action, counted, element, lines, plain} from "./elements.js";
import {markdown} from "./markdown.js";

const FEW = 3;  // warnings that may stand unfolded above a document's result

const warning = text => element("p.warning", `⚠ ${reworded(text)}`);

function folded(name, summary, content, open = true) {
  return Object.assign(element(`details.${name}`, element("summary", summary), content), {open});
}

/** The longest gap between tokens. The first waits for the whole prompt, and would flatten them. */
export function slowest(tokens) {
  return tokens.slice(tokens.length > 1 ? 1 : 0).reduce((most, {ms}) => Math.max(most, ms), 1);
}

/** A reply's "text" or its "reasoning", as the switch above the replies asks. */
function written(reply, part, display) {
  const pieces = reply.tokens.map(token => ({...token, text: token[part] ?? ""}));
  const text = pieces.map(piece => piece.text).join(""), top = slowest(reply.tokens);
  // A plain prompt's continuation may start anywhere, such as within code, so it is no Markdown.
  const format = reply.file ? reply.file.format : reply.view === "text" ? "text" : "markdown", code = format === "html";
  if (!text.trim()) return null;
  if (display === "formatted") return format === "markdown" ? markdown(text) : lines([{text}], {code});
  return lines(pieces, {code, decorate(span, {ms, chance}) {
    const heat = display === "latency" ? Math.min(1, ms / top) ** 2 : 1 - chance;
    span.style.setProperty("--shade", (0.5 * heat).toFixed(2));
    span.title = `${ms.toFixed(1)} ms, ${(100 * chance).toFixed(1)}% likely`;
  }});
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

function toolCall({function: called}, skipped) {
  const caption = skipped ? "You skipped this call, and the model no longer sees it" : "The model calls a tool";
  return element("div.call", element("p.faint", caption), element("pre", `${called.name}(${called.arguments})`));
}

function beams(sequences) {
  const row = beam => element("li", element("span.faint", beam.score.toFixed(3)), plain(beam.generated_text));
  return folded("beams", "Beams, with their scores", element("ol", sequences.map(row)));
}

function scores({caption, rows}) {
  const row = ({text, score}) => {
    const bar = element("div.bar");
    bar.style.setProperty("--share", `${100 * Math.max(0, score)}%`);
    return element("li", element("b", score.toFixed(3)), bar, plain(text));
  };
  return [element("p.faint", caption), element("ol.scores", rows.map(row))];
}

/** Each of a reply's warnings, with its part if it has one. The server's own list repeats only the first parts'. */
export function warningsOf(reply) {
  const {warnings = [], parts = []} = reply?.details ?? {};
  const ofParts = parts.flatMap((part, place) => part.warnings.map(text => ({text, part, number: place + 1})));
  const repeats = text => text.includes("`details.parts`") || ofParts.some(own => text.endsWith(own.text));
  return [...warnings.filter(text => !repeats(text)).map(text => ({text})), ...ofParts];
}

function doubts(warnings) {
  const row = ({text, part, number}) => element(
    "li", part && element("p.faint", `Part ${number}`), part && plain(part.source), warning(text));
  const list = element("ul", warnings.map(row));
  return folded("doubts", counted(warnings.length, "warning"), list, warnings.length <= FEW);
}

function sideBySide(parts) {
  const row = part => element("li", plain(part.source), plain(part.generated_text), part.warnings.map(warning));
  const fold = folded("parts", `${counted(parts.length, "part")}, each beside its source`, null, false);
  // A book has thousands of parts, which are made only if somebody looks.
  fold.addEventListener("toggle", () => fold.append(element("ol", parts.map(row))), {once: true});
  return fold;
}

function footer(reply, place) {
  const {finish_reason: reason, seed, memory} = reply.details ?? {};
  const facts = [
    reply.outcome === "stopped" && "Stopped",
    reason === "length" && "Cut at the token limit",
    reason === "stop_sequence" && "Ended at a stop string",
    Number.isSafeInteger(seed) && `Seed ${seed}`,
    reply.remembering && (memory?.written ? `Stored in “${memory.memory_id}”` : "Not stored"),
  ];
  const total = reply.tokens.reduce((sum, {ms}) => sum + ms, 0) / 1000;
  const summary = `${counted(reply.tokens.length, "token")} in ${total.toFixed(2)} s`;
  const timing = reply.file ? summary : Object.assign(action(summary, "chart", place), {title: "Chart this reply"});
  const copy = !reply.file && reply.text && [" · ", action("Copy", "copyReply", place)];
  return element("p.faint", timing, facts.filter(Boolean).map(fact => ` · ${fact}`), copy);
}

export function activity({looking, view}) {
  return looking ? "Looking at the pictures…" : view === "compare" ? "Comparing…" : "Generating…";
}

export function turnElement(turn, place, display) {
  if (turn.role !== "assistant") {
    const caption = turn.role === "tool" && element("p.faint", "The tool's result");
    const pictures = turn.pictures?.length > 0 && element("ul.pictures", turn.pictures.map(pictureElement));
    return element(`article.${turn.role}`, caption, pictures, turn.text && plain(turn.text));
  }
  if (turn.result) return element("article.assistant", element("pre", turn.result));
  if (turn.ranking) return element("article.assistant", scores(turn.ranking));
  const {sequences, memory, parts} = turn.details ?? {}, warnings = warningsOf(turn);
  const reasoning = written(turn, "reasoning", display), hidden = memory?.hidden ?? [];
  const recalled = memory?.episodes.map(text => (memory.outdated?.includes(text) ? `${text} (outdated)` : text)) ?? [];
  return element(
    "article.assistant",
    turn.file && warnings.length > 0 && doubts(warnings),
    turn.file && parts?.length > 0 && sideBySide(parts),
    recalled.length > 0 && folded("recalled", "Recalled from the memory", plain(recalled.join("\n"))),
    hidden.length > 0 && folded("withheld", "Now hidden in the memory", plain(hidden.join("\n"))),
    reasoning && folded("reasoning", "Reasoning", reasoning),
    written(turn, "text", display),
    turn.calls?.map((call, number) => toolCall(call, number >= turn.skippedFrom)),
    sequences?.length > 1 && beams(sequences),
    !turn.file && warnings.map(({text}) => warning(text)),
    turn.error && element("p.error", turn.error),
    turn.outcome === "running" ? element(turn.looking ? "p.looking" : "p.faint", activity(turn)) : footer(turn, place),
  );
}
