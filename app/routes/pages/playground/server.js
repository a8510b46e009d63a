// Calls to the server. Addresses are relative, so that a proxy may add a prefix.

import {field} from "./state.js";

const UNREACHABLE = "The server cannot be reached.";

/** A failure to show, beside the control that `field` names, if any. An `outage` is no fault of the request. */
export class Problem extends Error {
  constructor(message, {field, status, outage = false} = {}) {
    super(message);
    Object.assign(this, {field, status, outage});
  }
}

function keyProblem(key) {
  if (!key) return "Enter this server's API key.";
  return /[^ -~]/.test(key)
    ? "The key is wrong. It has unusual characters, such as curly quotes."
    : "The key is wrong.";
}

export async function call(path, options = {}) {
  const key = field("key").trim();
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));  // a header holds no others
  const headers = key ? {authorization: `Bearer ${bytes}`} : {};
  const response = await fetch(path, {...options, headers}).catch(error => {
    throw error.name === "AbortError" ? error : new Problem(UNREACHABLE, {outage: true});
  });
  const {ok, status} = response;
  if (ok) return response;
  if (status === 401) throw new Problem(keyProblem(key), {field: "key", status});
  const {error} = await response.json().catch(() => ({}));
  if (!error && status >= 502) throw new Problem(UNREACHABLE, {outage: true});  // as a proxy says it
  throw new Problem(error?.message ?? error ?? `The server answered ${status}.`, {status, outage: status === 503});
}

export const getJson = async (path, options) => (await call(path, options)).json();

/** The frames of a stream, up to the last one, which has the details. */
export async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const frame of events.map(event => JSON.parse(event.slice("data:".length)))) {
      if (frame.error) throw new Problem(frame.error);
      yield frame;
      if (frame.details) return;
    }
  }
  throw new Problem("The reply broke off.");
}
