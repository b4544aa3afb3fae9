//! A running proxy, as its owner sees it.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::process::Child;

use super::{Call, Home, PKI, Reply, SECRET, Sandbox, Wire, bearer, eventually, within};

pub struct Keyward {
    /// A lease of the agent `default`.
    pub agent: Sandbox,
    // Declared before the home, so that the server has written its last byte when the canary check runs.
    pub server: Server,
    pub home: Home,
}

impl Keyward {
    pub async fn start(origin: SocketAddr, policy: &str) -> Self {
        Home::new(policy).reaching(origin).serve().await
    }

    pub(super) async fn serve(home: Home) -> Self {
        let server = Server::launch(&home).await;
        // Nodes that start together can overtake one another.
        let set = async || server.owner(&home, "POST /secrets", json!({"key": "API_KEY", "value": SECRET})).await;
        eventually("the secret to be set", async || Some(set().await).filter(|reply| reply.status != 409)).await.ok();
        let lease = server.owner(&home, "POST /leases", json!({"agent": "default"})).await.ok().json();
        Self { agent: Sandbox::from_lease(&home, server.proxy, &lease), server, home }
    }

    /// Starts a stopped server again. Its ports change.
    pub async fn restart(&mut self) {
        self.server = Server::launch(&self.home).await;
        self.agent.proxy = self.server.proxy;
    }

    /// Kills the server without warning, and starts it again.
    pub async fn crash(&mut self) {
        self.server.stop(Signal::KILL).await;
        self.restart().await;
    }

    /// Makes a token for the admin API.
    pub async fn token_for(&self, role: &str, email: Option<&str>) -> String {
        let issued = self.admin("POST /tokens", json!({"role": role, "email": email})).await.ok().json();
        issued["token"].as_str().unwrap().into()
    }

    /// Calls the admin API as the owner. `line` is the method and the target; a null body is left out.
    pub async fn admin(&self, line: &str, body: Value) -> Reply {
        self.server.owner(&self.home, line, body).await
    }

    pub async fn admin_as(&self, token: Option<&str>, line: &str, body: Value) -> Reply {
        self.server.call(&self.home, token, line, body).await
    }

    pub async fn status(&self) -> Value {
        self.admin("GET /status", Value::Null).await.ok().json()
    }

    pub async fn set_secret(&self, key: &str, value: &str) {
        self.admin("POST /secrets", json!({"key": key, "value": value})).await.ok();
    }

    pub async fn lease(&self, terms: Value) -> Sandbox {
        Sandbox::from_lease(&self.home, self.server.proxy, &self.admin("POST /leases", terms).await.ok().json())
    }

    pub async fn revoke(&self, sandbox: &Sandbox) {
        self.admin(&format!("DELETE /leases/{}", sandbox.lease_id()), Value::Null).await.ok();
    }

    /// A sandbox made by `keyward env`.
    pub async fn env(&self, flags: &[&str]) -> Sandbox {
        let printed = self.home.cli(&[&["env", "--format", "json"], flags].concat()).await.ok();
        Sandbox::from_env(&self.home, self.server.proxy, serde_json::from_str(&printed).unwrap())
    }

    /// A file of the policy, from wherever the server keeps it. Empty if there is none.
    pub async fn document(&self, name: &str) -> String {
        if self.home.database().is_none() {
            return self.home.read(name);
        }
        self.admin("GET /policy", Value::Null).await.ok().json()["files"][name].as_str().unwrap_or_default().into()
    }

    /// Saves a policy, or on PostgreSQL pushes it, and waits until it is in force.
    pub async fn set_policy(&self, policy: &str) {
        if self.home.database().is_some() {
            self.home.cli(&["policy", "pull", "--force"]).await.ok();
            self.home.write("policies/main.toml", policy);
            self.home.cli(&["policy", "push"]).await.ok();
            return;
        }
        let before = self.status().await["policyVersion"].clone();
        self.home.write("policies/main.toml", policy);
        self.policy_change(&before).await;
    }

    pub async fn policy_change(&self, from_version: &Value) {
        let changed = async || (self.status().await["policyVersion"] != *from_version).then_some(());
        eventually("a new policy version", changed).await;
    }

    pub async fn questions(&self) -> Vec<Value> {
        let listing = self.admin("GET /approvals?state=pending", Value::Null).await.ok().json();
        listing["approvals"].as_array().unwrap().clone()
    }

    /// Waits for the one open question.
    pub async fn question(&self) -> Value {
        let mut open = eventually("a question", async || Some(self.questions().await).filter(|q| !q.is_empty())).await;
        assert_eq!(open.len(), 1, "{open:?}");
        open.remove(0)
    }

    pub async fn answer(&self, question: &Value, decision: &str) -> Reply {
        let line = format!("POST /approvals/{}", question["id"].as_str().unwrap());
        self.admin(&line, json!({"decision": decision})).await
    }

