//! A real Gitea at `git.test`: git, LFS, an API and package registries, none of which answers without a token.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::fs::chown;
use std::path::Path;
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use aho_corasick::AhoCorasick;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::Command;

use super::daemon::Shared;
use super::process::Output;
use super::tools::{SERVICES_PKI, programs};
use super::{Home, Keyward, Sandbox, base64, command, eventually, lossy, run};

const PASSWORD: &str = "every-accounts-password";
const NOBODY: u32 = 65534;

/// An account of the test's own, and a proxy whose connection `gitea` holds its token.
///
/// Gitea chooses the token, so the canary check does not know it. The same check is made here instead: on what
/// [`Self::sh`] prints, and on the proxy's and the clients' files when this is dropped.
pub struct Gitea {
    pub keyward: Keyward,
    pub sandbox: Sandbox,
    pub user: String,
    token_forms: AhoCorasick,
    server: Arc<Server>,
}

impl Gitea {
    /// `rest` follows the connection's own keys in the policy.
    pub async fn start(rest: &str) -> Self {
        Self::configured("", rest, "").await
    }

    /// The same, with more vars for the connection and with settings.
    pub async fn configured(vars: &str, rest: &str, settings: &str) -> Self {
        let server = Server::shared().await;
        let (user, token) = server.account().await;
        let connection = format!("connector = 'gitea'\nsecret = 'GITEA_TOKEN'\nvars = {{ host = 'git.test', {vars} }}");
        let home = Home::new(&format!("[connections.gitea]\n{connection}\n{rest}")).settings(settings);
        let keyward = home.standing_in(server.addr).without_library_logs().serve().await;
        keyward.set_secret("GITEA_TOKEN", &token).await;

        let in_base64 = (0..3).map(|skip| base64(&token[skip..][..(token.len() - skip) / 3 * 3]));
        let token_forms = AhoCorasick::new(in_base64.chain([token.clone()])).unwrap();
        Self { sandbox: keyward.equipped().await, keyward, user, token_forms, server }
    }

    /// Calls the API as the account, not through the proxy. `line` is the method and the path below `/api/v1`.
    pub async fn api(&self, line: &str, body: Value) -> Value {
        self.server.api(&self.user, line, body).await
    }

    /// Makes an empty private repository, and returns its address.
    pub async fn repository(&self, name: &str) -> String {
        let made = self.api("POST /user/repos", json!({"name": name, "private": true})).await;
        made["clone_url"].as_str().unwrap().to_owned()
    }

    /// Runs a script in the sandbox.
    pub async fn sh(&self, script: &str) -> Output {
        let output = self.sandbox.sh(script).await;
        let leaked = self.token_forms.is_match(&output.stdout) || self.token_forms.is_match(&output.stderr);
        assert!(!leaked, "the token leaked: {output:?}");
        output
    }

    fn inspect_tree(&self, path: &Path) {
        if path.is_dir() {
            fs::read_dir(path).unwrap().for_each(|entry| self.inspect_tree(&entry.unwrap().path()));
        } else if let Ok(content) = fs::read(path) {
            assert!(!self.token_forms.is_match(&content), "the token leaked into {}", path.display());
        }
    }
}

impl Drop for Gitea {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.server.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- the end of Gitea's log\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        } else {
            self.inspect_tree(self.keyward.home.workdir().parent().unwrap());
        }
    }
}

struct Server {
    addr: SocketAddr,
    child: Child,
    root: TempDir,
}

impl Server {
    /// Starting takes seconds, so tests that overlap share one server. It ends with the last of them.
    async fn shared() -> Arc<Self> {
        static RUNNING: Shared<Server> = Shared::new();
        RUNNING.get_or(Self::launch()).await
    }

