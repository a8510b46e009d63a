// The one function that makes the page show the state.

import {choices, views} from "./choices.js";
import {conditions} from "./conditions.js";
import {NUMBERS_OF_METHOD, defaultsNote, placeholder} from "./defaults.js";
import {counted, element} from "./elements.js";
import {episodeElement, memoryElement} from "./episodes.js";
import {slowest, thumbnailElement, turnElement, warningsOf} from "./replies.js";
import {abridged} from "./request.js";
import {field, lastReply, memoryId, openCall, picturesOf, ready, shownTurns, state} from "./state.js";

const $ = id => document.getElementById(id);
const all = selector => document.querySelectorAll(selector);
const NUMBERS = ["max_new_tokens", "no_repeat_ngram_size", ...Object.values(NUMBERS_OF_METHOD).flat()];
const HINTS = {
  chat: "Ask the model anything. Enter sends a message, and Shift+Enter starts a new line.",
  text: "The model reads your prompt exactly as you write it, with no chat template.",
  document: "The result appears here, in the layout of your text.",
  compare: "Press Send to rank the lines below by how well each one matches the text above them.",
  handler: "The JSON body goes to the checkpoint's own handler.py.",
};
const RULES = {
  associative: "The memory learns from the words of your messages.",
  ema: "The memory averages the model's replies into its matrix.",
  surprise: "The memory's matrix learns most from what it did not expect.",
  none: "The memory is read, and nothing is stored.",
};

export function render() {
  const on = conditions(), {info} = state;
  const output = $("output"), height = output.clientHeight;
  const atEnd = output.scrollHeight - output.scrollTop - height < 40;
  for (const each of all("[data-if]")) each.hidden = !on[each.dataset.if];
  for (const tab of all("nav button")) {
    Object.assign(tab, {ariaCurrent: tab.value === state.view, hidden: !(info && views(info).includes(tab.value))});
  }
  if (info) $("work").dataset.view = state.view;
  else delete $("work").dataset.view;
  setText($("model"), info && !state.locked ? `${info.model_id} · ${info.backend} · ${info.runtime}` : "");
  setNotice($("banner"), state.outage);
  renderControls();
  renderComposer();
  renderTurns(info ? HINTS[state.view] : state.keyError ? "This server needs an API key." : "Waiting for the server…", atEnd);
  if (on.timed) renderLatency(state.charted ?? lastReply());
  if (on.memory) renderMemory();
  else for (const list of [$("episodes"), $("memories")]) list.replaceChildren();
  renderErrors();
  // Thumbnails and the chart take their room from the replies, whose end must stay in view.
  if (on.chat && atEnd && output.clientHeight < height) output.scrollTop = output.scrollHeight;
}

function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;  // which would undo a selection
}

function setNotice(target, text) {
  setText(target, text || "");
  target.hidden = !text;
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
  const before = [...list.children], kept = new Set(children);
  const focused = before.findIndex(child => child.contains(document.activeElement));
  for (const old of before) if (!kept.has(old)) old.remove();
  children.forEach((child, place) => {
    if (list.children[place] !== child) list.insertBefore(child, list.children[place] ?? null);
  });
  if (focused >= 0 && !list.contains(document.activeElement)) {
    const heir = children[focused];
    (heir?.hasAttribute("tabindex") ? heir : heir?.querySelector("button"))?.focus({preventScroll: true});
  }
  return children.length !== before.length || children.some((child, place) => child !== before[place]);
}

function renderControls() {
  for (const control of all("main [name]")) {
    const {name} = control, offered = choices(name, state, field);
    if (offered && String(offered.map(each => each.value)) !== control.dataset.offered) {
      control.replaceChildren(...offered.map(({label, value}) => new Option(label, value)));
      control.dataset.offered = offered.map(each => each.value);
    }
    if (control.value !== field(name)) control.value = field(name);
    if (NUMBERS.includes(name)) control.placeholder = placeholder(name);
  }
  setText($("source-name"), state.file?.name ?? "Your text");
  setText($("defaults-note"), defaultsNote());
  setText($("rule-note"), memoryId() ? RULES[field("update_rule")] ?? "" : "With no memory id, nothing is recalled or stored.");
}

