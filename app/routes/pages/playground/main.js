// What the user's actions, and the server's answers, do to the state.

import {activity} from "./elements.js";
import {keepKey} from "./key.js";
import {listEpisodes, memoryActions} from "./memory.js";
import {addPictures, blamePicture, pastePictures, pictureActions, picturesProblem} from "./pictures.js";
import {render, shownTurns} from "./render.js";
import {NUMBERS_OF_METHOD, abridged, curlCommand, requestBody} from "./request.js";
import {Problem, call, frames} from "./server.js";
import {
  becomeCaller, chatName, conditions, field, mine, onChange, onSavedElsewhere, openCall, picturesOf,
  place, replyName, save, state, turns, update,
} from "./state.js";

const POLL_MS = 3000;  // so that the page follows a server that restarts with another model
const INPUT_OF_VIEW = {chat: "message", text: "prompt", document: "document", handler: "body"};
const EXAMPLE_TOOL = {
  name: "get_weather",
  description: "The weather in a city today.",
  parameters: {type: "object", properties: {city: {type: "string"}}, required: ["city"]},
};

/** Give the controls that depend on the model their first values. */
function fitTo(info) {
  const {features, default_parameters: defaults = {}} = info, {fields} = state;
  let views = features ? ["chat", "text", "document"].slice(features.chat ? 0 : 1) : ["handler"];
  if (info.backend === "encoder") views = ["encoder"];
  if (!views.includes(state.view)) state.view = views[0];
  if (!info.adapters?.includes(fields.adapter_id)) fields.adapter_id = "";
  if (features?.memory) {
    fields.memory_id ??= defaults.memory_id ?? "playground";
    fields.update_rule ??= defaults.update_rule;
  }
  if (state.model !== (state.model = `${info.model_id} ${info.backend}`)) {
    fields.method = defaults.do_sample ? "sampling" : defaults.num_beams > 1 ? "beams" : "greedy";
  }
}

async function connect() {
  const key = field("key").trim(), known = state.info && !state.locked;
  const before = JSON.stringify(state.info), get = async path => (await call(path)).json();
  let info = null, caller = state.caller, error = null;
  try {
    [info, caller] = [await get("info"), known ? caller : (await get("caller")).name];
  } catch (failure) {
    error = failure;
  }
  if (key !== field("key").trim()) return;  // the answer for a newer key is on its way
  update(() => {
    state.locked = error?.status === 401;
    if (!state.locked || !field("key")) state.info = info;  // a slip in the key leaves the page as it is
    if (!state.locked && state.error?.field === "key") state.error = null;
    if (state.locked && state.error?.message !== error.message) state.error = error;
    if (!info) return;
    becomeCaller(caller);
    fitTo(info);
  });
  if (info?.features?.memory && (!known || JSON.stringify(info) !== before)) await listEpisodes();
}

/** The turns that a request would have now. */
function asking() {
  const text = field(INPUT_OF_VIEW[state.view]), call = state.view === "chat" && openCall();
  const turn = call ? {role: "tool", text, callId: call.id} : {role: "user", text};
  return state.view === "chat" ? [...turns(), {...turn, pictures: state.pictures}] : [turn];
}

async function receive(reply, body, signal) {
  const options = {method: "POST", body, signal};
  if (state.view === "handler") {
    reply.result = JSON.stringify(await (await call("generate", options)).json(), null, 2);
    return;
  }
  for await (const frame of frames(await call("generate_stream", options))) {
    update(() => {
      const {token, reasoning, latency_ms: ms} = frame, text = token.special ? "" : token.text;
      reply.tokens.push({text, reasoning, ms, chance: Math.exp(token.logprob ?? 0)});
      Object.assign(reply, {text: reply.text + text, calls: frame.tool_calls, details: frame.details});
      if (reply.looking) state.status = activity(Object.assign(reply, {looking: false}));
    }, true);
  }
}

