// The questions' cards: keys, notifications, and keeping a click from landing on the wrong one.

import { follow } from "./api.js";

const SETTLING = 600;
let settleTimer = 0;
/** Where the card that last had the focus stood. */
let place = 0;

const cards = () => [...document.querySelectorAll("article")];

/**
 * When a card or a row goes, another slides under the pointer, and an agent can time that. So clicks wait a moment.
 * @param {() => void} change
 */
export function keepingPlace(change) {
  const top = (/** @type {Element} */ card) => card.getBoundingClientRect().top;
  const before = new Map([...document.querySelectorAll("article, .row[id]")].map((card) => [card, top(card)]));
  change();
  if (![...before].some(([card, was]) => !card.isConnected || Math.abs(top(card) - was) > 4)) return;
  document.body.classList.add("settling");
  clearTimeout(settleTimer);
  settleTimer = window.setTimeout(() => document.body.classList.remove("settling"), SETTLING);
}

document.addEventListener("focusin", ({ target }) => {
  place = Math.max(0, cards().findIndex((card) => target instanceof Node && card.contains(target)));
});

// A key answers only the card that has the focus, and the focus never moves to a card by itself.
document.addEventListener("keydown", (event) => {
  const { target } = event;
  if (!(target instanceof HTMLElement) || event.ctrlKey || event.metaKey || event.altKey) return;
  const card = target.closest("article");
  if (event.key === "Escape") card?.focus();
  if (target.closest("input, select, dialog")) return;
  const key = event.key.toUpperCase();
  if (key === "J" || key === "K") {
    const all = cards();
    all[card ? all.indexOf(card) + (key === "J" ? 1 : -1) : Math.min(place, all.length - 1)]?.focus();
  } else if (key === "N" && card) {
    event.preventDefault();
    card.querySelector("input")?.focus();
  } else if (card && !event.repeat) {
    [...card.querySelectorAll("button")].find((button) => button.dataset.key === key)?.click();
  }
});

let isNotifying = false;

/** One tab notifies for all: a browser allows a server only a few connections. */
function offerNotifications() {
  const permission = window.isSecureContext && "Notification" in window ? Notification.permission : "denied";
  const button = document.getElementById("notify");
  document.body.classList.toggle("may-ask-to-notify", permission === "default");
  if (button) button.onclick = () => Notification.requestPermission().then(offerNotifications);
  if (!button || permission !== "granted" || isNotifying) return;
  isNotifying = true;
  void navigator.locks.request("notifications", () => follow(new AbortController().signal, notify));
}

/** @param {string} kind @param {{ id: string, agent: string, method: string, url: string }} question */
function notify(kind, question) {
  if (kind !== "approval.requested" || document.hasFocus()) return;
  const body = `${question.method} ${question.url}`.slice(0, 200);
  const notification = new Notification(`${question.agent} needs an answer`, { body, tag: question.agent });
  notification.onclick = () => {
    window.focus();
    location.assign(`/console/approvals/${question.id}`);
  };
}

document.addEventListener("shown", offerNotifications);
