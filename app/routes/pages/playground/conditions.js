// What the server offers and the view needs, under the names that `data-if` uses.

import {choices} from "./choices.js";
import {method, translating} from "./defaults.js";
import {field, lastReply, memoryId, openCall, place, state} from "./state.js";

export function conditions() {
  const {info} = state, view = info && state.view, features = info?.features, reply = lastReply();
  const generates = ["chat", "text", "document"].includes(view), document = view === "document";
  const remembers = features?.memory && ["chat", "text", "memory"].includes(view);
  return {
    [view]: true,
    known: Boolean(info),
    keyed: Boolean(state.keyError) || field("key") !== "",
    replies: view !== "memory",
    sends: Boolean(info) && view !== "memory",
    running: Boolean(state.running),
    generates,
    [method()]: generates,
    // A document needs the room, unless its tokens are what the user looks at.
    timed: generates && Boolean(reply) && !(document && field("display") === "formatted"),
    pictures: features?.pictures && view === "chat",
    adapters: info?.adapters?.length > 0,
    closedChat: view === "chat" && place() in state.closed,
    openCall: view === "chat" && Boolean(openCall()),
    tools: field("tools").trim() !== "",
    noTools: field("tools").trim() === "",
    hasTask: document || translating(),
    tasks: document && choices("task", state).length > 1,
    translating: translating(),
    formats: document && translating(),
    instructing: document && !translating(),
    documentDone: document && reply?.outcome !== "running" && Boolean(reply?.text),
    measures: view === "compare" && choices("measure", state).length > 1,
    remembers,
    memoryId: remembers && memoryId() !== "",
    moreEpisodes: state.memory.next !== null,
    memories: view === "memory" && state.memories.listed.length > 0,
    moreMemories: state.memories.next !== null,
  };
}
