// The API key. It lasts as long as the tab, in which the playground and the docs share it.

const STORAGE = `tokenmill:${new URL(".", location).pathname}key`;
export const PLAYGROUND_STORAGE = `tokenmill:${new URL("playground", location).pathname}`;

export const keptKey = () => sessionStorage.getItem(STORAGE) ?? "";

export function keepKey(key) {
  if (key) sessionStorage.setItem(STORAGE, key);
  else sessionStorage.removeItem(STORAGE);
}

/** Remove the keys that earlier versions of either page left on the disk. */
export function removeLastingKeys() {
  const playground = JSON.parse(localStorage.getItem(PLAYGROUND_STORAGE));
  if (playground?.fields && "key" in playground.fields) {
    delete playground.fields.key;
    localStorage.setItem(PLAYGROUND_STORAGE, JSON.stringify(playground));
  }
  // Swagger UI's entry, if it has our scheme; another app may have had this address.
  if (localStorage.getItem("authorized")?.includes('"key":{')) localStorage.removeItem("authorized");
}
