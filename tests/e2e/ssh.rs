//! SSH keys that sign for the agent, with OpenSSH's own clients and server.

use std::fs;
use std::path::Path;

use crate::support::*;

const ONCALL: &str = "oncall@corp.example";
const KEY: &str = "[secrets.DEPLOY_KEY]\ndelivery = 'ssh-agent'\ngrants = ['agent:default']\n";
const TUNNEL: &str = "[[egress.rules]]\nhosts = ['build.test:22']\ntunnel = true\naction = 'allow'\n";
const ED25519: &str = "-t ed25519";
const LOG_IN: &str = "ssh deploy@build.test id -un";

/// A server, a proxy that holds a key to it, and a user who knows the server's own key.
///
/// The canary check does not know a generated key, so the same check is made here: on what [`Self::run`] prints, and
/// on the files when this is dropped.
struct Setup {
    sshd: Sshd,
    keyward: Keyward,
    user: User,
    /// A line from the private half of each key so far.
    private: Vec<String>,
}

impl Setup {
    async fn start(policy: &str) -> Self {
        let sshd = Sshd::start().await;
        let keyward = Home::new(policy).resolving("build.test:22", sshd.addr).serve().await;
        let user = User::of(&keyward.home);
        fs::create_dir(user.path(".ssh")).unwrap();
        fs::write(user.path(".ssh/known_hosts"), sshd.known_host()).unwrap();
        let mut setup = Self { sshd, keyward, user, private: Vec::new() };
        setup.new_key(ED25519).await;
        setup
    }

    async fn new_key(&mut self, flags: &str) {
        let key = self.sshd.new_key(flags).await;
        self.keyward.home.cli_with_input(&["secret", "set", "DEPLOY_KEY"], &key).await.ok();
        self.private.push(private_line(&key));
    }

    async fn run(&self, flags: &str, script: &str) -> Output {
        let output = self.user.run(flags, script).await;
        self.inspect("a command's output", &format!("{output:?}"));
        output
    }

    /// Asserts that the server lets nobody in, and returns the complaint.
    async fn is_turned_away(&self, flags: &str) -> String {
        let before = self.sshd.logins();
        let output = self.run(flags, LOG_IN).await;
        assert_eq!((output.code, self.sshd.logins()), (Some(255), before), "{output:?}");
        output.stderr
    }

    /// Waits for the audit records of this many requests for a signature.
    async fn signatures(&self, count: usize) -> Vec<Value> {
        let is_one = |record: &Value| record["subject"] == "DEPLOY_KEY";
        let found = || self.keyward.audit().into_iter().filter(is_one).collect::<Vec<_>>();
        eventually("audit records", async || Some(found()).filter(|found| found.len() >= count)).await
    }

    fn inspect(&self, place: &str, text: &str) {
        assert!(!self.private.iter().any(|line| text.contains(line)), "a key leaked into {place}");
    }

    fn inspect_tree(&self, path: &Path) {
        if path.is_dir() {
            fs::read_dir(path).unwrap().for_each(|entry| self.inspect_tree(&entry.unwrap().path()));
        } else if path.is_file() {
            self.inspect(&path.to_string_lossy(), &String::from_utf8_lossy(&fs::read(path).unwrap_or_default()));
        }
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.inspect_tree(self.keyward.home.workdir().parent().unwrap());
            self.inspect_tree(&self.user.path(""));
        }
    }
}

/// The last full line, which in every format is past the public half.
fn private_line(key: &str) -> String {
    key.lines().nth_back(2).unwrap().to_owned()
}

#[tokio::test]
async fn the_manuals_recipe_works_with_no_server_and_the_key_stays_out_of_sight() {
    let sshd = Sshd::start().await;
    let key = sshd.new_key(ED25519).await;
    for user in User::each() {
        user.sh("mkdir -p ~/.ssh ~/.keyward/policies").await.ok();
        for (file, content) in [
            (".ssh/deploy_key", key.clone()),
            (".ssh/known_hosts", sshd.known_host()),
            (".keyward/policies/main.toml", format!("{KEY}{TUNNEL}")),
            (".keyward/keyward.toml", format!("upstream.resolve.'build.test:22' = '{}'", sshd.addr)),
        ] {
            fs::write(user.path(file), content).unwrap();
        }
        let recipe = format!("keyward secret set DEPLOY_KEY <~/.ssh/deploy_key >/dev/null; keyward run -- {LOG_IN}");
        assert_eq!(user.sh(&recipe).await.ok(), "deploy");
        assert_lacks(&user.run("", "env; grep -rs . ~ || true").await.ok(), &private_line(&key));
    }
}

