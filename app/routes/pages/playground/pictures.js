// Pictures on their way into a message: pasted, dropped or chosen, and held to the server's limits.

import {Problem} from "./server.js";
import {picturesOf, state, turns, update} from "./state.js";

// A file's own `type` comes from its name, which may be wrong.
const SIGNATURES = {jpeg: /^\xff\xd8/, png: /^\x89PNG/, webp: /^RIFF....WEBP/s, gif: /^GIF8/, bmp: /^BM/};
const BLIND = "This model cannot see pictures.";

const size = bytes => (bytes < 1e6 ? `${+(bytes / 1e3).toFixed(1)} kB` : `${+(bytes / 1e6).toFixed(2)} MB`);

/** Why one request cannot have all of these, if that is so. */
export function picturesProblem(pictures) {
  if (!pictures.length) return null;
  const {features, max_pictures: most, payload_limit: room} = state.info;
  const bytes = pictures.reduce((sum, {url}) => sum + url.length, 0);
  const reason = !features?.pictures ? BLIND
    : pictures.length > most ? `A chat can have ${most} picture${most > 1 ? "s" : ""} at most.`
    : bytes > room && `The chat's pictures would take ${size(bytes)} to send, and the limit is ${size(room)}.`;
  const advice = [state.pictures.length && "remove a picture", picturesOf(turns()).length && "start a new chat"];
  return reason && `${reason} You can ${advice.filter(Boolean).join(" or ") || "use a smaller one"}.`;
}

const loaded = (source, start) => new Promise((resolve, reject) => {
  start(Object.assign(source, {onload: () => resolve(source), onerror: reject}));
});

async function read(file) {
  const {max_picture_bytes: bytes, max_picture_pixels: pixels} = state.info;
  const head = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
  const kind = Object.keys(SIGNATURES).find(each => SIGNATURES[each].test(head));
  if (!kind) throw new Problem("It is not a JPEG, PNG, WebP, GIF or BMP picture.");
  if (file.size > bytes) throw new Problem(`It has ${size(file.size)}, and the limit is ${size(bytes)}.`);
  const typed = file.slice(0, file.size, `image/${kind}`);
  const {result: url} = await loaded(new FileReader(), reader => reader.readAsDataURL(typed));
  const {width, height} = await loaded(new Image(), image => (image.src = url));
  if (width * height > pixels) {
    throw new Problem(`It has ${width} × ${height} pixels, and the limit is ${pixels.toLocaleString("en")}.`);
  }
  return {id: Math.random().toString(36).slice(2), name: file.name, url, ratio: width / height};
}

export async function addPictures(files) {
  const refusal = !state.info ? "Pictures must wait for the server and its model."
    : !state.info.features?.pictures ? BLIND
    : state.view !== "chat" && "Pictures can be sent only in the Chat view.";
  if (refusal) return update(() => (state.error = new Problem(refusal)));
  const refused = [];
  update(() => Object.assign(state, {reading: state.reading + 1, error: null}));
  for (const file of files) {
    try {
      const picture = await read(file);
      const problem = picturesProblem([...picturesOf(turns()), ...state.pictures, picture]);
      if (problem) throw new Problem(problem);
      update(() => Object.assign(state, {pictures: [...state.pictures, picture], curl: ""}));
    } catch (error) {
      const reason = error instanceof Problem ? error.message : "It is damaged, or cannot be read.";
      refused.push(`“${file.name}” was not added. ${reason}`);
    }
  }
  const more = refused.length > 3 ? [`${refused.length - 3} more could not be added.`] : [];
  update(() => {
    state.reading -= 1;
    if (refused.length) state.error = new Problem([...refused.slice(0, 3), ...more].join("\n"));
  });
}

export function pastePictures(event) {
  const {files, types} = event.clipboardData, text = event.clipboardData.getData("text/plain");
  // Office programs put a picture of the copied text beside it, and file managers a file's name.
  if (!files.length || (text.trim() && types.includes("text/html"))) return;
  if (!text || text.includes(files[0].name)) event.preventDefault();
  addPictures([...files]);
}

/** Name the picture that the server refused. One of an earlier turn leaves the chat, or every turn would fail. */
export function blamePicture(error, sent) {
  const [, number, reason] = error.message.match(/^picture (\d+): (.*)/is) ?? [], picture = sent[number - 1];
  if (!picture) return;
  error.message = `The server refused “${picture.name}”: ${reason}`;
  if (state.pictures.includes(picture)) return;
  delete picture.url;
  error.message += "\nIt has left the chat, so you can send again.";
}

export const pictureActions = {
  choosePictures: () => document.getElementById("picture-files").click(),
  removePicture: id => update(() => {
    Object.assign(state, {pictures: state.pictures.filter(each => each.id !== id), error: null, curl: ""});
  }),
};
