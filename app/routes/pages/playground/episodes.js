// The elements of the memory view: a memory's stored sentences, and the list of memories.

import {action, counted, element, plain} from "./elements.js";

const badge = text => element("span.badge", text);

/** Why an episode is not recalled as a current fact, with the button that overrules that. */
function standing({id, kind, hidden, replaced_by: replaced, correction, erased}) {
  if (erased) return [action("Put back", "putBack", id)];
  if (hidden) return [badge("Hidden"), "You asked to forget this.", action("Restore", "restore", id)];
  if (kind !== "fact") {
    return [badge(kind[0].toUpperCase() + kind.slice(1)), "Only facts are recalled.", action("It is a fact", "makeFact", id)];
  }
  if (replaced === null) return null;
  return [badge("Outdated"), correction && element("span", `Replaced by “${correction}”`), action("Still true", "makeCurrent", id)];
}

/** An erased one keeps its place, and has no button where "Erase" was, so a second click hits nothing. */
export function episodeElement(episode) {
  const {id, text, created, erased, hidden, replaced_by: replaced} = episode, about = standing(episode);
  const look = erased ? ".erased" : hidden ? ".withheld" : replaced !== null ? ".outdated" : "";
  const row = element(
    `li${look}`,
    element("div", plain(text), about && element("p.standing", about)),
    element("time.faint", new Date(created).toLocaleString([], {dateStyle: "medium", timeStyle: "short"})),
    erased ? element("span.faint", "Erased") : action("Erase", "erase", id),
  );
  return Object.assign(row, {tabIndex: -1});  // it takes the focus from a button that is gone
}

export function memoryElement({memory_id: id, episode_count: count}, current) {
  const button = element("button", id, element("span.faint", counted(count, "sentence")));
  Object.assign(button, {value: id, ariaCurrent: current}).dataset.action = "openMemory";
  return element("li", button);
}