#[tokio::test]
async fn every_kind_of_key_logs_in_and_each_signature_is_recorded() {
    let mut setup = Setup::start(&format!("{KEY}{TUNNEL}")).await;
    let kinds = [
        (ED25519, "ssh-ed25519"),
        ("-t ecdsa -b 256", "ecdsa-sha2-nistp256"),
        ("-t ecdsa -b 384", "ecdsa-sha2-nistp384"),
        ("-t ecdsa -b 521", "ecdsa-sha2-nistp521"),
        ("-t rsa -b 2048", "rsa-sha2-512"),
        ("-t rsa -b 2048 -m PEM", "rsa-sha2-256"),
        ("-t rsa -b 2048 -m PKCS8", "rsa-sha2-512"),
    ];
    for (flags, algorithm) in kinds {
        setup.new_key(flags).await;
        let script = LOG_IN.replace("ssh", &format!("ssh -o PubkeyAcceptedAlgorithms={algorithm}"));
        assert_eq!(setup.run("", &script).await.ok(), "deploy", "{flags}");
    }
    let records = setup.signatures(kinds.len()).await;
    assert_eq!(records.len(), kinds.len(), "{records:#?}");
    for record in records {
        let fields = json!([record["agent"], record["decision"], record["operation"]]);
        assert_eq!(fields, json!(["default", "allow", "log in as deploy"]));
    }
}

#[tokio::test]
async fn scp_sftp_and_git_work() {
    let setup = Setup::start(&format!("{KEY}{TUNNEL}")).await;
    fs::write(setup.user.path("project/large"), noise(2 << 20)).unwrap();
    let script = "
        scp large deploy@build.test:; echo get large copy | sftp -b - deploy@build.test >/dev/null; cmp large copy
        ssh deploy@build.test git init -q --bare -b main app.git
        git init -q -b main app; git -C app -c user.name=A -c user.email=a@test commit -q --allow-empty -m first
        git -C app push -q deploy@build.test:app.git main
        git clone -q ssh://deploy@build.test/~/app.git clone; git -C clone log --format=%s";
    assert_eq!(setup.run("", script).await.ok(), "first");
    assert!(fs::read(setup.sshd.path("large")).unwrap() == noise(2 << 20));
}

#[tokio::test]
async fn without_a_tunnel_rule_ssh_fails_and_says_what_is_missing() {
    let setup = Setup::start(KEY).await;
    let complaint = promptly(setup.is_turned_away("")).await;
    assert_contains(&complaint, "build.test:22");
    assert_contains(&complaint, "tunnel = true");
}

#[tokio::test]
async fn the_agent_lists_keys_and_refuses_to_add_remove_or_lock_any() {
    let setup = Setup::start(&format!("{KEY}{TUNNEL}")).await;
    let listed = setup.run("", "ssh-add -l; ssh-add -L").await.ok();
    assert_eq!(listed.lines().count(), 2, "{listed}");
    assert_contains(&listed, "(ED25519)");
    assert_contains(&listed, &setup.sshd.public_key());

    let script = "ssh-add -L >held.pub; ssh-keygen -q -t ed25519 -N '' -f own
        export SSH_ASKPASS=/bin/echo SSH_ASKPASS_REQUIRE=force
        for change in -D '-d held.pub' own -x; do ssh-add $change || echo refused; done";
    let printed = setup.run("", &format!("{script}; ssh-add -l; ssh-add -L; {LOG_IN}")).await.ok();
    assert_eq!(printed, format!("{}{listed}\ndeploy", "refused\n".repeat(4)));
}

#[tokio::test]
async fn a_short_or_locked_key_and_sha_1_do_not_sign() {
    let mut setup = Setup::start(&format!("{KEY}{TUNNEL}")).await;
    for flags in ["-t rsa -b 1024", "-t ed25519 -N passphrase"] {
        setup.new_key(flags).await;
        assert_contains(&setup.is_turned_away("").await, "Permission denied");
    }
    setup.new_key("-t rsa -b 2048").await;
    // `-T` asks for a signature without naming a hash, which for RSA means SHA-1.
    assert_contains(&setup.run("", "ssh-add -L >held.pub; ssh-add -T held.pub").await.failed(), "refused");
}

#[tokio::test]
async fn a_gate_holds_each_signature_for_its_approver() {
    let setup = Setup::start(&format!("{KEY}gate = {{ approvers = ['{ONCALL}'] }}\n{TUNNEL}")).await;
    let (keyward, token) = (&setup.keyward, setup.keyward.token_for("member", Some(ONCALL)).await);
    let answer = async |decision: &str, logins: usize| {
        let question = keyward.question().await;
        assert_contains(&question.to_string(), "log in as deploy");
        assert_eq!((&question["approvers"], setup.sshd.logins()), (&json!([ONCALL]), logins));
        keyward.answer_as(&token, &question, json!({"decision": decision})).await.ok();
    };
    assert_contains(&setup.run("", "ssh-add -l").await.ok(), "(ED25519)");

    assert_eq!(tokio::join!(setup.run("", LOG_IN), answer("allow", 0)).0.ok(), "deploy");
    assert_contains(&tokio::join!(setup.is_turned_away(""), answer("deny", 1)).0, "Permission denied");
    promptly(setup.is_turned_away("--unattended")).await;

    let records = setup.signatures(3).await;
    let outcomes: Vec<_> = records.iter().map(|record| json!([record["approvedBy"], record["error"]])).collect();
    assert_eq!(outcomes, [json!([ONCALL, null]), json!([null, "approval_denied"]), json!([null, "nobody_to_ask"])]);
}