    async fn launch() -> Self {
        // Gitea must be told its port. Bound but not listening, this keeps the port from other tests and not from it.
        let reserved = TcpSocket::new_v4().unwrap();
        reserved.set_reuseaddr(true).unwrap();
        reserved.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let addr = reserved.local_addr().unwrap();

        let root = TempDir::new().unwrap();
        let path = |name| root.path().join(name);
        fs::write(path("app.ini"), settings(addr.port())).unwrap();
        fs::write(path("cert.pem"), &SERVICES_PKI.cert).unwrap();
        fs::write(path("key.pem"), &SERVICES_PKI.key).unwrap();
        if is_root() {
            ["", "app.ini", "cert.pem", "key.pem"].into_iter().for_each(|name| {
                chown(path(name), Some(NOBODY), Some(NOBODY)).unwrap();
            });
        }
        // The checkout may be closed to the user that Gitea runs as.
        let program = format!("{}/gitea", programs());
        run(command("sh", root.path()).args(["-c", r#"ln "$0" . || cp "$0" ."#, &program]), "").await.ok();

        run(gitea(root.path()).arg("migrate"), "").await.ok();
        let admin = format!("admin user create --admin --username root --email root@git.test --password {PASSWORD}");
        run(gitea(root.path()).args(admin.split(' ')), "").await.ok();
        let log = File::create(path("web.log")).unwrap();
        let mut web = gitea(root.path()).into_std();
        let child = web.arg("web").stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();

        let mut server = Self { addr, child, root };
        eventually("Gitea to start", async || {
            assert_eq!(server.child.try_wait().unwrap(), None, "Gitea exited:\n{}", server.log());
            TcpStream::connect(addr).await.ok()
        })
        .await;
        server
    }

    /// A new user's name and token.
    async fn account(&self) -> (String, String) {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let user = format!("agent{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let email = format!("{user}@git.test");
        let form = json!({"username": user, "email": email, "password": PASSWORD, "must_change_password": false});
        self.api("root", "POST /admin/users", form).await;
        let made =
            self.api(&user, &format!("POST /users/{user}/tokens"), json!({"name": "t", "scopes": ["all"]})).await;
        (user, made["sha1"].as_str().unwrap().to_owned())
    }

    async fn api(&self, user: &str, line: &str, body: Value) -> Value {
        let (method, path) = line.split_once(' ').unwrap();
        let mut curl = command("curl", self.root.path());
        curl.args(["-sS", "--fail-with-body", "--cacert", "cert.pem", "--connect-to", &format!("::{}", self.addr)]);
        curl.args(["--user", &format!("{user}:{PASSWORD}"), "-X", method, &format!("https://git.test/api/v1{path}")]);
        if !body.is_null() {
            curl.args(["-H", "Content-Type: application/json", "-d", &body.to_string()]);
        }
        let answer = run(&mut curl, "").await.ok();
        if answer.is_empty() { Value::Null } else { serde_json::from_str(&answer).unwrap() }
    }

    fn log(&self) -> String {
        lossy(&fs::read(self.root.path().join("web.log")).unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn gitea(root: &Path) -> Command {
    let mut gitea = command(root.join("gitea"), root);
    gitea.arg("--work-path").arg(root).arg("--custom-path").arg(root).arg("--config").arg(root.join("app.ini"));
    // Gitea does not run as root.
    if is_root() {
        gitea.uid(NOBODY).gid(NOBODY);
    }
    gitea
}

fn settings(port: u16) -> String {
    format!(
        "[server]
        PROTOCOL = https
        HTTP_ADDR = 127.0.0.1
        HTTP_PORT = {port}
        ROOT_URL = https://git.test/
        LOCAL_ROOT_URL = https://127.0.0.1:{port}/
        CERT_FILE = cert.pem
        KEY_FILE = key.pem
        DISABLE_SSH = true
        LFS_START_SERVER = true
        OFFLINE_MODE = true
        [database]
        DB_TYPE = sqlite3
        SQLITE_JOURNAL_MODE = WAL
        SQLITE_TIMEOUT = 20000
        [security]
        INSTALL_LOCK = true
        [service]
        REQUIRE_SIGNIN_VIEW = true
        [oauth2]
        JWT_SIGNING_ALGORITHM = ES256
        [indexer]
        ISSUE_INDEXER_TYPE = db
        [actions]
        ENABLED = false
        [cron.update_checker]
        ENABLED = false
        "
    )
}

#[tokio::test]
async fn gitea_refuses_all_but_the_real_token() {
    let gitea = Gitea::start("").await;
    let script = "curl -sS -o answer -w '%{http_code}' https://git.test/api/v1/user";
    assert_eq!(gitea.sh(script).await.ok(), "200");
    assert_eq!(gitea.sh("cat answer").await.ok().parse::<Value>().unwrap()["login"], gitea.user);

    gitea.keyward.set_secret("GITEA_TOKEN", &"0".repeat(40)).await;
    assert_eq!(gitea.sh(script).await.ok(), "401");
}
