// Swagger UI. Its own way of remembering a key would keep that on the disk.

import {keepKey, keptKey, removeLastingKeys} from "./key.js";

const tabLongKey = () => ({statePlugins: {auth: {wrapActions: {
  authorize: authorize => schemes => {
    keepKey(schemes.key?.value);
    return authorize(schemes);
  },
  logout: logout => schemes => {
    keepKey("");
    return logout(schemes);
  },
}}}});

/** A part of the schema with its references filled in. One that leads back to itself stays a reference. */
function resolved(schema, node, within = []) {
  if (Array.isArray(node)) return node.map(each => resolved(schema, each, within));
  if (node === null || typeof node !== "object" || within.includes(node.$ref)) return node;
  const {$ref, ...own} = node;
  const filled = Object.fromEntries(Object.entries(own).map(([key, value]) => [key, resolved(schema, value, within)]));
  if (!$ref) return filled;
  return {...resolved(schema, at(schema, $ref.split("/").slice(1)), [...within, $ref]), ...filled, $$ref: $ref};
}

const at = (schema, path) => path.reduce((node, key) => node?.[key], schema);

// Swagger UI's own resolver converts the whole schema whenever a route is opened, which takes seconds.
const quickResolver = () => ({fn: {
  resolveSubtree: async (schema, path) => ({spec: resolved(schema, at(schema, path)), errors: []}),
}});

// A response's id cannot be known in advance, so the examples say `latest`.
let latest = "latest";
const responseInterceptor = response => {
  const made = response.url.endsWith("/v1/responses") && /"id":"(resp_\w+)".*?"store":true/.exec(response.text);
  if (made) latest = made[1];
  return response;
};
const requestInterceptor = request =>
  Object.assign(request, {url: request.url.replace(/(\/v1\/responses\/)latest\b/, `$1${latest}`)});

const dark = matchMedia("(prefers-color-scheme: dark)");
(dark.onchange = () => document.documentElement.classList.toggle("dark-mode", dark.matches))();

removeLastingKeys();
const ui = SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#swagger-ui",
  plugins: [tabLongKey, quickResolver],
  tagsSorter: (one, other) => (one === "operations") - (other === "operations"),  // health checks go last
  requestInterceptor,
  responseInterceptor,
  deepLinking: true,
  showCommonExtensions: true,
  validatorUrl: null,
  defaultModelsExpandDepth: 0,
  displayRequestDuration: true,
  onComplete: () => keptKey() && ui.preauthorizeApiKey("key", keptKey()),
});
