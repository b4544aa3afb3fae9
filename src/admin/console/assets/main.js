// Signing in, and deciding when the page is refreshed.

import "./actions.js";
import { follow, signIn } from "./api.js";
import { find } from "./dom.js";
import { refresh, refreshSoon } from "./page.js";

const POLL = 2000;
const gate = find("#sign-in", HTMLElement);
const form = find("form", HTMLFormElement, gate);
let following = new AbortController();

/** @param {{ token: string } | { link: string }} proof */
async function enter(proof) {
  const complaint = find(".error", HTMLElement, form);
  complaint.textContent = await signIn(proof).then(() => "", (/** @type {Error} */ error) => error.message);
  form.reset();
}

/** A hidden tab lets go of its stream: a browser allows a server only a few connections. */
function listen() {
  following.abort();
  following = new AbortController();
  if (!document.hidden && gate.hidden) void follow(following.signal, refreshSoon);
}

async function start() {
  const link = location.hash.slice(1);
  if (link) {
    history.replaceState(null, "", location.pathname);
    await enter({ link });
  }
  await refresh();
  listen();
}

form.addEventListener("submit", () => void enter({ token: find("input", HTMLInputElement, form).value }).then(start));
window.addEventListener("popstate", start);
document.addEventListener("visibilitychange", listen);
setInterval(() => document.hidden || !gate.hidden || refreshSoon(), POLL);
await start();
