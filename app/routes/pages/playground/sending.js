// Sending what the composer has, and taking in the reply.

import {advised} from "./advice.js";
import {conditions} from "./conditions.js";
import {toldElsewhere} from "./connection.js";
import {resultFile} from "./documents.js";
import {copy} from "./files.js";
import {loadMemory} from "./memory.js";
import {blamePicture, picturesProblem} from "./pictures.js";
import {activity} from "./replies.js";
import {curlCommand, request} from "./request.js";
import {Problem, call, frames, getJson} from "./server.js";
import {chatName, field, mine, openCall, picturesOf, ready, replyName, state, turns, update} from "./state.js";
import {save} from "./storage.js";

const INPUT_OF_VIEW = {chat: "message", text: "prompt", document: "document", compare: "subject", handler: "body"};

/** The turns that a request would have now. */
function asking() {
  const text = field(INPUT_OF_VIEW[state.view]), call = state.view === "chat" && openCall();
  const turn = call ? {role: "tool", text, callId: call.id} : {role: "user", text};
  return state.view === "chat" ? [...turns(), {...turn, pictures: state.pictures}] : [turn];
}

async function receive(reply, {path, body, read}, signal) {
  const options = {method: "POST", body, signal};
  if (reply.view === "compare") {
    reply.ranking = read(await getJson(path, options));
  } else if (reply.view === "handler") {
    reply.result = JSON.stringify(await getJson(path, options), null, 2);
  } else {
    for await (const frame of frames(await call("generate_stream", options))) {
      update(() => {
        const {token, reasoning, latency_ms: ms} = frame, text = token.special ? "" : token.text;
        reply.tokens.push({text, reasoning, ms, chance: Math.exp(token.logprob ?? 0)});
        Object.assign(reply, {text: reply.text + text, calls: frame.tool_calls, details: frame.details});
        if (reply.looking) state.status = activity(Object.assign(reply, {looking: false}));
      }, true);
    }
  }
}

export async function send() {
  if (state.running || state.reading || !ready() || !conditions().sends) return;
  const {view} = state, input = INPUT_OF_VIEW[view], text = field(input), asked = asking();
  const [shelf, name] = view === "chat" ? [mine().chats, chatName()] : [mine().replies, replyName()];
  const before = shelf[name], controller = new AbortController();
  const {pictures = []} = asked.at(-1), sent = picturesOf(asked);
  const reply = {
    role: "assistant", view, text: "", tokens: [], outcome: "running",
    remembering: conditions().memoryId, looking: pictures.length > 0, file: view === "document" && resultFile(),
  };
  let outgoing;
  try {
    if (!text.trim() && !pictures.length) throw new Problem("Write something first.", {field: input});
    if (picturesProblem(sent)) throw new Problem(picturesProblem(sent));
    outgoing = request(asked);
  } catch (error) {
    return update(() => Object.assign(state, {error, status: ""}));
  }
  update(() => {
    Object.assign(state, {error: null, status: "", curl: "", charted: null});
    if (view === "chat") [state.fields.message, state.pictures] = ["", []];
    shelf[name] = view === "chat" || view === "text" ? asked : [];
    if (view === "chat" && openCall()) return;  // another call still waits for its result
    shelf[name].push(reply);
    Object.assign(state, {running: {reply, controller}, status: activity(reply)});
  });
  if (!state.running) return;
  const shown = shelf[name], error = await receive(reply, outgoing, controller.signal).then(() => null, error => error);
  const stopped = controller.signal.aborted, told = error && !stopped && await toldElsewhere(error);
  update(() => {
    reply.outcome = stopped ? "stopped" : "ended";
    Object.assign(state, {running: null, status: stopped ? "Stopped." : error ? "" : "Finished."});
    if (stopped || !error) return;
    if (reply.tokens.length) {
      reply.error = advised(error).message;
      return;
    }
    // It was refused, so the text and the pictures go back to be sent again.
    if (shelf[name] === shown) shelf[name] = before ?? [];
    if (view === "chat") state.fields.message = [text, field("message")].filter(Boolean).join("\n");
    state.pictures = [...pictures, ...state.pictures];
    if (!told) blamePicture((state.error = advised(error)), sent);
  });
  save();
  if (reply.remembering) await loadMemory();
}

export const stop = () => state.running?.controller.abort();

export async function copyAsCurl() {
  const drafting = state.view !== "chat" || field("message").trim() || state.pictures.length || !turns().length;
  const asked = drafting ? asking() : turns().slice(0, turns().findLastIndex(turn => !turn.tokens) + 1);
  try {
    const command = curlCommand(request(asked));
    update(() => Object.assign(state, {curl: command, error: null}));
  } catch (error) {
    return update(() => (state.error = error));
  }
  await copy(state.curl);
}