async function send() {
  if (state.running || state.reading || !conditions().connected || state.locked) return;
  const {view} = state, input = INPUT_OF_VIEW[view], text = field(input), asked = asking();
  const [shelf, name] = view === "chat" ? [mine().chats, chatName()] : [mine().replies, replyName()];
  const before = shelf[name], controller = new AbortController();
  const reply = {role: "assistant", text: "", tokens: [], outcome: "running", remembering: conditions().memoryId};
  const {pictures = []} = asked.at(-1), sent = picturesOf(asked);
  reply.looking = pictures.length > 0;
  let body;
  try {
    if (!text.trim() && !pictures.length) throw new Problem("Write something first.", {field: input});
    if (picturesProblem(sent)) throw new Problem(picturesProblem(sent));
    body = requestBody(asked);
  } catch (error) {
    return update(() => (state.error = error));
  }
  update(() => {
    Object.assign(state, {error: null, status: "", curl: "", charted: null});
    if (view === "chat") [state.fields.message, state.pictures] = ["", []];
    if (view === "document") reply.source = text;
    shelf[name] = view === "document" || view === "handler" ? [] : asked;
    if (view === "chat" && openCall()) return;  // another call still waits for its result
    shelf[name].push(reply);
    Object.assign(state, {running: {reply, controller}, status: activity(reply)});
  });
  if (!state.running) return;
  const error = await receive(reply, body, controller.signal).then(() => null, error => error);
  update(() => {
    const stopped = controller.signal.aborted;
    reply.outcome = stopped ? "stopped" : "ended";
    Object.assign(state, {running: null, status: stopped ? "Stopped." : error ? "" : "Finished."});
    if (stopped || !error) return;
    if (reply.tokens.length) {
      reply.error = error instanceof Problem ? error.message : "The reply broke off.";
    } else {  // it was refused, so the text and the pictures go back to be sent again
      shelf[name] = before;
      state.error = error.field === "inputs" ? Object.assign(error, {field: input}) : error;
      if (view === "chat") state.fields.message = [text, field("message")].filter(Boolean).join("\n");
      state.pictures = [...pictures, ...state.pictures];
      blamePicture(error, sent);
    }
  });
  save();
  if (reply.remembering) await listEpisodes();
}

async function copyAsCurl() {
  const drafting = state.view !== "chat" || field("message") || state.pictures.length || !turns().length;
  const asked = drafting ? asking() : turns().slice(0, turns().findLastIndex(turn => !turn.tokens) + 1);
  try {
    const command = curlCommand(requestBody(asked));
    update(() => Object.assign(state, {curl: command, error: null}));
  } catch (error) {
    return update(() => (state.error = error));
  }
  // Browsers give the clipboard only to secure pages.
  const copied = await navigator.clipboard?.writeText(state.curl).then(() => true, () => false);
  update(() => (state.status = copied ? "Copied." : "Copy it from below."));
}

const stop = () => state.running?.controller.abort();

/** Show these turns as the chat. The one that they replace can be brought back. */
function changeChat(next) {
  stop();
  update(() => {
    if (turns().length) state.closed[place()] = turns();
    else if (next.length) delete state.closed[place()];
    mine().chats[chatName()] = next;
    Object.assign(state, {error: null, status: "", curl: "", charted: null});
  });
}

const actions = {
  ...memoryActions, ...pictureActions, send, stop, copyAsCurl,
  show: view => update(() => Object.assign(state, {view, error: null, curl: "", charted: null})),
  chart: index => update(() => (state.charted = shownTurns()[index])),
  newChat: () => changeChat([]),
  lastChat: () => changeChat(state.closed[place()]),
  exampleTool: () => update(() => {
    state.fields.tools = JSON.stringify([{type: "function", function: EXAMPLE_TOOL}]);
  }),
};

function edit(name, value) {
  const changed = value.trim() !== field(name).trim();
  update(() => {
    Object.assign(state, {error: null, curl: ""});
    state.fields[name] = value;
    for (const [method, names] of Object.entries(NUMBERS_OF_METHOD)) {
      if (names.includes(name) && value) state.fields.method = method;
    }
    if (changed && (name === "key" || name === "memory_id")) {  // its ids may be another memory's
      Object.assign(state, {charted: null, memory: {episodes: [], next: null, note: "", error: ""}});
      state.locked ||= name === "key";
    }
  });
  if (name === "key") {
    keepKey(value.trim());
    connect();
  }
  if (["memory_id", "query", "listing"].includes(name)) listEpisodes();
}

addEventListener("input", ({target}) => target.name && edit(target.name, target.value));
// The second click of a double one would repeat the action, or hit what has moved under the pointer.
addEventListener("click", ({target, detail}) => detail > 1 || actions[target.dataset.action]?.(target.value));
addEventListener("change", ({target}) => {
  if (target.type !== "file" || !target.files.length) return;
  if (target.id === "picture-files") addPictures([...target.files]);
  else actions.importMemory(target.files[0]);
  target.value = "";  // so that the same file can be chosen again
});
addEventListener("paste", pastePictures);
// Left to the browser, a file that is dropped anywhere would be opened in place of the page.
addEventListener("dragover", event => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", event => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  addPictures([...event.dataTransfer.files]);
});
addEventListener("copy", event => {
  if (event.target.id !== "curl" || abridged(state.curl) === state.curl) return;
  event.preventDefault();  // what shows would not run
  event.clipboardData.setData("text/plain", state.curl);
});
addEventListener("keydown", event => {
  if (event.key === "Escape" && !event.isComposing) stop();
  if (event.key === "Enter" && event.repeat && event.target.dataset.action) return event.preventDefault();
  const chatting = event.target.name === "message" && !event.shiftKey && !event.isComposing;
  if (event.key === "Enter" && (chatting || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    send();
  }
});
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", () => document.hidden && save());

onChange(render);
onSavedElsewhere(() => connect().then(() => conditions().memoryId && listEpisodes()));
connect();
setInterval(() => document.hidden || state.running || connect(), POLL_MS);
