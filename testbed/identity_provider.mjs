// oidc-provider on loopback. Its own pages load fonts from elsewhere, so these stand in for them.
// Usage: node identity_provider.mjs NODE_MODULES SETTINGS_FILE. People are read from that file at every sign-in.
import { generateKeyPairSync } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [modules, file] = process.argv.slice(2);
const settings = () => JSON.parse(readFileSync(file));
const { port, audience, clients } = settings();
const { default: Provider } = await import(pathToFileURL(createRequire(`${modules}/`).resolve("oidc-provider")));
const claimsOf = (login) => ({ email: `${login}@example.com`, email_verified: true, groups: settings().people[login] });
// Exporting a new key afterwards can deadlock with Node's garbage collector.
const asJwk = { privateKeyEncoding: { format: "jwk" }, publicKeyEncoding: { format: "jwk" } };
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048, ...asJwk });

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients,
  jwks: { keys: [privateKey] },
  claims: { email: ["email", "email_verified"], profile: ["groups"] },
  pkce: { required: () => true },
  findAccount: (_, login) => ({ accountId: login, claims: () => ({ sub: login, ...claimsOf(login) }) }),
  extraTokenClaims: (_, token) => claimsOf(token.accountId),
  expiresWithSession: () => false,
  renderError: (context, said) => (context.body = JSON.stringify(said)),
  features: {
    devInteractions: { enabled: false },
    resourceIndicators: {
      useGrantedResource: () => true,
      getResourceServerInfo: () => ({ audience, scope: "api", accessTokenFormat: "jwt" }),
    },
  },
});

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  const login = new URL(request.url, provider.issuer).searchParams.get("login");
  if (!(login in settings().people)) {
    const buttons = Object.keys(settings().people).map((name) => `<p><button name="login" value="${name}">${name}</button>`);
    return response.setHeader("Content-Type", "text/html").end(`<h1>Who are you?</h1><form>${buttons.join("")}</form>`);
  }
  const grant = new provider.Grant({ accountId: login, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  if (params.resource) grant.addResourceScope(params.resource, "api");
  await provider.interactionFinished(request, response, { login: { accountId: login }, consent: { grantId: await grant.save() } });
}

const serve = provider.callback();
createServer((request, response) => {
  // It forgets who signed in, so that one browser can be each person in turn.
  request.headers.cookie = request.headers.cookie?.replace(/(^|; )_session[^;]*/g, "") ?? "";
  if (!request.url.startsWith("/interaction/")) return serve(request, response);
  interact(request, response).catch((error) => response.writeHead(400).end(String(error)));
}).listen(port, "127.0.0.1", () => console.log("listening"));
process.stdin.on("end", () => process.exit()).resume();
