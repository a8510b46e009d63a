// All that the page knows, and what follows from it. Only `update` changes it.

import {PLAYGROUND_STORAGE as STORAGE, keptKey, removeLastingKeys} from "./key.js";

const KEPT = ["fields", "view", "callers", "chats", "replies", "model"];

removeLastingKeys();

export const state = {
  info: null,       // the server's /info, while it answers
  locked: false,    // the server has not accepted the key that is in the field
  caller: null,     // the name of the last key that it did accept
  model: null,      // that which `fields` were last fitted to
  view: "chat",
  fields: {},       // each control's text, by its name
  pictures: [],     // {id, name, url, ratio} of those for the next message, until the page is left
  reading: 0,       // how many pastes, drops or choices of files are still being read
  callers: {},      // what each has said and been told; see `mine`
  closed: {},       // the chats that "New chat" ended, by `place`, until the page is left
  erased: {},       // likewise, the episodes that can be put back
  running: null,    // {reply, controller}
  charted: null,    // an earlier reply, chosen for the chart
  error: null,      // {message, field}; without a field it shows above the buttons
  status: "",
  curl: "",
  memory: {episodes: [], next: null, note: "", error: ""},
  ...JSON.parse(localStorage.getItem(STORAGE) ?? "{}"),
};

const INITIAL_FIELDS = {
  shade: "latency", split: "sentences", tool_choice: "auto", body: '{"inputs": "Good morning."}',
};
state.fields = {...INITIAL_FIELDS, ...state.fields, key: keptKey()};

export const field = name => state.fields[name] ?? "";
export const memoryId = () => (state.info?.features?.memory ? field("memory_id").trim() : "");
export const chatName = () => `/${memoryId()}`;  // no id, such as `__proto__`, is a key by itself
export const replyName = () => state.view + (state.view === "text" && memoryId() ? chatName() : "");
export const place = () => `${state.caller}:${memoryId()}`;
export const turns = () => mine().chats[chatName()] ?? [];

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

/** A turn's tool calls, unless a limit cut them short. */
export const callsOf = turn => (turn?.details?.finish_reason === "eos_token" && turn.calls) || undefined;

/** The first tool call of the chat's last reply that has no result yet. */
export function openCall() {
  const last = turns().findLastIndex(turn => turn.role !== "tool");
  return callsOf(turns()[last])?.[turns().length - 1 - last];
}

/** What the server offers and the view needs, under the names that `data-if` uses. */
export function conditions() {
  const {info, view} = state, features = info?.features;
  const memory = features?.memory && view !== "document";
  return {
    [view]: Boolean(info),
    connected: Boolean(info) && view !== "encoder",
    generates: Boolean(features) && view !== "encoder",
    keyed: state.locked || field("key") !== "",
    canChat: features?.chat,
    pictures: features?.pictures && view === "chat",
    canBeam: info?.max_beams > 1,
    languages: features?.languages,
    adapters: info?.adapters?.length > 0,
    memory,
    memoryId: memory && memoryId() !== "",
    closedChat: Boolean(info) && view === "chat" && place() in state.closed,
    moreEpisodes: state.memory.next !== null,
    tools: field("tools").trim() !== "",
    noTools: field("tools").trim() === "",
  };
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

/** Follow what another tab saves, so that this one cannot bring back what was forgotten there. */
export function onSavedElsewhere(listener) {
  addEventListener("storage", ({key, newValue}) => {
    if (key !== STORAGE || !newValue || state.running) return;
    const saved = JSON.parse(newValue), fields = {...saved.fields, key: field("key")};
    const everyTurn = ({callers = {}}) => Object.values(callers).flatMap(each => Object.values(each.chats).flat());
    const held = picturesOf(everyTurn(state));  // the storage may have had no room for them
    for (const picture of everyTurn(saved).flatMap(turn => turn.pictures ?? [])) {
      picture.url ??= held.find(each => each.id === picture.id)?.url;
    }
    update(() => Object.assign(state, saved, {fields, charted: null}));
    listener();
  });
}

export function save() {
  const kept = Object.fromEntries(KEPT.map(name => [name, state[name]]));
  kept.fields = {...kept.fields, key: undefined};
  const stopped = (name, value) => (name === "outcome" && value === "running" ? "stopped" : value);
  // Where the storage is full, the least goes that must. What it holds is older, and must not stay.
  for (const [longestUrl, ...omitted] of [[5e6], [5e5], [0], [0, "replies"], [0, "replies", "chats"]]) {
    const fitted = (name, value) => {
      if (name === "url" && value?.length > longestUrl) return undefined;
      return value && omitted.includes(name) ? {} : stopped(name, value);
    };
    try {
      return localStorage.setItem(STORAGE, JSON.stringify(kept, fitted));
    } catch { /* too large */ }
  }
}
