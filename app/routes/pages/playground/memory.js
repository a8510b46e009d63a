// The actions of the memory panel.

import {memoryIdProblem} from "./request.js";
import {call} from "./server.js";
import {chatName, field, memoryId, save, state, update} from "./state.js";

const address = (rest = "") => `memories/${encodeURIComponent(memoryId())}${rest}`;
let latest = 0;  // so that a slow answer cannot replace a newer one

export async function listEpisodes(note = "", more = false) {
  const ticket = ++latest, query = field("query").trim(), earlier = more ? state.memory.episodes : [];
  const asked = new URLSearchParams({query, limit: 20, ...(more && {after: state.memory.next})});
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
  if (!memory.episodes.length && !memory.error) memory.note ||= query ? "Nothing matches." : "Nothing is stored yet.";
  if (ticket === latest) update(() => (state.memory = memory));
}

async function attempt(work) {
  try {
    if (memoryIdProblem()) throw memoryIdProblem();
    await work();
  } catch (error) {
    update(() => (state.memory.error = error.message));
  }
}

/** Change the whole memory. Its chat goes too, since that would tell the model the old facts again. */
function replace(question, path, options, note) {
  const name = chatName();
  return attempt(async () => {
    if (!confirm(question)) return;
    state.running?.controller.abort();
    await call(address(path), options).catch(error => {
      if (error.status !== 404) throw error;
    });
    update(() => {
      delete state.chats[name];
      delete state.replies.text;
      state.charted = null;
    });
    save();
    await listEpisodes(note);
  });
}

export const memoryActions = {
  moreEpisodes: () => listEpisodes("", true),
  erase: id => attempt(async () => {
    await call(address(`/episodes/${id}`), {method: "DELETE"});
    await listEpisodes("Erased. A chat that mentions it still does.");
  }),
  forget: () => replace(`Erase all of the memory “${memoryId()}”?`, "", {method: "DELETE"}, "Forgotten."),
  chooseFile: () => document.getElementById("file").click(),
  importMemory: file => replace(
    `Replace the memory “${memoryId()}” with ${file.name}?`, "/state", {method: "PUT", body: file}, "Imported."),
  exportMemory: () => attempt(async () => {
    const href = URL.createObjectURL(await (await call(address("/state"))).blob());
    Object.assign(document.createElement("a"), {href, download: `${memoryId()}.safetensors`}).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }),
};
