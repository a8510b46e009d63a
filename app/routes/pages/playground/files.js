// Handing something to the user, as a download or on the clipboard.

import {state, update} from "./state.js";

export function download(name, content) {
  // With this type, no browser shows a model's HTML as a page of this site.
  const href = URL.createObjectURL(new Blob([content], {type: "application/octet-stream"}));
  Object.assign(document.createElement("a"), {href, download: name}).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Browsers give `navigator.clipboard` only to secure pages, which a server on a local network is not. */
function copyByCommand(text) {
  const fill = event => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  removeEventListener("copy", fill);
  return copied;
}

export async function copy(text) {
  const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false) || copyByCommand(text);
  update(() => (state.status = copied ? "Copied." : "The browser refused to copy. Select the text, and copy it."));
}