#[tokio::test]
async fn a_suspension_stops_the_signing_of_a_run_under_way() {
    let setup = Setup::start(&format!("{KEY}{TUNNEL}")).await;
    let mut shell = setup.user.shell("2>run.log").await;
    let log_in = format!("{LOG_IN} </dev/null");
    assert_eq!(shell.ask(&log_in).await, "deploy");
    setup.keyward.home.cli(&["suspend", "DEPLOY_KEY"]).await.ok();
    assert_contains(&shell.ask(&log_in).await, "Permission denied");
    setup.keyward.home.cli(&["resume", "DEPLOY_KEY"]).await.ok();
    assert_eq!(shell.ask(&log_in).await, "deploy");
    assert!(shell.end().await.success());
}

#[tokio::test]
async fn an_agent_or_a_lease_without_the_grant_has_no_key() {
    let setup = Setup::start(&format!("[agents.other]\n{KEY}{TUNNEL}{}", allow_all())).await;
    let public = setup.sshd.public_key();
    fs::write(setup.user.path("project/held.pub"), &public).unwrap();
    let script = "keyward ssh-agent /tmp/own.sock >/dev/null 2>&1 & export SSH_AUTH_SOCK=/tmp/own.sock
        timeout 20 sh -c 'until test -S /tmp/own.sock; do sleep 0.02; done'
        ssh-add -L || true; ssh-add -T held.pub && echo signed || echo refused";
    for flags in ["--agent other", "--only api"] {
        assert_eq!(setup.run(flags, script).await.ok(), "The agent has no identities.\nrefused");
        setup.is_turned_away(flags).await;
    }
    let printed = setup.run("", script).await.ok();
    assert!(printed.starts_with(&public) && printed.ends_with("signed"), "{printed}");
}

#[tokio::test]
async fn a_connection_without_hosts_can_hold_the_key() {
    let connection = "[connections.build]\nsecret = 'DEPLOY_KEY'\ndelivery = 'ssh-agent'\n";
    assert_contains(
        &Home::new(&format!("{connection}default = 'ask'")).cli(&["check"]).await.failed(),
        "a `gate` asks",
    );
    let setup = Setup::start(&format!("{connection}{TUNNEL}")).await;
    assert_eq!(setup.run("", LOG_IN).await.ok(), "deploy");
}

#[tokio::test]
async fn the_key_takes_no_hosts_and_never_goes_into_a_request() {
    assert_contains(&Home::new(&format!("{KEY}hosts = ['api.test']")).cli(&["check"]).await.failed(), "hosts");

    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &format!("{KEY}[egress]\ndefault = 'allow'")).await;
    // Unlike a real key, this would fit into a header.
    keyward.set_secret("DEPLOY_KEY", OTHER_SECRET).await;
    let (agent, placeholder) = (keyward.env(&[]).await, "keyward_DEPLOY_KEY_placeholder");
    for value in [bearer(placeholder), basic("git", placeholder)] {
        promptly(agent.send(get("/").header("authorization", &value))).await;
        assert!(origin.seen().last().is_none_or(|seen| seen.authorization() == value));
    }
}

#[tokio::test]
async fn ssh_agent_and_ssh_proxy_work_by_hand_with_a_leases_variables() {
    let setup = Setup::start(&format!("{KEY}{TUNNEL}")).await;
    let lease = setup.keyward.lease(json!({"agent": "default"})).await;
    // As in a container, there is no home to find the server through.
    let user = setup.user.with("KEYWARD_HOME", "/dev/null/absent");
    let user = lease.env.iter().fold(user, |user, (name, value)| user.with(name, value));
    let _agent = user.spawn("exec keyward ssh-agent agent.sock 2>agent.log");
    eventually("the agent's socket", async || user.path("project/agent.sock").exists().then_some(())).await;

    let ssh =
        "SSH_AUTH_SOCK=agent.sock ssh -F /dev/null -o IdentityFile=none -o UserKnownHostsFile=../.ssh/known_hosts";
    let log_in = format!("{ssh} -o ProxyCommand='keyward ssh-proxy %h %p' deploy@build.test id -un");
    assert_eq!(user.sh(&log_in).await.ok(), "deploy");

    setup.keyward.revoke(&lease).await;
    assert_eq!(user.sh(&log_in).await.code, Some(255));
    assert_ne!(user.sh("SSH_AUTH_SOCK=agent.sock ssh-add -l").await.code, Some(0));
}
