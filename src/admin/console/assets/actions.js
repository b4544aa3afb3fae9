// What links, buttons and forms do. The markup says which call each makes.

import { Refused, call } from "./api.js";
import { find, parse, toast } from "./dom.js";
import { go, refresh } from "./page.js";

/**
 * A password field drops line ends, which would spoil a key in PEM.
 * @type {WeakMap<EventTarget, string>}
 */
const pasted = new WeakMap();

document.addEventListener("paste", (event) => {
  const text = event.clipboardData?.getData("text") ?? "";
  if (!(event.target instanceof HTMLInputElement) || event.target.type !== "password" || !/\S\s*\n\s*\S/.test(text)) return;
  event.preventDefault();
  event.target.value = text;
  pasted.set(event.target, text);
});
document.addEventListener("input", ({ target }) => {
  if (target instanceof HTMLInputElement && pasted.delete(target)) target.value = "";
});
document.addEventListener("reset", ({ target }) => {
  if (target instanceof HTMLFormElement) for (const field of target.elements) pasted.delete(field);
});

/** @param {HTMLFormElement | null} form @returns {[string, string][]} Those that are filled in. */
function fieldsOf(form) {
  const fields = [...(form?.elements ?? [])].filter((own) => own instanceof HTMLInputElement || own instanceof HTMLSelectElement);
  return fields.filter((field) => field.value).map((field) => [field.name, pasted.get(field) ?? field.value]);
}

/** Those whose call is under way. */
const busy = new WeakSet();

/** @param {HTMLElement} control A button or a form. */
async function act(control) {
  const form = control.closest("form");
  const data = { ...form?.dataset, ...control.dataset };
  if (!data.call || busy.has(form ?? control)) return;
  if (data.confirm && !(await confirmed(data.confirm, (form?.querySelector("button") ?? control).textContent ?? ""))) return;
  busy.add(form ?? control);
  let line = data.call;
  const body = JSON.parse(data.body ?? "{}");
  for (const [name, value] of fieldsOf(form)) {
    const [outer = "", inner] = name.split(".");
    if (line.includes(`{${name}}`)) line = line.replace(`{${name}}`, encodeURIComponent(value.trim()));
    else body[outer] = inner ? { ...body[outer], [inner]: value } : value;
  }
  try {
    await call(line, { body, version: data.version });
    form?.reset();
    form?.closest("dialog")?.close();
    if (data.done && (!data.version || body.variables)) toast(data.done);
  } catch (error) {
    const place = form?.querySelector(".error");
    if (place && form && error instanceof Refused && error.status === 412) {
      place.textContent = "Somebody has changed it meanwhile. Store again to write your variables over theirs.";
      form.dataset.version = "*";
    } else if (place && error instanceof Error) place.textContent = error.message;
    else toast(error);
  }
  await refresh();
  busy.delete(form ?? control);
}

/** @param {string} question @param {string} deed */
function confirmed(question, deed) {
  const dialog = find("#confirm", HTMLDialogElement);
  find("p", HTMLElement, dialog).textContent = question;
  find(".danger", HTMLElement, dialog).textContent = deed;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resume) => dialog.addEventListener("close", () => resume(dialog.returnValue), { once: true }));
}

/** @param {string} key */
async function reveal(key) {
  const { value } = await (await call("POST /secrets/reveal", { body: { key } })).json();
  const dialog = find("#revealed", HTMLDialogElement);
  const text = find("pre", HTMLElement, dialog);
  find("h2", HTMLElement, dialog).textContent = key;
  text.textContent = value;
  dialog.addEventListener("close", () => text.replaceChildren(), { once: true });
  dialog.showModal();
}

/** @param {string} path */
async function download(path) {
  const href = URL.createObjectURL(await (await call(`GET ${path}`)).blob());
  Object.assign(document.createElement("a"), { href, download: "body.bin" }).click();
  URL.revokeObjectURL(href);
}

/** @param {HTMLButtonElement} button */
async function press(button) {
  const { dataset } = button;
  if (dataset.reveal) await reveal(dataset.reveal);
  else if (dataset.download) await download(dataset.download);
  else if (dataset.open) find(`#${dataset.open}`, HTMLDialogElement).showModal();
  else if ("close" in dataset) button.closest("dialog")?.close();
  else if ("copy" in dataset) {
    getSelection()?.selectAllChildren(find(".rule", HTMLElement, button.closest("details") ?? document));
    await navigator.clipboard?.writeText(String(getSelection())).then(() => toast("Copied"));
  } else await act(button);
}

document.addEventListener("click", (event) => {
  const control = event.target instanceof Element ? event.target.closest("a, button[type=button]") : null;
  const opensTab = event.ctrlKey || event.metaKey || event.shiftKey;
  if (control instanceof HTMLButtonElement) press(control).catch(toast);
  else if (control instanceof HTMLAnchorElement && control.pathname.startsWith("/console") && !opensTab) {
    event.preventDefault();
    void go(control.href);
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || form.method === "dialog") return;
  event.preventDefault();
  if (form.getAttribute("role") === "search") void go(`${form.action}?${new URLSearchParams(fieldsOf(form))}`, true);
  else if (!("buttonsOnly" in form.dataset)) void act(form);
});

document.addEventListener("change", ({ target }) => {
  if (target instanceof HTMLSelectElement && "submit" in target.dataset) target.form?.requestSubmit();
});

// These two do not bubble.
document.addEventListener("close", ({ target }) => {
  if (!(target instanceof HTMLDialogElement)) return;
  target.querySelector("form")?.reset();
  target.querySelector(".error")?.replaceChildren();
}, true);
document.addEventListener("toggle", ({ target }) => {
  if (target instanceof HTMLDetailsElement && target.open && target.dataset.load) load(target).catch(toast);
}, true);

/** @param {HTMLDetailsElement} details */
async function load(details) {
  const markup = await (await call(`GET ${details.dataset.load}`)).text();
  find("[data-loaded]", HTMLElement, details).replaceChildren(parse(markup));
}
