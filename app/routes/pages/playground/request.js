// From the controls to a request. What the user has chosen is sent, and nothing else.

import {comparison} from "./compare.js";
import {conditions} from "./conditions.js";
import {NUMBERS_OF_METHOD, method, pageDefault} from "./defaults.js";
import {Problem} from "./server.js";
import {callsOf, field, memoryId, state} from "./state.js";

const LONGEST_MEMORY_ID = 128;
const DECIMALS = {
  temperature: [value => value >= 0, "Enter a number of 0 or more."],
  top_p: [value => value > 0 && value <= 1, "Enter a number above 0, up to 1."],
};

function wholeNumber(name, text) {
  const [least, most] = {
    max_new_tokens: [1], num_beams: [1, state.info.max_beams], no_repeat_ngram_size: [0, 1024], seed: [0, 2n ** 64n - 1n],
  }[name] ?? [0];
  const value = /^\d+$/.test(text) ? BigInt(text) : -1;  // a seed has more digits than a float keeps
  if (value >= least && !(value > most)) return value;
  throw new Problem(`Enter a whole number ${most ? `from ${least} to ${most}` : `of ${least} or more`}.`, {field: name});
}

function number(name) {
  const text = field(name).trim();
  if (!text) return pageDefault(name);
  if (!DECIMALS[name]) return wholeNumber(name, text);
  const [fits, advice] = DECIMALS[name], value = Number(text.replace(",", "."));  // some keypads have no point
  if (Number.isFinite(value) && fits(value)) return value;
  throw new Problem(advice, {field: name});
}

function json(name) {
  try {
    return JSON.parse(field(name));
  } catch (error) {
    throw new Problem(`This is not JSON: ${error.message}`, {field: name});
  }
}

/** Why the memory id cannot be used, if that is so. It has to be part of an address. */
export function memoryIdProblem() {
  const id = memoryId(), {length} = [...id];
  const reason = length > LONGEST_MEMORY_ID ? `A memory id can have ${LONGEST_MEMORY_ID} characters, and this one has ${length}.`
    : /^\.\.?$|[/\0-\x1f\x7f]/.test(id) && 'A memory id cannot be "." or "..", or have a slash or a tab.';
  return reason && new Problem(reason, {field: "memory_id"});
}

function toolParameters(turns) {
  // A call that is required after its own result would be made for ever.
  const answered = field("tool_choice") === "required" && turns.at(-1)?.role === "tool";
  const choice = answered ? "none" : field("tool_choice");
  return {tools: json("tools"), tool_choice: choice, parallel_tool_calls: choice === "required" ? false : undefined};
}

function parameters(turns) {
  const on = conditions(), given = {details: true};
  const texts = names => names.forEach(name => (given[name] = field(name).trim() || undefined));
  if (field("decoding")) given.do_sample = field("decoding") === "sampling";
  for (const name of ["max_new_tokens", "no_repeat_ngram_size", ...NUMBERS_OF_METHOD[method()]]) {
    given[name] = number(name);
  }
  if (on.adapters) texts(["adapter_id"]);
  if (on.memoryId && memoryIdProblem()) throw memoryIdProblem();
  if (on.memoryId) texts(["memory_id", "update_rule"]);
  else if (state.info.features.memory) given.use_memory = false;
  if (on.chat && on.tools) Object.assign(given, toolParameters(turns));
  if (on.chat && state.info.features.reasoning) given.separate_reasoning = true;
  if (on.translating) texts(["src_lang", "tgt_lang"]);
  if (on.formats) Object.assign(given, {split: "sentences", format: field("format")});
  if (on.instructing) {
    // The server adds no space of its own, and one at the end of a field cannot be seen.
    Object.assign(given, {split: field("split"), prefix: field("prefix").replace(/\S$/, "$& ") || undefined});
  }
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

/** The route, and the body as JSON text. `turns` ends with what is to be answered. */
export function request(turns) {
  const {view, info} = state;
  if (view === "compare") return comparison();
  if (view === "handler") {
    json("body");  // only to check it, since parsing would round long numbers
    return {path: "generate", body: field("body")};
  }
  const chat = view === "chat" ? messages(turns) : [{role: "user", content: turns[0].text}];
  const inputs = view === "text" || !info.features.chat ? turns[0].text : chat;
  const members = Object.entries(parameters(turns)).filter(([, value]) => value !== undefined).map(
    ([name, value]) => `"${name}":${typeof value === "bigint" ? value : JSON.stringify(value)}`);
  return {path: "generate", body: `{"inputs":${JSON.stringify(inputs)},"parameters":{${members}}}`};
}

export function curlCommand({path, body}) {
  const quoted = text => `'${text.replaceAll("'", "'\\''")}'`;
  const key = field("key") ? ' -H "Authorization: Bearer $API_KEY"' : "";
  // Linux refuses an argument of over 128 kB.
  const data = body.length > 40_000 ? `--data-binary @- <<'EOF'\n${body}\nEOF` : `-d ${quoted(body)}`;
  return `curl ${quoted(new URL(path, location).href)}${key} ${data}`;
}

/** Laying out megabytes of base64 would freeze the page. */
export const abridged = command => command.replace(/(;base64,[\w+/]{24})[\w+/=]+/g, "$1…");
