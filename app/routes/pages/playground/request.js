// From the controls to a request. What shows as being in use is sent, and nothing else.

import {Problem} from "./server.js";
import {callsOf, conditions, field, memoryId, state} from "./state.js";

export const NUMBERS_OF_METHOD = {
  greedy: [], sampling: ["temperature", "top_p", "top_k", "seed"], beams: ["num_beams"],
};
const USUAL = {temperature: 1, top_p: 1, top_k: 0, no_repeat_ngram_size: 0, seed: "random"};

/** The value that an empty control stands for. */
export function placeholder(name) {
  const own = state.info?.default_parameters?.[name];
  if (name === "num_beams") return own > 1 ? own : Math.min(4, state.info?.max_beams ?? 4);
  return (name === "temperature" ? own || null : own) ?? USUAL[name] ?? "";
}

function number(name) {
  const text = field(name).trim();
  if (/^\d+$/.test(text)) return BigInt(text);  // a seed has more digits than a float keeps
  if (!text) return name === "num_beams" ? placeholder(name) : undefined;
  if (!Number.isFinite(Number(text))) throw new Problem("Enter a number.", {field: name});
  return Number(text);
}

function json(name) {
  try {
    return JSON.parse(field(name));
  } catch (error) {
    throw new Problem(`This is not JSON: ${error.message}`, {field: name});
  }
}

/** Why this id cannot be part of an address, if that is so. */
export function memoryIdProblem() {
  const unfit = /^\.\.?$|\//.test(memoryId());
  return unfit && new Problem('An id cannot be "." or "..", or have a slash.', {field: "memory_id"});
}

function parameters() {
  const on = conditions(), method = field("method"), given = {details: true};
  const texts = names => names.forEach(name => (given[name] = field(name).trim() || undefined));
  given.do_sample = method === "sampling";
  for (const name of ["max_new_tokens", "no_repeat_ngram_size", ...NUMBERS_OF_METHOD[method]]) {
    given[name] = number(name);
  }
  if (on.languages) texts(["src_lang", "tgt_lang"]);
  if (on.adapters) texts(["adapter_id"]);
  if (on.memoryId && memoryIdProblem()) throw memoryIdProblem();
  if (on.memoryId) texts(["memory_id", "update_rule"]);
  else if (state.info.features.memory) given.use_memory = false;
  if (on.chat && on.tools) Object.assign(given, {tools: json("tools"), tool_choice: field("tool_choice")});
  if (given.tool_choice === "required") given.parallel_tool_calls = false;
  if (on.chat && state.info.features.reasoning) given.separate_reasoning = true;
  if (on.document) Object.assign(given, {split: field("split"), prefix: field("prefix") || undefined});
  const writes = on.memoryId && given.update_rule !== "none";
  if (!writes && !on.document) given.num_return_sequences = given.num_beams;  // to show every beam
  return given;
}

function content({text, pictures}) {
  if (!pictures?.length) return text;
  // A word stands for one that is gone, so that a turn which had nothing else is not empty.
  const part = ({url}) => (url ? {type: "image_url", image_url: {url}} : {type: "text", text: "[picture]"});
  return pictures.map(part).concat(text.trim() ? {type: "text", text} : []);
}

function messages(turns) {
  const system = field("system").trim() ? [{role: "system", content: field("system")}] : [];
  const said = turns.filter(turn => turn.text || turn.pictures?.length || callsOf(turn));
  return system.concat(said.map(
    turn => ({role: turn.role, content: content(turn), tool_calls: callsOf(turn), tool_call_id: turn.callId})));
}

/** The body as JSON text. `turns` ends with what is to be answered. */
export function requestBody(turns) {
  const {view, info} = state;
  if (view === "handler") {
    json("body");  // only to check it, since parsing would round long numbers
    return field("body");
  }
  const chat = view === "chat" ? messages(turns) : [{role: "user", content: turns[0].text}];
  const inputs = view === "text" || !info.features.chat ? turns[0].text : chat;
  const members = Object.entries(parameters()).filter(([, value]) => value !== undefined).map(
    ([name, value]) => `"${name}":${typeof value === "bigint" ? value : JSON.stringify(value)}`);
  return `{"inputs":${JSON.stringify(inputs)},"parameters":{${members}}}`;
}

export function curlCommand(body) {
  const quoted = text => `'${text.replaceAll("'", "'\\''")}'`;
  const key = field("key") ? ' -H "Authorization: Bearer $API_KEY"' : "";
  // Linux refuses an argument of over 128 kB.
  const data = body.length > 40_000 ? `--data-binary @- <<'EOF'\n${body}\nEOF` : `-d ${quoted(body)}`;
  return `curl ${quoted(new URL("generate", location).href)}${key} ${data}`;
}

/** Laying out megabytes of base64 would freeze the page. */
export const abridged = command => command.replace(/(;base64,[\w+/]{24})[\w+/=]+/g, "$1…");
