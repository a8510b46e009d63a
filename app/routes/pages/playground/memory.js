// The actions of the memory panel.

import {memoryIdProblem} from "./request.js";
import {call} from "./server.js";
import {chatName, field, memoryId, mine, place, save, state, update} from "./state.js";

const address = (rest = "") => `memories/${encodeURIComponent(memoryId())}${rest}`;
let latest = 0;  // so that a slow answer cannot replace a newer one

const stored = episodes => episodes.filter(each => !each.erased);

/** A list with the episodes that can still be put back: in their places, or after a search's own. */
function withErased(episodes, query) {
  const listed = new Set(episodes.map(each => each.text));
  const erased = (state.erased[place()] ?? []).filter(each => each.erased && !listed.has(each.text));
  const all = [...episodes, ...erased];
  return query ? all : all.sort((one, other) => other.id - one.id);
}

export async function listEpisodes(note = "", more = false) {
  if (state.locked) return;
  const ticket = ++latest, whose = place(), query = field("query").trim();
  const onlyHidden = field("listing") === "hidden", earlier = more ? stored(state.memory.episodes) : [];
  // A search can go on only from an episode that it still finds.
  const after = more && (query ? earlier.at(-1)?.id : state.memory.next);
  const asked = new URLSearchParams({query, limit: 20, ...(after && {after}), ...(onlyHidden && {hidden: true})});
  const memory = {episodes: earlier, next: null, note, error: ""};
  try {
    if (memoryIdProblem()) throw memoryIdProblem();
    if (memoryId()) {
      const page = await (await call(address(`/episodes?${asked}`))).json();
      Object.assign(memory, {episodes: [...earlier, ...page.episodes], next: page.next});
      memory.note ||= page.warnings.join(" ");
    }
  } catch (error) {
    if (error.status !== 404) memory.error = error.message;
  }
  const none = onlyHidden ? "Nothing is hidden." : "Nothing is stored yet.";
  if (!memory.episodes.length && !memory.error) memory.note ||= query ? "Nothing matches." : none;
  if (ticket !== latest || whose !== place() || state.locked) return;
  update(() => (state.memory = {...memory, episodes: withErased(memory.episodes, query)}));
}

async function attempt(work) {
  if (state.locked) return;
  try {
    if (memoryIdProblem()) throw memoryIdProblem();
    await work();
  } catch (error) {
    update(() => (state.memory.error = error.message));
  }
}

/** Change the whole memory. Its chat goes too, since that would tell the model the old facts again. */
function replace(question, path, options, note) {
  const name = chatName(), whose = place(), {chats, replies} = mine();
  return attempt(async () => {
    if (!confirm(question)) return;
    state.running?.controller.abort();
    await call(address(path), options).catch(error => {
      if (error.status !== 404) throw error;
    });
    update(() => {
      delete chats[name];
      delete replies[`text${name}`];
      delete state.closed[whose];
      delete state.erased[whose];
      state.charted = null;
    });
    save();
    await listEpisodes(note);
  });
}

const changing = new WeakSet();  // episodes whose request is on its way

/** Erase a listed episode or put it back. Its row stays, so that no other moves under the pointer. */
function setErased(id, erased) {
  const episode = state.memory.episodes.find(each => String(each.id) === id), whose = place();
  if (changing.has(episode)) return;
  const {text, created, kind, context, hidden} = episode, learning = field("update_rule") === "associative";
  const body = JSON.stringify({text, created, kind, context, hidden, update_rule: learning ? "associative" : "none"});
  changing.add(episode);
  return attempt(async () => {
    await call(address(`/episodes/${id}`), erased ? {method: "DELETE"} : {method: "PUT", body});
    update(() => {
      const shown = whose === place() && state.memory.episodes.find(each => each.id === episode.id);
      for (const each of [episode, shown || episode]) each.erased = erased;  // the list may be newer
      const others = (state.erased[whose] ?? []).filter(each => each.id !== episode.id);
      state.erased[whose] = erased ? [...others, episode] : others;
      const note = erased ? "Erased. A chat that mentions it still does." : "Put back.";
      Object.assign(state.memory, {note, error: ""});
    });
  }).finally(() => changing.delete(episode));
}

/** Overrule what the server judged of a listed episode. */
function amend(id, changes, note) {
  const episode = state.memory.episodes.find(each => String(each.id) === id), whose = place();
  return attempt(async () => {
    const answer = await call(address(`/episodes/${id}`), {method: "PATCH", body: JSON.stringify(changes)});
    const amended = await answer.json();
    if (whose !== place()) return;
    update(() => {
      Object.assign(state.memory.episodes.find(each => each.id === episode.id) ?? {}, amended);
      Object.assign(state.memory, {note, error: ""});
    });
  });
}

export const memoryActions = {
  restore: id => amend(id, {hidden: false}, "Restored. It can be recalled again."),
  makeFact: id => amend(id, {kind: "fact"}, "It can be recalled now."),
  makeCurrent: id => amend(id, {outdated: false}, "It is no longer called outdated."),
  moreEpisodes: () => listEpisodes("", true),
  erase: id => setErased(id, true),
  putBack: id => setErased(id, false),
  forget: () => replace(
    `Erase all of the memory “${memoryId()}”, and its chat, for good?`, "", {method: "DELETE"}, "Forgotten."),
  chooseFile: () => document.getElementById("file").click(),
  importMemory: file => replace(
    `Replace the memory “${memoryId()}” with ${file.name}, and erase its chat?`,
    "/state", {method: "PUT", body: file}, "Imported."),
  exportMemory: () => attempt(async () => {
    const href = URL.createObjectURL(await (await call(address("/state"))).blob());
    Object.assign(document.createElement("a"), {href, download: `${memoryId()}.safetensors`}).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }),
};
