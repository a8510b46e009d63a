// All that the page knows, and what follows from it. Only `update` changes it.

import {choices, firstValue} from "./choices.js";

export const emptyPanel = () => ({episodes: [], next: null, count: null, note: "", error: ""});

export const state = {
  info: null,       // the server's last /info, which outlasts an outage
  fixed: {},        // {decoding, limit}: whether the server's operator has set each
  languages: [],    // {code, name, targets} of each language that the model translates
  outage: null,     // why the server takes no request now, as the banner says it
  keyError: null,   // why the server has refused the key that is in the field
  locked: true,     // the server has not accepted that key, or not yet
  caller: null,     // the name of the last key that it did accept
  view: null,
  fields: {},       // the text that the user gave each control, by its name; see `field`
  file: null,       // {name, lineEnd, edited} of the file that the document came from
  pictures: [],     // {id, name, url, ratio} of those for the next message, until the page is left
  reading: 0,       // how many pastes, drops or choices of files are still being read
  callers: {},      // what each has said and been told; see `mine`
  erasures: {},     // by `place`, a mark of the last time that its whole memory was erased
  closed: {},       // the chats that "New chat" ended, by `place`, until the page is left
  erased: {},       // likewise, the episodes that can be put back
  running: null,    // {reply, controller}
  charted: null,    // an earlier reply, chosen for the chart
  error: null,      // {message, field}; without a field it shows above the buttons
  status: "",
  curl: "",
  memory: emptyPanel(),
  memories: {listed: [], next: null},
};

/** What a control shows, which is also what is sent: the user's value if this server offers it. */
export function field(name) {
  const given = state.fields[name] ?? firstValue(name, state), offered = choices(name, state, field);
  if (!offered || offered.some(({value}) => value === given)) return given ?? "";
  return (offered.find(each => each.preferred) ?? offered[0])?.value ?? "";
}

export const memoryId = () => (state.info?.features?.memory ? field("memory_id").trim() : "");
export const chatName = () => `/${memoryId()}`;  // no id, such as `__proto__`, is a key by itself
export const replyName = () => state.view + (state.view === "text" && memoryId() ? chatName() : "");
export const place = () => `${state.caller}:${memoryId()}`;
export const turns = () => mine().chats[chatName()] ?? [];
export const shownTurns = () => (state.view === "chat" ? turns() : mine().replies[replyName()] ?? []);
export const lastReply = () => shownTurns().findLast(turn => turn.role === "assistant");
export const ready = () => Boolean(state.info) && !state.locked && !state.outage;

/** A turn's picture without a `url` is only a name: it was too large to save, or was refused. */
export const picturesOf = turns => turns.flatMap(turn => turn.pictures ?? []).filter(each => each.url);

/** The caller's chat for each memory id, so that none hears another's, and each other view's reply. */
export function mine() {
  const none = {chats: {}, replies: {}};
  return state.caller === null ? none : (state.callers[`:${state.caller}`] ??= none);
}

export function becomeCaller(name) {
  if (name !== state.caller) state.charted = null;
  state.caller = name;
  for (const kind of ["chats", "replies"]) {  // as saved before they were filed by caller
    Object.assign(mine()[kind], state[kind]);
    delete state[kind];
  }
}

/** A turn's tool calls, without those that a limit cut short or that the user skipped. */
export function callsOf(turn) {
  const calls = turn?.details?.finish_reason === "eos_token" && turn.calls?.slice(0, turn.skippedFrom);
  return calls?.length ? calls : undefined;
}

/** The first tool call of the chat's last reply that has no result yet. */
export function openCall() {
  const last = turns().findLastIndex(turn => turn.role !== "tool");
  return callsOf(turns()[last])?.[turns().length - 1 - last];
}

let render = () => {}, frame = 0;

export function onChange(listener) {
  (render = listener)();
}

/** Change the state, and show it. With `soon`, changes that come together are shown once. */
export function update(change, soon = false) {
  change();
  cancelAnimationFrame(frame);
  if (soon) frame = requestAnimationFrame(() => render());
  else render();
}
