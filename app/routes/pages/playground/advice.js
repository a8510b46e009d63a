// The server's errors and warnings in the page's terms. The server names the API's fields and its own
// settings, and advises options that the page does not have.

import {Problem} from "./server.js";
import {picturesOf, state, turns} from "./state.js";

const LABELS = {
  max_new_tokens: "Token limit", no_repeat_ngram_size: "No-repeat size", num_beams: "Beams",
  temperature: "Temperature", top_p: "Top-p", top_k: "Top-k", seed: "Seed", adapter_id: "Adapter",
  memory_id: "Memory id", update_rule: "Update rule", tools: "Tools", tool_choice: "Tool choice",
  src_lang: "From", tgt_lang: "To", format: "Format", split: "Split into", prefix: "Instruction",
};
const TEXTS = {
  inputs: "the text", input: "the lines", documents: "the lines", query: "the text to compare",
  "details.parts": "the list of parts",
};
const FIELD = /`(?:parameters\.)?([\w.]+)`/g;

const count = number => number.toLocaleString("en");

function tooLong() {
  const {info, view} = state, most = Math.min(info.max_input_tokens, info.max_total_tokens);
  const room = `the model, which reads ${count(info.features.seq2seq ? info.max_input_tokens : most)} tokens at most`;
  if (view === "document") return `The instruction leaves no room for the text in ${room}. Shorten the instruction.`;
  if (view === "text") return `The prompt is too long for ${room}. Shorten it, or use the Document view, which works in parts.`;
  const pictures = picturesOf(turns()).length + state.pictures.length ? ", or send fewer pictures" : "";
  return turns().length
    ? `The chat has grown too long for ${room}. Press “New chat”, or shorten your message${pictures}.`
    : `The message is too long for ${room}. Shorten it${pictures || ", or use the Document view, which works in parts"}.`;
}

const ADVICE = [
  [/MAX_INPUT_TOKENS|MAX_TOTAL_TOKENS|no room for a part|too many for a conversation/, tooLong],
  [/MAX_BATCH_TOTAL_TOKENS|MAX_REPLY_TOKENS/, () =>
    "The server has no room for so long a reply to this text. Shorten the text, or lower “Token limit” or “Beams”."],
  [/MAX_DOCUMENT_CHARACTERS/, () =>
    `A document can have ${count(state.info.max_document_characters)} characters at most. Send it in pieces.`],
  [/PAYLOAD_LIMIT/, () => "This is more than the server takes in one request. Send less at once."],
  [/`num_return_sequences` cannot be combined/, () =>
    "Beams can be listed for one sentence only. Send one sentence, or use the Document view."],
  [/no token to choose/, () => "The settings leave the model no token to choose. Raise “No-repeat size”, or set it to 0."],
  [/^(?!.*import).*MAX_EPISODES/, () => "This memory is full. Erase some sentences in the Memory view, or enter another memory id."],
  [/MAX_MEMORIES/, () => "The server has no room for another memory. Erase one in the Memory view."],
  [/overloaded/i, () => "The server is busy with other requests. Send again in a moment."],
];

/** A sentence of the server's, with each field under its label. */
export function reworded(message) {
  const label = (whole, name) => {
    const control = name.split(".")[0];
    return TEXTS[name] ?? TEXTS[control] ?? (LABELS[control] ? `“${LABELS[control]}”` : whole);
  };
  const text = message.replace("Input validation error: ", "").replace(/ \([A-Z]+(_[A-Z]+)+\)/g, "")
    .replace(/[;,] (split it, )?(or )?set `(truncate|split)`[^.]*/, "").replace(FIELD, label);
  return text.replace(/^./, initial => initial.toUpperCase()).replace(/[^.!?]$/, "$&.");
}

/** A failure as the page tells it, with the control that is at fault. */
export function advised(error) {
  if (!(error instanceof Problem)) return new Problem("The reply broke off.");
  if (error.outage && !error.status) return new Problem("The request did not get through. Try again.");
  if (state.view === "handler") return error;  // whose user writes the API's fields
  const advice = ADVICE.find(([pattern]) => pattern.test(error.message))?.[1];
  if (advice) return new Problem(advice());
  const named = [...error.message.matchAll(FIELD)][0]?.[1].split(".")[0];
  return new Problem(reworded(error.message), {field: error.field ?? (named in LABELS ? named : undefined)});
}
