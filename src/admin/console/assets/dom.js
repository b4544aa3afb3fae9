// Putting the server's markup on the page.

/**
 * @template {Element} T
 * @param {string} selector @param {new () => T} kind @param {ParentNode} [within]
 */
export function find(selector, kind, within = document) {
  const found = within.querySelector(selector);
  if (found instanceof kind) return found;
  throw new Error(`The page has no ${selector}.`);
}

/** @param {string} markup */
export function parse(markup) {
  const template = document.createElement("template");
  template.innerHTML = markup;
  template.content.querySelectorAll("time").forEach(writeTime);
  return template.content;
}

/**
 * Makes `old` hold what `fresh` does. It keeps the nodes that stay, and with them the focus and what has been typed.
 * A node with an id is never reused for another.
 * @param {Element} old @param {ParentNode} fresh
 */
export function morph(old, fresh) {
  const kindOf = (/** @type {Node} */ node) => node.nodeName + (node instanceof Element ? node.id : "");
  const unused = Map.groupBy(old.childNodes, kindOf);
  const wanted = Array.from(fresh.childNodes, (node) => update(unused.get(kindOf(node))?.shift(), node));
  for (const node of [...unused.values()].flat()) node.remove();
  let place = old.firstChild;
  for (const node of wanted) {
    if (node === place) place = node.nextSibling;
    else old.insertBefore(node, place);
  }
}

/** @param {ChildNode | undefined} old @param {ChildNode} fresh */
function update(old, fresh) {
  if (!old || old.isEqualNode(fresh)) return old ?? fresh;
  if (!(old instanceof Element && fresh instanceof Element)) return fresh;
  if (old.matches("[data-loaded], dialog[open], .log:has(> [open])")) return old;
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morph(old, fresh);
  return old;
}

const relative = new Intl.RelativeTimeFormat("en");
const today = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const earlier = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
});
/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const UNITS = [["day", 86_400_000], ["hour", 3_600_000], ["minute", 60_000]];

/** @param {HTMLTimeElement} time */
function writeTime(time) {
  const date = new Date(Number(time.dataset.at));
  const distance = date.getTime() - Date.now();
  const unit = UNITS.find(([, length]) => Math.abs(distance) >= length);
  time.dateTime = time.title = date.toISOString();
  if ("clock" in time.dataset) {
    time.textContent = (date.toDateString() === new Date().toDateString() ? today : earlier).format(date);
  } else if (unit) {
    time.textContent = relative.format(Math.round(distance / unit[1]), unit[0]);
  } else {
    time.textContent = distance > 1000 ? "within a minute" : "just now";
  }
}

let toastTimer = 0;

/** @param {unknown} news Text, or an error. */
export function toast(news) {
  const box = find("#toast", HTMLElement);
  const isError = news instanceof Error;
  box.textContent = isError ? news.message : String(news);
  box.className = isError ? "shown bad" : "shown";
  clearTimeout(toastTimer);
  toastTimer = window.setTimeout(() => box.classList.remove("shown"), isError ? 8000 : 2000);
}
