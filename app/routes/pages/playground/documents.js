// The files of the document view: the one that is opened, and its result.

import {translating} from "./defaults.js";
import {copy, download} from "./files.js";
import {Problem} from "./server.js";
import {field, lastReply, state, update} from "./state.js";

const SUFFIXES = {text: ["txt", "text"], markdown: ["md", "markdown"], html: ["html", "htm", "xhtml"]};
const FOR_THE_COMMAND = /^(srt|vtt|pot?|do[ct][xm])$/;

const nameParts = name => /^(.*?)(?:\.([^.]*))?$/s.exec(name).slice(1).map(part => part ?? "");

function decoded(bytes) {
  const encoding = {"255,254": "utf-16le", "254,255": "utf-16be"}[bytes.slice(0, 2)] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, {fatal: true}).decode(bytes);
    if (!text.includes("\0")) return text;
  } catch { /* refused below */ }
  throw new Problem("It is not text in UTF-8. Save it as UTF-8, and open it again.");
}

async function read(file) {
  const suffix = nameParts(file.name)[1].toLowerCase(), most = state.info.max_document_characters;
  const format = suffix ? Object.keys(SUFFIXES).find(each => SUFFIXES[each].includes(suffix)) : "text";
  if (!format) {
    const command = FOR_THE_COMMAND.test(suffix) ? ` The command “tokenmill translate” takes .${suffix} files.` : "";
    throw new Problem(`This page opens plain text, Markdown and HTML.${command}`);
  }
  // No character has over four bytes, so a larger file need not be read.
  const text = file.size <= 4 * most + 4 && decoded(new Uint8Array(await file.arrayBuffer()));
  if (text === false || [...text].length > most) {
    throw new Problem(`A document can have ${most.toLocaleString("en")} characters at most.`);
  }
  return {format, text};
}

export async function openDocument(file) {
  try {
    const {format, text} = await read(file), typed = field("document").trim() && (state.file?.edited ?? true);
    if (typed && !confirm(`Replace your text with “${file.name}”?`)) return;
    update(() => {
      Object.assign(state.fields, {format, document: text.replace(/\r\n?/g, "\n")});  // as a text area has it
      state.file = {name: file.name, lineEnd: text.includes("\r\n") ? "\r\n" : "\n", edited: false};
      Object.assign(state, {error: null, status: "", curl: ""});
    });
  } catch (error) {
    const reason = error instanceof Problem ? error.message : "It cannot be read.";
    update(() => (state.error = new Problem(`“${file.name}” was not opened. ${reason}`)));
  }
}

/** The file that the document's result will be, such as letter.de.md. */
export function resultFile() {
  const [stem, suffix] = nameParts(state.file?.name ?? "document");
  const [format, mark] = translating() ? [field("format"), field("tgt_lang")] : ["text", "result"];
  const fitting = SUFFIXES[format].includes(suffix.toLowerCase()) ? suffix : SUFFIXES[format][0];
  return {name: `${stem}.${mark}.${fitting}`, format, lineEnd: state.file?.lineEnd ?? "\n"};
}

export const documentActions = {
  chooseDocument: () => document.getElementById("document-file").click(),
  copyDocument: () => copy(lastReply().text),
  downloadDocument: () => {
    const {text, file = resultFile()} = lastReply();
    download(file.name, text.replaceAll("\n", file.lineEnd));
  },
};
