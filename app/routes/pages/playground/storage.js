// What outlasts a reload. A tab keeps all of its own state in session storage, so no tab overwrites
// another. Local storage has the latest settings and chats, which only a new tab starts from.

import {PLAYGROUND_STORAGE as STORAGE, keptKey, removeLastingKeys} from "./key.js";
import {state, update} from "./state.js";

const OF_TAB = ["info", "fixed", "view", "fields", "file", "callers", "erasures"];
const DRAFTS = ["message", "prompt", "document", "body", "subject", "candidates"];
const PASSING = ["key", "query", "listing"];

const read = storage => JSON.parse(storage.getItem(STORAGE));
const without = (fields, names) => Object.fromEntries(Object.entries(fields).filter(([x]) => !names.includes(x)));

// By chat, its length and its end when this tab last saved it. A copy that has not changed since may
// be older than another tab's, and must not replace that.
const saved = new Map();

function changedChats() {
  const chats = Object.entries(state.callers).flatMap(
    ([caller, {chats}]) => Object.entries(chats).map(([name, turns]) => ({caller, name, turns})));
  return chats.filter(({caller, name, turns}) => {
    const [key, mark] = [caller + name, JSON.stringify([turns.length, turns.at(-1)])];
    return saved.get(key) !== mark && saved.set(key, mark);
  });
}

function write(storage, kept) {
  const stopped = (name, value) => (name === "outcome" && value === "running" ? "stopped" : value);
  // Where the storage is full, the least goes that must. What it holds is older, and must not stay.
  const steps = [[5e6], [5e5], [0], [0, "replies"], [0, "replies", "chats"], [0, "replies", "chats", "fields"]];
  for (const [longestUrl, ...omitted] of steps) {
    const fitted = (name, value) => {
      if (name === "url" && value?.length > longestUrl) return undefined;
      return value && omitted.includes(name) ? {} : stopped(name, value);
    };
    try {
      return storage.setItem(STORAGE, JSON.stringify(kept, fitted));
    } catch { /* too large */ }
  }
}

/** Drop what was said to a memory. Its chat would tell the model the erased facts again. */
function dropChat(callers, place) {
  const [, caller, id] = /^(.*?):(.*)$/s.exec(place), shelf = callers[`:${caller}`];
  delete shelf?.chats[`/${id}`];
  delete shelf?.replies[`text/${id}`];
}

function dropFromTab(place) {
  dropChat(state.callers, place);
  delete state.closed[place];
  delete state.erased[place];
  state.charted = null;
}

/** Catch up with the memories that other tabs have erased, and say whether there were any. */
function followErasures() {
  const news = Object.entries(read(localStorage)?.erasures ?? {}).filter(([x, mark]) => state.erasures[x] !== mark);
  for (const [place, mark] of news) {
    dropFromTab(place);
    state.erasures[place] = mark;
  }
  return news.length > 0;
}

export function restore() {
  removeLastingKeys();
  Object.assign(state, read(sessionStorage) ?? read(localStorage));
  state.fields = {...without(state.fields, PASSING), key: keptKey()};
  changedChats();
  if (followErasures()) save();
}

export function save() {
  followErasures();
  const {callers = {}, chats, replies} = read(localStorage) ?? {}, {view, erasures} = state;
  for (const {caller, name, turns} of changedChats()) (callers[caller] ??= {chats: {}, replies: {}}).chats[name] = turns;
  const unclaimed = state.chats && {chats, replies};  // see `becomeCaller`
  write(localStorage, {view, fields: without(state.fields, [...PASSING, ...DRAFTS]), callers, erasures, ...unclaimed});
  const own = Object.fromEntries(OF_TAB.map(name => [name, state[name]]));
  write(sessionStorage, {...own, fields: without(state.fields, PASSING), ...unclaimed});
}

/** Erase a memory's chat in this tab, in every other, and for those still to be opened. */
export function eraseChat(place) {
  followErasures();
  dropFromTab(place);
  state.erasures[place] = Math.random();
  const shared = {callers: {}, ...read(localStorage), erasures: state.erasures};
  dropChat(shared.callers, place);
  write(localStorage, shared);
  save();
}

export function onErasedElsewhere(listener) {
  const follow = () => {
    if (!followErasures()) return;
    update(save);
    listener();
  };
  addEventListener("storage", follow);
  addEventListener("pageshow", follow);  // a page that waited in the browser's history heard nothing
}
