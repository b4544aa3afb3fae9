// Showing the view that the address names, and keeping it current.

import { Refused, call } from "./api.js";
import { keepingPlace } from "./cards.js";
import { find, morph, parse } from "./dom.js";

const app = find("#app", HTMLElement);
let latest = 0;
let shownAddress = "";

/** @param {string} address @param {boolean} [isSearch] */
export function go(address, isSearch = false) {
  history.pushState(null, "", address);
  if (!isSearch) window.scrollTo(0, 0);
  return refresh(isSearch);
}

export async function refresh(isSearch = false) {
  const turn = ++latest;
  const address = (location.pathname.replace(/^\/console\/?/, "") || "home") + location.search;
  const outcome = await call(`GET /console/view/${address}`)
    .then((response) => response.text())
    .catch((/** @type {unknown} */ error) => (error instanceof Refused ? error : new Refused(0, String(error))));
  if (turn !== latest) return;

  const status = outcome instanceof Refused ? outcome.status : 200;
  find("#sign-in", HTMLElement).hidden = status !== 401;
  const isPassing = status === 0 || status >= 500;
  document.body.classList.toggle("offline", isPassing);
  if (isPassing && address === shownAddress) return;
  if (status !== 200) document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  // What was typed or opened belongs to the view that it was in, unless that is only searched.
  if ((address !== shownAddress && !isSearch) || status !== 200) app.replaceChildren();
  else if (address !== shownAddress) app.querySelectorAll(".log > [open]").forEach((row) => row.removeAttribute("open"));
  shownAddress = address;
  if (typeof outcome === "string") keepingPlace(() => morph(app, parse(outcome)));
  else if (status !== 401) app.append(failure(status === 403 ? "This page is not for your role." : outcome.message));
  document.title = app.querySelector("main")?.dataset.title ?? "Keyward";
  document.dispatchEvent(new Event("shown"));
}

/** @param {string} message */
function failure(message) {
  const page = parse(`<main class="gate"><h1></h1><a class="button" href="/console">Back to the console</a></main>`);
  find("h1", HTMLElement, page).textContent = message;
  return page;
}

let isDue = false;
let isBusy = false;

/** For news that may come in a flood: one refresh at a time, and a pause after each. */
export async function refreshSoon() {
  isDue = true;
  if (isBusy) return;
  for (isBusy = true; isDue; ) {
    isDue = false;
    await refresh();
    await new Promise((resume) => setTimeout(resume, 250));
  }
  isBusy = false;
}
