// Calls to the server, as the person who has signed in.

/** The half of a session that is no cookie. Only this origin can read it. */
const KEY = "keyward-session";

export class Refused extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} line A method and a path, as in "PUT /bindings".
 * @param {{ body?: object, version?: string, signal?: AbortSignal }} [more]
 */
export async function call(line, { body, version, signal } = {}) {
  const [method, path = ""] = line.split(" ");
  const headers = new Headers({ "X-Keyward-Console": localStorage.getItem(KEY) ?? "none" });
  if (version) headers.set("If-Match", `"${version}"`);
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body), signal }).catch(() => {
    throw new Refused(0, "Keyward cannot be reached.");
  });
  if (response.ok) return response;
  const error = await response.json().catch(() => ({ message: `The server answered ${response.status}.` }));
  throw new Refused(response.status, error.message);
}

/** @param {{ token: string } | { link: string }} proof */
export async function signIn(proof) {
  const response = await call("POST /console/session", { body: proof });
  localStorage.setItem(KEY, (await response.json()).key);
}

/**
 * Follows the questions until `signal` says to stop, connecting again when the stream breaks.
 * @param {AbortSignal} signal
 * @param {(kind: string, data: any) => void} onEvent Gets "connected" too, since events may have been missed before.
 */
export async function follow(signal, onEvent) {
  while (!signal.aborted) {
    const failure = await readEvents(signal, onEvent).catch((/** @type {unknown} */ error) => error);
    if (failure instanceof Refused && failure.status === 403) return;
    await new Promise((resume) => setTimeout(resume, 2000));
  }
}

/** @param {AbortSignal} signal @param {(kind: string, data: any) => void} onEvent */
async function readEvents(signal, onEvent) {
  const response = await call("GET /events?refusals=false", { signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  onEvent("connected", null);
  for (let rest = "", next; (next = await reader?.read()) && !next.done; ) {
    const events = (rest + next.value).split("\n\n");
    rest = events.pop() ?? "";
    for (const event of events) {
      const [, kind, data] = /^event: (.+)\ndata: (.+)$/s.exec(event) ?? [];
      if (kind && data) onEvent(kind, JSON.parse(data));
    }
  }
}
