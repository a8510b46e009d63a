// All that the page knows, and what follows from it. Only `update` changes it.

const STORAGE = `tokenmill:${location.pathname}`;
const KEPT = ["fields", "view", "chats", "replies", "model"];

export const state = {
  info: null,       // the server's /info, while it answers
  locked: false,    // the server wants another key
  model: null,      // that which `fields` were last fitted to
  view: "chat",
  fields: {},       // each control's text, by its name
  chats: {},        // the turns of a chat for each memory id, so that none hears another's
  replies: {},      // the last reply of each other view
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
state.fields = {...INITIAL_FIELDS, ...state.fields};

export const field = name => state.fields[name] ?? "";
export const memoryId = () => (state.info?.features?.memory ? field("memory_id").trim() : "");
export const chatName = () => `/${memoryId()}`;  // no id, such as `__proto__`, is a key by itself
export const turns = () => state.chats[chatName()] ?? [];

/** A turn's tool calls, unless a limit cut them short. */
export const callsOf = turn => (turn?.details?.finish_reason === "eos_token" && turn.calls) || undefined;

/** The first tool call of the chat's last reply that has no result yet. */
export function openCall() {
  const place = turns().findLastIndex(turn => turn.role !== "tool");
  return callsOf(turns()[place])?.[turns().length - 1 - place];
}

/** What the server offers and the view needs, under the names that `data-if` uses. */
export function conditions() {
  const {info, view} = state, features = info?.features;
  const memory = features?.memory && view !== "document";
  return {
    [view]: Boolean(info),
    connected: Boolean(info),
    generates: Boolean(features),
    keyed: state.locked || field("key") !== "",
    canChat: features?.chat,
    canBeam: info?.max_beams > 1,
    languages: features?.languages,
    adapters: info?.adapters?.length > 0,
    memory,
    memoryId: memory && memoryId() !== "",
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
    update(() => Object.assign(state, JSON.parse(newValue), {charted: null}));
    listener();
  });
}

export function save() {
  const kept = Object.fromEntries(KEPT.map(name => [name, state[name]]));
  const stopped = (name, value) => (name === "outcome" && value === "running" ? "stopped" : value);
  try {
    localStorage.setItem(STORAGE, JSON.stringify(kept, stopped));
  } catch {  // the storage is full, and an older chat must not come back in place of this one
    localStorage.setItem(STORAGE, JSON.stringify({...kept, chats: {}, replies: {}}));
  }
}
