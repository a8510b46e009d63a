// What an empty control stands for. The page shows the server's defaults, and does not send them:
// the server fits its defaults to a request, but never overrules a value that was sent.

import {field, memoryId, state} from "./state.js";

export const NUMBERS_OF_METHOD = {
  greedy: [], sampling: ["temperature", "top_p", "top_k", "seed"], beams: ["num_beams"],
};
const USUAL = {temperature: 1, top_p: 1, top_k: 0, no_repeat_ngram_size: 0, seed: "random", max_new_tokens: "none"};
const CHAT_TOKENS = 256;  // in place of the memory backend's 20, which would cut most replies

const defaults = () => state.info?.default_parameters ?? {};

export function translating() {
  const features = state.info?.features;
  if (!features?.languages) return false;
  return state.view === "document" ? field("task") === "translate" : state.view === "text" && features.translator;
}

/** The way of decoding that is in effect. */
export function method() {
  if (field("decoding")) return field("decoding");
  if (translating() && state.info.features.chat && !state.fixed.decoding) return "greedy";
  return defaults().do_sample ? "sampling" : defaults().num_beams > 1 ? "beams" : "greedy";
}

/** The value of an empty control that the page must send, since the server's default is another. */
export function pageDefault(name) {
  if (name === "num_beams" && field("decoding")) return placeholder(name);
  const cutsChats = state.view === "chat" && state.info?.features.memory && !state.fixed.limit;
  return name === "max_new_tokens" && cutsChats ? CHAT_TOKENS : undefined;
}

/** The value that an empty control stands for. */
export function placeholder(name) {
  const own = defaults()[name];
  if (name === "max_new_tokens" && pageDefault(name)) return pageDefault(name);
  if (name === "num_beams") return own > 1 ? own : Math.min(4, state.info?.max_beams ?? 4);
  if (name === "max_new_tokens" && state.view === "document" && !state.fixed.limit) return "automatic";
  return (name === "temperature" ? own || null : own) ?? USUAL[name];
}

/** How the server's defaults differ for a question that recalled facts answer. */
function aboutAnswers() {
  if (!(state.view === "chat" && memoryId() && state.info.features.recall)) return "";
  const filtered = method() === "sampling" && ["temperature", "top_p", "top_k"].some(name => field(name).trim());
  const greedy = !field("decoding") && !filtered && !state.fixed.decoding;
  return greedy && method() !== "greedy" ? "An answer from the memory is decoded greedily." : "";
}

export function defaultsNote() {
  const how = {greedy: "decodes greedily", sampling: "samples", beams: "uses beam search"}[method()];
  return [
    !field("decoding") && `The server ${how}.`,
    "Values in italics are the defaults.",
    state.view === "document" && "The token limit holds for each part of the document.",
    aboutAnswers(),
  ].filter(Boolean).join(" ");
}
