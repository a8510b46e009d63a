// Following the server: its model, the key that it accepts, and its outages.

import {views} from "./choices.js";
import {getJson} from "./server.js";
import {becomeCaller, field, ready, state, update} from "./state.js";

const PATIENCE_MS = 15_000;  // a network that drops packets never says no

let asked = 0, answered = 0, onReturn = () => {};

/** Call the listener whenever the server becomes ready, or has another model or caller. */
export function onConnected(listener) {
  onReturn = listener;
}

function outageText({status, message}) {
  if (/still loading/.test(message)) return "The model is loading. You can send as soon as it is ready.";
  const reason = status ? `The server takes no requests: ${message}.` : message;
  return `${reason} Your work is kept, and the page keeps trying.`;
}

/** What the server says of itself. `learned` is filled as far as the server answers. */
async function ask(learned) {
  const get = path => getJson(path, {signal: AbortSignal.timeout(PATIENCE_MS)}), settled = ready();
  if (!settled) learned.caller = (await get("caller")).name;  // which a loading server knows too
  const info = await get("info");
  if (settled && JSON.stringify(info) === JSON.stringify(state.info)) return;
  learned.caller ??= (await get("caller")).name;
  const [fixed, languages] = await Promise.all([
    info.features ? get("fixed-defaults") : {}, info.features?.languages ? get("languages") : [],
  ]);
  learned.server = {info, fixed, languages: languages.sort((one, other) => one.name.localeCompare(other.name))};
}

export async function connect() {
  const ticket = ++asked, key = field("key").trim(), learned = {};
  const error = await ask(learned).then(() => null, error => error), refused = error?.status === 401;
  if (ticket < answered || key !== field("key").trim()) return;  // a newer answer has come, or is on its way
  answered = ticket;
  update(() => {
    state.outage = error && !refused ? outageText(error) : null;
    if (refused) {
      state.locked = true;
      if (state.keyError?.message !== error.message) state.keyError = error;
      if (!key) state.info = null;  // whereas a slip in the key leaves the page as it is
    } else if ("caller" in learned) {
      Object.assign(state, {locked: false, keyError: null}, learned.server);
      becomeCaller(learned.caller);
      if (state.info && !views(state.info).includes(state.view)) [state.view] = views(state.info);
    }
  });
  if (learned.server) onReturn();
}

/** Whether a failure is one that the banner or the key's field now tells, for as long as it lasts. */
export async function toldElsewhere(error) {
  if (!error.outage && error.status !== 401) return false;
  await connect();
  return !ready();
}
