// What the user's clicks, keys and files do.

import {connect, onConnected} from "./connection.js";
import {NUMBERS_OF_METHOD} from "./defaults.js";
import {documentActions, openDocument} from "./documents.js";
import {copy} from "./files.js";
import {keepKey} from "./key.js";
import {importMemory, leaveMemory, loadMemory, memoryActions} from "./memory.js";
import {addPictures, pastePictures, pictureActions} from "./pictures.js";
import {render} from "./render.js";
import {abridged} from "./request.js";
import {copyAsCurl, send, stop} from "./sending.js";
import {chatName, field, lastReply, mine, onChange, place, shownTurns, state, turns, update} from "./state.js";
import {onErasedElsewhere, restore, save} from "./storage.js";

const POLL_MS = 3000;  // so that the page follows a server that stops, or restarts with another model
const EXAMPLE_TOOL = {
  name: "get_weather",
  description: "The weather in a city today.",
  parameters: {type: "object", properties: {city: {type: "string"}}, required: ["city"]},
};

/** Clear what was said about the replies that showed until now. */
function turnPage() {
  Object.assign(state, {error: null, status: state.running ? state.status : "", curl: "", charted: null});
}

function show(view) {
  update(() => {
    state.view = view;
    turnPage();
    leaveMemory();
  });
  loadMemory();
}

/** Show these turns as the chat. The one that they replace can be brought back. */
function changeChat(next) {
  stop();
  update(() => {
    if (turns().length) state.closed[place()] = turns();
    else if (next.length) delete state.closed[place()];
    mine().chats[chatName()] = next;
    turnPage();
  });
}

/** Leave out the last reply's calls that have no result, so that the chat can go on without them. */
function skipCall() {
  update(() => (lastReply().skippedFrom = turns().length - 1 - turns().indexOf(lastReply())));
}

function showWarnings() {
  const first = document.querySelector("article:last-child :is(.doubts, .warning)");
  Object.assign(first, {open: true}).scrollIntoView({block: "nearest"});
}

/** An error stays until its own control changes, or until the control that hides that one does. */
function mends(name, {field: blamed}) {
  const ofMethod = Object.values(NUMBERS_OF_METHOD).flat().includes(blamed);
  return name === blamed || (name === "decoding" && ofMethod) || name === "task";
}

function edit(name, value) {
  const changed = value.trim() !== field(name).trim();
  update(() => {
    state.fields[name] = value;
    state.curl = "";
    if (state.error && mends(name, state.error)) state.error = null;
    for (const [method, names] of Object.entries(NUMBERS_OF_METHOD)) {
      if (names.includes(name) && value) state.fields.decoding = method;
    }
    if (name === "document") state.file = value ? state.file && {...state.file, edited: true} : null;
    if (changed && (name === "key" || name === "memory_id")) {
      turnPage();
      leaveMemory();
    }
    if (changed && name === "key") Object.assign(state, {locked: true, memories: {listed: [], next: null}});
  });
  if (name === "key") {
    keepKey(value.trim());
    connect();
  }
  if (["memory_id", "query", "listing"].includes(name)) loadMemory();
}

const actions = {
  ...documentActions, ...memoryActions, ...pictureActions, send, stop, copyAsCurl, show, skipCall, showWarnings,
  chart: index => update(() => (state.charted = shownTurns()[index])),
  copyReply: index => copy(shownTurns()[index].text),
  newChat: () => changeChat([]),
  lastChat: () => changeChat(state.closed[place()]),
  exampleTool: () => edit("tools", JSON.stringify([{type: "function", function: EXAMPLE_TOOL}])),
  openMemory: id => edit("memory_id", id),
};
const FILE_INPUTS = {
  "picture-files": addPictures, "document-file": ([file]) => openDocument(file), "memory-file": ([file]) => importMemory(file),
};

addEventListener("input", ({target}) => target.name && edit(target.name, target.value));
// The second click of a double one would repeat the action, or hit what has moved under the pointer.
addEventListener("click", ({target, detail}) => detail > 1 || actions[target.dataset.action]?.(target.value));
addEventListener("change", ({target}) => {
  if (target.type !== "file" || !target.files.length) return;
  FILE_INPUTS[target.id]([...target.files]);
  target.value = "";  // so that the same file can be chosen again
});
addEventListener("paste", pastePictures);
// Left to the browser, a file that is dropped anywhere would be opened in place of the page.
addEventListener("dragover", event => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", event => {
  const files = [...event.dataTransfer.files];
  if (!files.length) return;
  event.preventDefault();
  if (state.info && state.view === "document") openDocument(files[0]);
  else addPictures(files);
});
addEventListener("copy", event => {
  if (event.target.id !== "curl" || abridged(state.curl) === state.curl) return;
  event.preventDefault();  // what shows would not run
  event.clipboardData.setData("text/plain", state.curl);
});
addEventListener("keydown", event => {
  if (event.key === "Escape" && !event.isComposing) stop();
  if (event.key === "Enter" && event.repeat && event.target.dataset.action) return event.preventDefault();
  const chatting = ["message", "subject"].includes(event.target.name) && !event.shiftKey && !event.isComposing;
  if (event.key === "Enter" && (chatting || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    send();
  }
});
addEventListener("pagehide", save);
for (const change of ["online", "offline"]) addEventListener(change, connect);
document.addEventListener("visibilitychange", () => (document.hidden ? save() : connect()));

restore();
onChange(render);
onConnected(loadMemory);
onErasedElsewhere(loadMemory);
connect();
setInterval(() => document.hidden || state.running || connect(), POLL_MS);
