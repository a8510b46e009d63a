// The one function that makes the page show the state.

import {element, episodeElement, slowest, thumbnailElement, turnElement} from "./elements.js";
import {NUMBERS_OF_METHOD, abridged, placeholder} from "./request.js";
import {conditions, field, mine, openCall, picturesOf, replyName, state, turns} from "./state.js";

const $ = id => document.getElementById(id);
const all = selector => document.querySelectorAll(selector);
const NUMBERS = ["max_new_tokens", "no_repeat_ngram_size", ...Object.values(NUMBERS_OF_METHOD).flat()];
const HINTS = {
  chat: "Say something. Each token of the reply is shaded by how long it took.",
  text: "The model reads your prompt as it is, with no chat template.",
  document: "Paste a text of any length. Each part will appear beside its result.",
  handler: "The body goes to the checkpoint's own handler.py.",
  encoder: "This server embeds or reranks, and writes no text. Try it under API docs.",
};

export function render() {
  const on = conditions(), {info} = state;
  const output = $("output"), height = output.clientHeight;
  const atEnd = output.scrollHeight - output.scrollTop - height < 40;
  for (const each of all("[data-if]")) each.hidden = !on[each.dataset.if];
  for (const tab of all("nav button")) tab.ariaCurrent = tab.value === state.view;
  const waiting = state.locked ? "Locked" : "Waiting for the server and its model…";
  setText($("model"), info && !state.locked ? `${info.model_id} · ${info.backend} · ${info.runtime}` : waiting);
  renderControls();
  renderComposer();
  renderTurns(info ? HINTS[state.view] : state.locked ? "This server needs an API key." : waiting, atEnd);
  renderLatency(state.charted ?? shownTurns().findLast(turn => turn.tokens));
  renderMemory();
  renderError();
  // Thumbnails take their room from the replies, whose end must stay in view.
  if (on.chat && atEnd && output.clientHeight < height) output.scrollTop = output.scrollHeight;
}

export const shownTurns = () => (state.view === "chat" ? turns() : mine().replies[replyName()] ?? []);

function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;  // which would undo a selection
}

// An element is made again only when its item changes, so that a selection or a fold in it lasts.
const made = new WeakMap();

function renderList(list, items, make, version = () => "") {
  const children = items.map((item, place) => {
    if (made.get(item)?.version !== version(item)) {
      made.set(item, {version: version(item), child: make(item, place)});
    }
    return made.get(item).child;
  });
  const changed = children.length !== list.children.length || children.some((x, i) => x !== list.children[i]);
  for (const old of [...list.children]) if (!children.includes(old)) old.remove();
  children.forEach((child, place) => {
    if (list.children[place] !== child) list.insertBefore(child, list.children[place] ?? null);
  });
  return changed;
}

function renderControls() {
  const [adapters] = all("[name=adapter_id]"), names = ["", ...state.info?.adapters ?? []];
  if (String([...adapters.options].map(option => option.value)) !== String(names)) {
    adapters.replaceChildren(...names.map(name => new Option(name || "The base model", name)));
  }
  for (const control of all("main [name]")) {
    if (control.value !== field(control.name)) control.value = field(control.name);
    if (NUMBERS.includes(control.name)) control.placeholder = placeholder(control.name);
  }
  for (const label of all("[data-method]")) {
    label.classList.toggle("unused", label.dataset.method !== field("method"));
  }
}

function renderComposer() {
  const call = openCall();
  setText($("asking"), call ? `The result of ${call.function.name}` : "Message");
  $("send").disabled = !conditions().connected || state.locked || Boolean(state.running || state.reading);
  $("stop").disabled = !state.running;
  renderList($("pictures"), state.pictures, thumbnailElement);
  setText($("status"), state.status);
  setText($("curl"), abridged(state.curl));
  $("curl").hidden = !state.curl;
}

function renderTurns(hint, atEnd) {
  const output = $("output"), shade = field("shade"), items = state.info ? shownTurns() : [];
  const grew = items.length > output.children.length;
  const version = turn => `${shade} ${turn.tokens?.length} ${turn.outcome} ${picturesOf([turn]).length}`;
  output.dataset.hint = hint;
  const changed = renderList(output, items, (turn, place) => turnElement(turn, place, shade), version);
  if (changed && state.view !== "document" && (atEnd || grew)) output.scrollTop = output.scrollHeight;
}

function renderLatency(reply) {
  const gaps = reply?.tokens.map(token => token.ms) ?? [], top = slowest(reply?.tokens ?? []);
  const later = gaps.length - 1, total = gaps.reduce((sum, ms) => sum + ms, 0);
  setText($("first"), gaps.length ? `${gaps[0].toFixed(0)} ms` : "–");
  setText($("gap"), later > 0 ? `${((total - gaps[0]) / later).toFixed(1)} ms` : "–");
  setText($("rate"), total ? (1000 * gaps.length / total).toFixed(1) : "–");
  setText($("count"), gaps.length ? String(gaps.length) : "–");
  const scale = gaps.length ? `. Bars stop at ${top.toFixed(1)} ms` : "";
  setText($("scale"), `The wait for each token${scale}.${gaps.includes(0) ? " Some arrived together." : ""}`);
  const bar = (ms, place) => `M${place} 1h.8v-${Math.max(0.015, Math.min(1, ms / top)).toFixed(3)}h-.8z`;
  const [first = "", ...others] = gaps.map(bar);
  $("chart").setAttribute("viewBox", `0 0 ${Math.max(gaps.length, 48)} 1`);
  $("first-bar").setAttribute("d", first);
  $("bars").setAttribute("d", others.join(""));
}

function renderMemory() {
  const {episodes, note, error} = state.memory;
  renderList($("episodes"), episodes, episodeElement, each => String([each.erased, each.hidden, each.kind, each.replaced_by]));
  setText($("memory-note"), note);
  setText($("memory-error"), error);
  $("memory-error").hidden = !error;
}

let shownError = null;

function renderError() {
  if (state.error === shownError) return;
  const error = (shownError = state.error);
  for (const old of all("label > .error")) old.remove();
  for (const control of all("[aria-invalid]")) control.removeAttribute("aria-invalid");
  const control = [...all("label > [name]")].find(x => x.name === error?.field && x.checkVisibility());
  $("error").hidden = !error || Boolean(control);
  setText($("error"), $("error").hidden ? "" : error.message);
  if (!error) return;
  // Beside its control, a message need not open with the field's name.
  const reason = error.message.replace(/^`\w+`: (.)/, (_, initial) => initial.toUpperCase());
  const message = control ? element("span.error", reason) : $("error");
  if (control) {
    control.ariaInvalid = true;
    control.after(Object.assign(message, {role: "alert"}));
  }
  message.scrollIntoView({block: "nearest"});
}
