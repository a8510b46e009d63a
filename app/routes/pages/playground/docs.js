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

removeLastingKeys();
const ui = SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#swagger-ui",
  plugins: [tabLongKey],
  deepLinking: true,
  showCommonExtensions: true,
  validatorUrl: null,
  defaultModelsExpandDepth: 0,
  displayRequestDuration: true,
  onComplete: () => keptKey() && ui.preauthorizeApiKey("key", keptKey()),
});
