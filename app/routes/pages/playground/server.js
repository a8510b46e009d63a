// Calls to the server. Addresses are relative, so that a proxy may add a prefix.

import {field} from "./state.js";

/** A failure to show, beside the control that `field` names, if any. */
export class Problem extends Error {
  constructor(message, {field, status} = {}) {
    super(message);
    Object.assign(this, {field, status});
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
    throw error.name === "AbortError" ? error : new Problem("The server cannot be reached.");
  });
  const {ok, status} = response;
  if (ok) return response;
  if (status === 401) throw new Problem(keyProblem(key), {field: "key", status});
  const {error = `The server answered ${status}.`} = await response.json().catch(() => ({}));
  const named = error.match(/`(?:parameters\.)?(\w+)/)?.[1];
  const message = error.replace("Input validation error: ", "").replaceAll("`parameters.", "`");
  throw new Problem(message, {field: named, status});
}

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