    pub async fn answer_as(&self, token: &str, question: &Value, reply: Value) -> Reply {
        self.admin_as(Some(token), &format!("POST /approvals/{}", question["id"].as_str().unwrap()), reply).await
    }

    /// Sends a request that must outlast the hold, and returns its question.
    pub async fn ask(&self, sandbox: &Sandbox, call: Call) -> Value {
        let reply = sandbox.send(call).await;
        let body = reply.json();
        // An MCP client gets the message as a tool's result.
        let in_result =
            body["result"]["content"][0]["text"].as_str().map(|text| &text[text.find("ask_").unwrap()..][..20]);
        let status = if in_result.is_some() { 200 } else { 503 };
        assert_eq!((reply.status, reply.header("x-keyward-error")), (status, Some("approval_pending")), "{reply:?}");
        self.look_up(&json!({"id": in_result.or(body["approvalId"].as_str())})).await
    }

    /// A question as it now stands.
    pub async fn look_up(&self, question: &Value) -> Value {
        self.admin(&format!("GET /approvals/{}", question["id"].as_str().unwrap()), Value::Null).await.ok().json()
    }

    /// Waits until this many questions are open.
    pub async fn open_questions(&self, count: usize) -> Vec<Value> {
        eventually("questions", async || Some(self.questions().await).filter(|open| open.len() == count)).await
    }

    /// Waits for the one open question, and says yes.
    pub async fn approve(&self) {
        self.answer(&self.question().await, "allow").await.ok();
    }

    pub fn audit(&self) -> Vec<Value> {
        let log = self.home.read("state/audit.jsonl");
        let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole_lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits until the audit log has at least this many records.
    pub async fn records(&self, count: usize) -> Vec<Value> {
        eventually("audit records", async || Some(self.audit()).filter(|records| records.len() >= count)).await
    }

    /// Waits for the first audit record of a request for `path`.
    pub async fn record(&self, path: &str) -> Value {
        eventually("an audit record", async || self.audit().into_iter().find(|record| record["path"] == path)).await
    }
}

pub struct Server {
    pub proxy: SocketAddr,
    pub admin: SocketAddr,
    pub listeners: Vec<SocketAddr>,
    pub pid: Pid,
    child: Child,
}

impl Server {
    async fn launch(home: &Home) -> Self {
        let log = File::options().create(true).append(true).open(home.log_path()).unwrap();
        let mut child = home.keyward().arg("serve").stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let pid = child.id().unwrap();
        let ready = eventually("the server to start", async || {
            assert_eq!(child.try_wait().unwrap(), None, "the server exited");
            // A killed server leaves its file behind.
            serde_json::from_str::<Value>(&home.read("state/server.json")).ok().filter(|ready| ready["pid"] == pid)
        })
        .await;
        let addr = |value: &Value| value.as_str().unwrap().parse().unwrap();
        Self {
            proxy: addr(&ready["proxy"]),
            admin: addr(&ready["admin"]),
            listeners: ready["listeners"].as_array().unwrap().iter().map(addr).collect(),
            pid: Pid::from_raw(pid.try_into().unwrap()).unwrap(),
            child,
        }
    }

    pub async fn stop(&mut self, signal: Signal) -> ExitStatus {
        kill_process(self.pid, signal).unwrap();
        within("the server to exit", self.child.wait()).await.unwrap()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid.as_raw_nonzero())).unwrap().count()
    }

    /// Resident memory in MiB, less mapped files: a debug binary's own text is large.
    pub fn memory(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid.as_raw_nonzero())).unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        kib.trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1024
    }

    async fn owner(&self, home: &Home, line: &str, body: Value) -> Reply {
        let token =
            home.variables.get("KEYWARD_OWNER_TOKEN").cloned().unwrap_or_else(|| home.read("state/owner.token"));
        self.call(home, Some(token.trim()), line, body).await
    }

    async fn call(&self, home: &Home, token: Option<&str>, line: &str, body: Value) -> Reply {
        let mut wire = Wire::new(home.canary.tap(TcpStream::connect(self.admin).await.unwrap()));
        if home.settings["admin"].get("tls").is_some() {
            wire = Wire::new(home.canary.tap(wire.handshake("127.0.0.1", &PKI.ca, &[]).await.unwrap()));
        }
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let authorization = token.map(|token| format!("Authorization: {}\r\n", bearer(token))).unwrap_or_default();
        let framing = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        wire.send(format!("{line} HTTP/1.1\r\nHost: {}\r\n{authorization}{framing}\r\n\r\n{body}", self.admin)).await;
        wire.reply().await
    }
}

impl Drop for Server {
    /// Asks first, so that the audit log is flushed, but does not wait out streams that the test left open.
    fn drop(&mut self) {
        for signal in [Signal::TERM, Signal::KILL] {
            if !matches!(self.child.try_wait(), Ok(None)) {
                return;
            }
            kill_process(self.pid, signal).ok();
            let start = Instant::now();
            while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < Duration::from_millis(1500) {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }
}
