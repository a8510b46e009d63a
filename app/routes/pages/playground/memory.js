// The actions of the memory view.

import {advised} from "./advice.js";
import {toldElsewhere} from "./connection.js";
import {download} from "./files.js";
import {memoryIdProblem} from "./request.js";
import {call, getJson} from "./server.js";
import {emptyPanel, field, memoryId, place, ready, state, update} from "./state.js";
import {eraseChat} from "./storage.js";

const PAGE = 20, LARGEST_PAGE = 1000;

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

function episodePage(asked) {
  const given = Object.entries(asked).filter(([, value]) => value);
  return getJson(address(`/episodes?${new URLSearchParams(given)}`));
}

/** The server has no filter for outdated facts, so every page is read. */
async function allOutdated(query) {
  const all = [];
  let page = {};
  do {
    page = await episodePage({query, limit: LARGEST_PAGE, after: page.next});
    all.push(...page.episodes);
  } while (page.next !== null && !query);
  return {...page, episodes: all.filter(each => each.replaced_by !== null), next: null, others: all};
}

/** Give each outdated episode the text of its correction, which may be on no page that was read. */
function nameCorrections(episodes, others) {
  const texts = new Map(others.map(each => [each.id, each.text]));
  return Promise.all(episodes.filter(each => each.replaced_by !== null).map(async each => {
    each.correction = texts.get(each.replaced_by)
      ?? (await episodePage({limit: 1, after: each.replaced_by + 1})).episodes[0]?.text;
  }));
}

async function readPanel(more) {
  const query = field("query").trim(), listing = field("listing"), earlier = more ? stored(state.memory.episodes) : [];
  // A search can go on only from an episode that it still finds.
  const after = more && (query ? earlier.at(-1)?.id : state.memory.next);
  const [page, {episode_count: count}] = await Promise.all([
    listing === "outdated" ? allOutdated(query) : episodePage({query, limit: PAGE, after, hidden: listing === "hidden"}),
    getJson(address("?limit=0")),
  ]);
  const episodes = [...earlier, ...page.episodes];
  await nameCorrections(page.episodes, page.others ?? episodes);
  return {episodes: withErased(episodes, query), next: page.next, count, note: page.warnings.join(" ")};
}

async function listEpisodes(more = false, note = "") {
  const ticket = ++latest, whose = place(), panel = emptyPanel();
  try {
    if (memoryIdProblem()) throw memoryIdProblem();
    if (memoryId()) Object.assign(panel, await readPanel(more));
  } catch (error) {
    if (await toldElsewhere(error)) return;
    if (error.status === 404) panel.count = 0;
    else panel.error = advised(error).message;
  }
  if (ticket !== latest || whose !== place() || state.locked) return;
  update(() => (state.memory = {...panel, note: note || panel.note}));
}

function listMemories(more = false) {
  const {caller, memories: {listed, next}} = state;
  return attempt(async () => {
    const page = await getJson(more ? `memories?after=${encodeURIComponent(next)}` : "memories");
    if (caller !== state.caller || state.locked) return;
    update(() => (state.memories = {listed: [...(more ? listed : []), ...page.memories], next: page.next}));
  }, false);
}

/** Read what the memory view shows, if that view is open. */
export async function loadMemory(note = "") {
  if (state.view === "memory" && ready()) await Promise.all([listEpisodes(false, note), listMemories()]);
}

/** A search, a filter and a note belong to one visit to one memory. */
export function leaveMemory() {
  latest += 1;
  Object.assign(state.fields, {query: "", listing: ""});
  state.memory = emptyPanel();
}

async function attempt(work, needsId = true) {
  if (!ready()) return;
  try {
    if (needsId && memoryIdProblem()) throw memoryIdProblem();
    await work();
  } catch (error) {
    if (!await toldElsewhere(error)) update(() => Object.assign(state.memory, {note: "", error: advised(error).message}));
  }
}

/** Change the whole memory, and erase its chat. */
function replace(question, path, options, note) {
  const whose = place();
  return attempt(async () => {
    if (!confirm(question)) return;
    state.running?.controller.abort();
    await call(address(path), options).catch(error => {
      if (error.status !== 404) throw error;
    });
    update(() => {
      eraseChat(whose);
      leaveMemory();
    });
    await loadMemory(note);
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
      if (whose !== place()) return;
      const note = erased ? "Erased. The model can still read this sentence in a chat that has it." : "Put back.";
      const count = state.memory.count + (erased ? -1 : 1), listed = state.memories.listed.find(x => x.memory_id === memoryId());
      Object.assign(state.memory, {note, count, error: ""});
      if (listed) listed.episode_count = count;
    });
  }).finally(() => changing.delete(episode));
}

/** Overrule what the server judged of a listed episode. */
function amend(id, changes, note) {
  const episode = state.memory.episodes.find(each => String(each.id) === id), whose = place();
  return attempt(async () => {
    const amended = await getJson(address(`/episodes/${id}`), {method: "PATCH", body: JSON.stringify(changes)});
    if (whose !== place()) return;
    update(() => {
      Object.assign(state.memory.episodes.find(each => each.id === episode.id) ?? {}, amended);
      Object.assign(state.memory, {note, error: ""});
    });
  });
}

export const importMemory = file => replace(
  `Replace the memory “${memoryId()}” with ${file.name}, and erase its chat?`,
  "/state", {method: "PUT", body: file}, "Imported.");

export const memoryActions = {
  restore: id => amend(id, {hidden: false}, "Restored. The fact can be recalled again."),
  makeFact: id => amend(id, {kind: "fact"}, "The sentence is now a fact, and can be recalled."),
  makeCurrent: id => amend(id, {outdated: false}, "The fact is current again."),
  moreEpisodes: () => listEpisodes(true),
  moreMemories: () => listMemories(true),
  erase: id => setErased(id, true),
  putBack: id => setErased(id, false),
  forget: () => replace(
    `Erase all of the memory “${memoryId()}”, and its chat, for good?`, "", {method: "DELETE"}, "The memory was erased."),
  chooseMemory: () => document.getElementById("memory-file").click(),
  exportMemory: () => attempt(async () => download(`${memoryId()}.safetensors`, await (await call(address("/state"))).blob())),
};