function renderComposer() {
  const call = openCall(), warnings = warningsOf(lastReply()).length;
  setText($("asking"), call ? `The result of ${call.function.name}` : "Message");
  $("send").disabled = !ready() || Boolean(state.running || state.reading);
  renderList($("pictures"), state.pictures, thumbnailElement);
  setText($("status"), state.status);
  setNotice($("warnings"), warnings && counted(warnings, "warning"));
  setNotice($("curl"), abridged(state.curl));
}

let firstTurn = null;

function renderTurns(hint, atEnd) {
  const output = $("output"), display = field("display"), items = state.info ? shownTurns() : [];
  const grew = items.length > output.children.length, another = firstTurn !== (firstTurn = items[0]);
  const version = turn => [display, turn.tokens?.length, turn.outcome, turn.skippedFrom, picturesOf([turn]).length].join();
  output.dataset.hint = hint ?? "";
  const changed = renderList(output, items, (turn, place) => turnElement(turn, place, display), version);
  if (state.view !== "chat" && state.view !== "text") {  // a result is read from its start
    if (another) output.scrollTop = 0;
  } else if (changed && (atEnd || grew || another)) {
    output.scrollTop = output.scrollHeight;
  }
}

function renderLatency({tokens}) {
  const gaps = tokens.map(token => token.ms), top = slowest(tokens);
  const later = gaps.length - 1, total = gaps.reduce((sum, ms) => sum + ms, 0);
  setText($("first"), gaps.length ? `${gaps[0].toFixed(0)} ms` : "–");
  setText($("gap"), later > 0 ? `${((total - gaps[0]) / later).toFixed(1)} ms` : "–");
  setText($("rate"), total ? (1000 * gaps.length / total).toFixed(1) : "–");
  const scale = gaps.length ? `, up to ${top.toFixed(1)} ms` : "";
  setText($("scale"), `The wait for each token${scale}.${gaps.includes(0) ? " Some arrived together." : ""}`);
  const bar = (ms, place) => `M${place} 1h.8v-${Math.max(0.03, Math.min(1, ms / top)).toFixed(3)}h-.8z`;
  const [first = "", ...others] = gaps.map(bar);
  $("chart").setAttribute("viewBox", `0 0 ${Math.max(gaps.length, 48)} 1`);
  $("first-bar").setAttribute("d", first);
  $("bars").setAttribute("d", others.join(""));
}

function memoryHeading() {
  const {episodes, count} = state.memory, shown = episodes.filter(each => !each.erased).length;
  if (!memoryId()) return "Enter a memory id, or choose one of your memories.";
  if (count === null) return "";
  if (!count) return `“${memoryId()}” is empty. What you say in the chat is stored here.`;
  const none = field("query").trim() ? "nothing matches" : `none is ${field("listing") || "shown"}`;
  return `${counted(count, "sentence")} in “${memoryId()}”${shown === count ? "" : ` · ${shown ? `${shown} shown` : none}`}`;
}

function renderMemory() {
  const {episodes, note, error} = state.memory, isOpen = each => each.memory_id === memoryId();
  renderList($("episodes"), episodes, episodeElement, each => [each.erased, each.hidden, each.kind, each.replaced_by].join());
  renderList(
    $("memories"), state.memories.listed, each => memoryElement(each, isOpen(each)), each => [isOpen(each), each.episode_count].join());
  setText($("memory-count"), memoryHeading());
  setText($("memory-note"), note);
  setNotice($("memory-error"), error);
}

let shownErrors = [];

/** An error stands beside its control, or else above the buttons. It scrolls into view once. */
function renderErrors() {
  const errors = [state.keyError, state.error].filter(Boolean), earlier = shownErrors;
  if (errors.length === earlier.length && errors.every(error => earlier.includes(error))) return;
  shownErrors = errors;
  for (const old of all("label > .error")) old.remove();
  for (const control of all("[aria-invalid]")) control.removeAttribute("aria-invalid");
  setNotice($("error"), "");
  for (const error of errors) {
    const control = [...all("label > [name]")].find(x => x.name === error.field && x.checkVisibility());
    const message = control ? Object.assign(element("span.error"), {role: "alert"}) : $("error");
    setNotice(message, error.message);
    control?.after(message);
    control?.setAttribute("aria-invalid", true);
    if (!earlier.includes(error)) message.scrollIntoView({block: "nearest"});
  }
}
