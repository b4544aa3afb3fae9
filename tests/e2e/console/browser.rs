//! Chromium, through Playwright. The tests share one process, in which each [`Page`] has a profile of its own.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tokio::net::UnixStream;
use tokio::sync::Mutex;

use super::{link_for, owner};
use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const PATIENCE: Duration = Duration::from_secs(20);

/// The driver's socket, and the driver, which ends when this process closes its standard input by exiting.
static DRIVER: LazyLock<(String, Child)> = LazyLock::new(|| {
    let mut node = command(program("node"), &std::env::temp_dir()).into_std();
    node.arg(format!("{ROOT}/tests/e2e/node/browser.cjs"));
    node.env("NODE_PATH", format!("{ROOT}/target/test-node/node_modules"));
    let mut child = node.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let socket = BufReader::new(child.stdout.take().unwrap()).lines().next().expect("Chromium did not start");
    (socket.unwrap(), child)
});

/// Dropping it fails the test if a script threw, the content security policy was violated, or another host was sought.
struct Profile {
    wire: Mutex<Wire>,
    folder: tempfile::TempDir,
    base: String,
}

impl Drop for Profile {
    fn drop(&mut self) {
        match fs::read_to_string(self.folder.path().join("faults")) {
            Ok(faults) if std::thread::panicking() => eprintln!("--- the page's faults\n{faults}"),
            Ok(faults) => panic!("the page had faults:\n{faults}"),
            Err(_) => {}
        }
    }
}

/// A page, or a part of it that is looked for afresh at each use. All that is read from it is under the canary check.
#[derive(Clone)]
pub struct Page {
    profile: Rc<Profile>,
    chain: Vec<Value>,
}

impl Page {
    pub async fn blank(keyward: &Keyward) -> Self {
        let socket = tokio::task::spawn_blocking(|| &DRIVER.0).await.unwrap();
        let mut wire = keyward.agent.watched(UnixStream::connect(socket).await.unwrap());
        let (folder, base) = (tempfile::tempdir().unwrap(), format!("http://{}", keyward.server.admin));
        wire.send(format!("{}\n", folder.path().display())).await;
        Self { profile: Rc::new(Profile { wire: wire.into(), folder, base }), chain: Vec::new() }
    }

    /// Signed in, at a view such as `access?scope=org:acme`.
    pub async fn of(keyward: &Keyward, token: &str, view: &str) -> Self {
        let page = Self::blank(keyward).await;
        page.call(json!(["goto", link_for(keyward, token).await])).await;
        page.role("navigation", "Pages").appears().await;
        if !view.is_empty() {
            page.visit(view).await;
        }
        page
    }

    pub async fn owners(keyward: &Keyward, view: &str) -> Self {
        Self::of(keyward, &owner(keyward), view).await
    }

    /// `step` is the name of one of Playwright's members, and its arguments.
    pub fn then(&self, step: Value) -> Self {
        Self { profile: self.profile.clone(), chain: [&self.chain[..], &[step]].concat() }
    }

    pub async fn call(&self, step: Value) -> Value {
        let (chain, mut wire) = (json!(self.then(step).chain), self.profile.wire.lock().await);
        wire.send(format!("{chain}\n")).await;
        let mut outcome: Value = wire.until("\n").await.parse().unwrap();
        if let Some(error) = outcome["error"].as_str() {
            panic!("{chain}: {error}");
        }
        outcome["value"].take()
    }

    /// Loads the address anew, even if only its fragment differs from the present one.
    pub async fn goto(&self, url: &str) {
        self.call(json!(["goto", "about:blank"])).await;
        self.call(json!(["goto", url])).await;
    }

    pub async fn visit(&self, view: &str) {
        self.call(json!(["goto", format!("{}/console/{view}", self.profile.base)])).await;
        self.role("navigation", "Pages").appears().await;
    }

    pub async fn eval(&self, script: &str) -> Value {
        self.call(json!(["evaluate", script])).await
    }

