// Signing in, and deciding when the page is refreshed.

import "./actions.js";
import { follow, signIn } from "./api.js";
import { find, toast } from "./dom.js";
import { refresh, refreshSoon } from "./page.js";

const POLL = 2000;
const gate = find("#sign-in", HTMLElement);
const form = find("form", HTMLFormElement, gate);
let following = new AbortController();

/** @param {{ token: string } | { link: string }} proof */
async function enter(proof) {
  const failure = await signIn(proof).catch((/** @type {Error} */ error) => error);
  form.reset();
  await refresh();
  const complaint = failure?.message ?? "The browser did not keep the cookie. Use the address in [admin] advertise.";
  find(".error", HTMLElement, form).textContent = gate.hidden ? "" : complaint;
  if (failure && gate.hidden) toast(failure);
  listen();
}

/** A hidden tab lets go of its stream: a browser allows a server only a few connections. */
function listen() {
  following.abort();
  following = new AbortController();
  if (!document.hidden && gate.hidden) void follow(following.signal, refreshSoon);
}

async function start() {
  const link = location.hash.slice(1);
  history.replaceState(null, "", location.pathname + location.search);
  await (link ? enter({ link }) : refresh().then(listen));
}

form.addEventListener("submit", () => enter({ token: find("input", HTMLInputElement, form).value }));
window.addEventListener("popstate", start);
document.addEventListener("visibilitychange", listen);
document.addEventListener("shown", () => gate.hidden || following.abort());
setInterval(() => document.hidden || !gate.hidden || refreshSoon(), POLL);
await start();
