// browser.cjs: one Chromium for all the console's tests. It prints the path of a socket, and ends with standard input.
//
// Each connection gets a profile and a page of its own. Its first line names a folder for downloads and for the file
// `faults`. Each further line is a chain of Playwright's calls on that page, and gets a line with the outcome.

const fs = require("node:fs");
const net = require("node:net");
const os = require("node:os");
const path = require("node:path");
const readline = require("node:readline");
const { chromium } = require("playwright-core");

/** Less than the tests' own, so that a failure comes with Playwright's account of it. */
const PATIENCE = 20_000;
const FLAGS = [
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
  "--no-proxy-server",
  "--disable-quic",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  "--no-first-run",
  "--disable-gpu",
  // Despite the above it would look for accounts and updates. These addresses lead nowhere.
  "--gaia-url=http://127.0.0.1:0",
  "--component-updater=url-source=data:",
];

async function open(browser, folder) {
  const fault = (text) => fs.appendFileSync(path.join(folder, "faults"), `${text}\n`);
  const context = await browser.newContext({ permissions: ["clipboard-read", "clipboard-write"] });
  context.setDefaultTimeout(PATIENCE);
  context.on("weberror", (thrown) => fault(thrown.error().stack));
  context.on("request", (request) => {
    if (!/^(blob:)?http:\/\/127\.0\.0\.1:/.test(request.url())) fault(`A request for ${request.url()}`);
  });
  await context.exposeFunction("reportFault", fault);
  await context.addInitScript(() => {
    document.addEventListener("securitypolicyviolation", ({ violatedDirective, blockedURI }) => {
      window.reportFault(`A violation of ${violatedDirective} by ${blockedURI}`);
    });
  });
  const page = await context.newPage();
  page.on("dialog", (dialog) => {
    fault(`A dialog that says ${dialog.message()}`);
    return dialog.dismiss();
  });
  page.on("download", (download) => download.saveAs(path.join(folder, download.suggestedFilename())).catch(fault));
  return page;
}

async function follow(page, chain) {
  let reached = page;
  for (const [name, ...args] of chain) {
    reached = await (typeof reached[name] === "function" ? reached[name](...args) : reached[name]);
  }
  return { value: reached };
}

async function failure(page, error) {
  const outline = await page.locator("body").ariaSnapshot({ timeout: 2000 }).catch(String);
  return { error: `${error.message}\nThe page:\n${outline}` };
}

async function serve(browser, socket) {
  let page;
  try {
    for await (const line of readline.createInterface({ input: socket })) {
      if (page) {
        const outcome = await follow(page, JSON.parse(line)).catch((error) => failure(page, error));
        socket.write(`${JSON.stringify(outcome)}\n`);
      } else {
        page = await open(browser, line);
      }
    }
  } finally {
    socket.destroy();
    await page?.context().close();
  }
}

async function main() {
  const home = fs.mkdtempSync(path.join(os.tmpdir(), "keyward-browser-"));
  process.on("exit", () => fs.rmSync(home, { recursive: true, force: true }));
  const programs = process.env.PATH.split(":").map((folder) => path.join(folder, "chromium"));
  const browser = await chromium.launch({
    executablePath: programs.find((program) => fs.existsSync(program)) ?? "chromium",
    args: FLAGS,
    env: { PATH: process.env.PATH, HOME: home },
    // Chromium's own sandbox does not start as root.
    chromiumSandbox: process.geteuid() !== 0,
  });
  const address = path.join(home, "socket");
  net.createServer((socket) => serve(browser, socket).catch(console.error)).listen(address, () => console.log(address));
  process.stdin.on("end", () => browser.close().then(() => process.exit())).resume();
}

main();