    /// Calls the admin API as the page's own script does, and returns the status.
    pub async fn fetch(&self, line: &str, body: Value) -> Value {
        let send = format!("api.call({}, {})", json!(line), json!({"body": body}));
        self.eval(&format!(
            "import('/console/assets/api.js').then(api => {send}).catch(no => no).then(it => it.status)"
        ))
        .await
    }

    pub async fn press(&self, key: &str) {
        self.then(json!(["keyboard"])).call(json!(["press", key])).await;
    }

    /// Key by key, into whatever has the focus.
    pub async fn type_in(&self, text: &str) {
        self.then(json!(["keyboard"])).call(json!(["type", text])).await;
    }

    pub fn download(&self, name: &str) -> PathBuf {
        self.profile.folder.path().join(name)
    }

    pub fn role(&self, role: &str, name: &str) -> Self {
        self.then(json!(["getByRole", role, {"name": name, "exact": true}]))
    }

    pub fn any(&self, role: &str) -> Self {
        self.then(json!(["getByRole", role]))
    }

    pub fn button(&self, name: &str) -> Self {
        self.role("button", name)
    }

    /// A button by part of its name, which may also hold a key or a size.
    pub fn choice(&self, name: &str) -> Self {
        self.then(json!(["getByRole", "button", {"name": name}]))
    }

    pub fn link(&self, text: &str) -> Self {
        self.any("link").with(text)
    }

    pub fn field(&self, label: &str) -> Self {
        self.then(json!(["getByLabel", label, {"exact": true}])).then(json!(["filter", {"visible": true}]))
    }

    pub fn css(&self, selector: &str) -> Self {
        self.then(json!(["locator", selector]))
    }

    pub fn by_id(&self, id: &str) -> Self {
        self.css(&format!("[id='{id}']"))
    }

    pub fn with(&self, text: &str) -> Self {
        self.then(json!(["filter", {"hasText": text}]))
    }

    pub fn card(&self, text: &str) -> Self {
        self.any("article").with(text)
    }

    pub async fn click(&self) {
        self.call(json!(["click"])).await;
    }

    pub async fn fill(&self, text: &str) {
        self.call(json!(["fill", text])).await;
    }

    pub async fn select(&self, label: &str) {
        self.call(json!(["selectOption", {"label": label}])).await;
    }

    pub async fn value(&self) -> Value {
        self.call(json!(["inputValue"])).await
    }

    pub async fn count(&self) -> Value {
        self.call(json!(["count"])).await
    }

    pub async fn appears(&self) {
        self.call(json!(["waitFor"])).await;
    }

    pub async fn goes(&self) {
        self.call(json!(["waitFor", {"state": "hidden"}])).await;
    }

    /// What a person can read here, with single spaces.
    pub async fn text(&self) -> String {
        let part = if self.chain.is_empty() { self.css("body") } else { self.clone() };
        let texts: Vec<String> = serde_json::from_value(part.call(json!(["allInnerTexts"])).await).unwrap();
        Vec::from_iter(texts.iter().flat_map(|text| text.split_whitespace())).join(" ")
    }

    /// Waits for this text, in any letter case, since a style may change that.
    pub async fn shows(&self, expected: &str) {
        let start = Instant::now();
        loop {
            let text = self.text().await;
            if text.to_lowercase().contains(&expected.to_lowercase()) {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "expected {expected:?} at {} in:\n{text}", json!(self.chain));
            pause(50).await;
        }
    }
}

#[tokio::test]
async fn a_script_error_and_a_breach_of_the_content_security_policy_are_noticed() {
    let (_origin, keyward) = super::start("").await;
    let page = Page::owners(&keyward, "").await;
    page.eval("setTimeout(() => { throw new Error('planted') }); document.body.setAttribute('style', 'top: 0')").await;

    let faults = page.download("faults");
    let has_both = |text: &String| text.contains("planted") && text.contains("style-src");
    eventually("both faults", async || fs::read_to_string(&faults).ok().filter(has_both)).await;
    fs::remove_file(faults).unwrap();
}
