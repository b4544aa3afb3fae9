//! Secrets that come from files, commands and Vault.

use std::fs;
use std::time::Instant;

use tempfile::TempDir;

use crate::support::*;

/// Where the values are kept: outside the home, which must hold none of them.
struct Elsewhere(TempDir);

impl Elsewhere {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(file), content).unwrap();
    }

    /// A source's key that names this file.
    fn file(&self, file: &str) -> String {
        format!("file = '{}'", self.path(file))
    }

    /// A source's key that runs this script here, and counts its runs.
    fn command(&self, name: &str, script: &str) -> String {
        let path = self.path(&format!("{name}.sh"));
        fs::write(&path, format!("cd {}; echo >>{name}.runs\n{script}", self.path(""))).unwrap();
        format!("command = ['sh', '{path}']")
    }

    fn runs(&self, name: &str) -> usize {
        fs::read(self.path(&format!("{name}.runs"))).unwrap_or_default().len()
    }
}

/// A connection to `NAME.api.test` whose secret, `NAME_KEY`, has this `from`.
fn sourced(name: &str, from: &str) -> String {
    let secret = format!("{}_KEY", name.to_uppercase());
    let connection = format!("hosts = '{name}.api.test'\nsecret = '{secret}'\ndefault = 'allow'");
    format!("[connections.{name}]\n{connection}\n[secrets.{secret}]\nfrom = {from}\n")
}

fn single(name: &str, keys: &str) -> String {
    sourced(name, &format!("{{ {keys} }}"))
}

fn url(name: &str) -> String {
    format!("https://{name}.api.test/")
}

struct Proxy {
    origin: Origin,
    keyward: Keyward,
}

impl Proxy {
    async fn start(policy: &str) -> Self {
        let origin = Origin::echoing(Speaks::Http1).await;
        Self { keyward: Keyward::start(origin.addr, policy).await, origin }
    }

    /// The value that a request takes to the origin, which echoes it.
    async fn sent(&self, name: &str) -> Option<String> {
        let reply = self.keyward.agent.get(&url(name)).await;
        (reply.status == 200).then(|| self.origin.last().authorization().strip_prefix("Bearer ").unwrap().to_owned())
    }

    async fn sends(&self, name: &str, value: &str) {
        self.keyward.agent.get(&url(name)).await.ok();
        assert_eq!(self.origin.last().authorization(), bearer(value), "{name}");
    }

    async fn comes_to_send(&self, name: &str, value: Option<&str>) {
        let is_it = async || (self.sent(name).await.as_deref() == value).then_some(());
        promptly(eventually("a source to be read again", is_it)).await;
    }

    async fn refusal(&self, name: &str) -> String {
        let before = self.origin.seen().len();
        let message = self.keyward.agent.get(&url(name)).await.refused(503, "secret_unavailable");
        assert_eq!(self.origin.seen().len(), before);
        message
    }

    async fn inventory(&self, key: &str) -> Value {
        let inventory = self.keyward.admin("GET /secrets/inventory", Value::Null).await.ok().json();
        inventory["entries"].as_array().unwrap().iter().find(|entry| entry["key"] == key).unwrap().clone()
    }
}

#[tokio::test]
async fn a_file_is_followed_as_it_is_rewritten_replaced_and_removed() {
    let kept = Elsewhere::new();
    kept.write("key", format!("{SECRET}\n"));
    let proxy = Proxy::start(&single("file", &kept.file("key"))).await;
    proxy.sends("file", SECRET).await;

    kept.write("key", format!("{OTHER_SECRET}\r\n"));
    proxy.comes_to_send("file", Some(OTHER_SECRET)).await;
    kept.write("next", format!("\u{feff}{AWKWARD_SECRET}"));
    fs::rename(kept.path("next"), kept.path("key")).unwrap();
    proxy.comes_to_send("file", Some(AWKWARD_SECRET)).await;

    fs::remove_file(kept.path("key")).unwrap();
    proxy.comes_to_send("file", None).await;
    assert_contains(&proxy.refusal("file").await, &kept.path("key"));
    kept.write("key", SECRET);
    proxy.comes_to_send("file", Some(SECRET)).await;
}

#[tokio::test]
async fn a_path_may_be_below_the_home_or_the_users() {
    let kept = Elsewhere::new();
    kept.write("key", OTHER_SECRET);
    let proxy = Proxy::start(&(single("home", "file = 'linked'") + &single("user", "file = '~/theirs'"))).await;
    let links = [proxy.keyward.home.path("linked"), proxy.keyward.home.workdir().join("theirs")];
    links.iter().for_each(|link| std::os::unix::fs::symlink(kept.path("key"), link).unwrap());
    proxy.comes_to_send("home", Some(OTHER_SECRET)).await;
    proxy.comes_to_send("user", Some(OTHER_SECRET)).await;
    links.iter().for_each(|link| fs::remove_file(link).unwrap());
}

#[tokio::test]
async fn a_command_runs_once_however_many_wait_and_again_after_its_ttl() {
    let kept = Elsewhere::new();
    kept.write("key", format!("{SECRET}\n"));
    let (slow, brief) = (kept.command("slow", "sleep 1; cat key"), kept.command("brief", "cat key"));
    let proxy = Proxy::start(&(single("slow", &slow) + &single("brief", &format!("{brief}, ttl = '1s'")))).await;

    let waiting: Vec<_> = (0..50).map(|_| proxy.keyward.agent.begin(get(&url("slow")))).collect();
    for pending in waiting {
        assert_eq!(pending.reply().await.ok().text(), bearer(&mask(SECRET)));
    }
    assert_eq!(kept.runs("slow"), 1);

    proxy.sends("brief", SECRET).await;
    let (runs, start) = (kept.runs("brief"), Instant::now());
    kept.write("key", OTHER_SECRET);
    proxy.comes_to_send("brief", Some(OTHER_SECRET)).await;
    assert!(kept.runs("brief") - runs <= start.elapsed().as_secs() as usize + 1);
    proxy.sends("slow", SECRET).await;
    assert_eq!(kept.runs("slow"), 1);
}

#[tokio::test]
async fn a_command_runs_in_the_home_without_a_shell_or_keywards_variables() {
    let report = r#"command = ['sh', '-c', 'echo "${PWD##*/} ${HOME##*/} ${KEYWARD_HOME-unset} $0$(cat)"', '$HOME;*']"#;
    Proxy::start(&single("report", report)).await.sends("report", "home work unset $HOME;*").await;
}

#[tokio::test]
async fn a_command_that_hangs_is_killed_with_its_children_and_stalls_nobody_else() {
    let kept = Elsewhere::new();
    kept.write("key", SECRET);
    let hanging = kept.command("hanging", "cat key; sleep 30 & echo $$ $! >pids.new; mv pids.new pids; wait");
    let other = single("other", &kept.command("other", "cat key"));
    let proxy = Proxy::start(&(single("hanging", &format!("{hanging}, timeout = '3s'")) + &other + &allow_all())).await;

    let pending = proxy.keyward.agent.begin(get(&url("hanging")));
    let pids = eventually("the command to start", async || fs::read_to_string(kept.path("pids")).ok()).await;
    let stat = |pid| fs::read_to_string(format!("/proc/{pid}/stat"));
    let alive = || pids.split_whitespace().filter(|pid| stat(*pid).is_ok_and(|stat| !stat.contains(") Z "))).count();
    proxy.sends("other", SECRET).await;
    proxy.keyward.agent.get("/stored").await.ok();
    assert_eq!(alive(), 2);

    assert_contains(&promptly(pending.reply()).await.refused(503, "secret_unavailable"), "HANGING_KEY");
    promptly(eventually("its processes to end", async || (alive() == 0).then_some(()))).await;
    assert_eq!(proxy.origin.seen().len(), 2);
}

#[tokio::test]
async fn a_source_that_fails_is_named_and_never_quoted() {
    let kept = Elsewhere::new();
    kept.write("key", OTHER_SECRET);
    kept.write("large", OTHER_SECRET.repeat(50_000));
    kept.write("binary", [OTHER_SECRET.as_bytes(), b"\xff"].concat());
    kept.write("blank", "\n");
    run(command("mkfifo", kept.0.path()).arg("pipe"), "").await.ok();
    let cases = [
        ("status", kept.command("status", "cat key; cat key >&2; exit 7"), "sh", "7"),
        ("silent", kept.command("silent", "cat key >&2"), "sh", ""),
        ("endless", kept.command("endless", "yes $(cat key)"), "sh", "1 MiB"),
        ("garbled", kept.command("garbled", "cat binary"), "sh", "UTF-8"),
        ("unknown", "command = ['/no/such/program']".into(), "/no/such/program", ""),
        ("blank", kept.file("blank"), "/blank", ""),
        ("large", kept.file("large"), "/large", "1 MiB"),
        ("binary", kept.file("binary"), "/binary", "UTF-8"),
        ("pipe", kept.file("pipe"), "/pipe", "regular file"),
        ("json", kept.file("key") + ", format = 'json'", "/key", "JSON"),
        ("dotenv", kept.file("key") + ", format = 'dotenv'", "/key", "line 1"),
    ];
    let proxy = Proxy::start(&cases.iter().map(|(name, from, ..)| single(name, from)).collect::<String>()).await;
    let checked = proxy.keyward.home.cli(&["check"]).await.ok();

    for (name, _, source, reason) in cases {
        let key = format!("{}_KEY", name.to_uppercase());
        let refusal = promptly(proxy.refusal(name)).await;
        let entry = proxy.inventory(&key).await;
        assert_eq!(entry["status"], "missing", "{entry}");
        let warning = checked.lines().find(|line| line.contains(&key)).expect(&checked);
        for text in [&refusal, entry["problem"].as_str().expect(name), warning] {
            assert_contains(text, source);
            assert_contains(text, reason);
        }
    }
    proxy.origin.assert_never_dialled();
}

#[tokio::test]
async fn after_a_failure_the_earlier_value_is_not_used_and_tries_are_spaced() {
    let kept = Elsewhere::new();
    kept.write("key", SECRET);
    let proxy = Proxy::start(&single("flaky", &(kept.command("flaky", "cat key") + ", ttl = '1s'"))).await;
    proxy.sends("flaky", SECRET).await;
    assert_eq!(proxy.inventory("FLAKY_KEY").await["status"], "set");

    fs::remove_file(kept.path("key")).unwrap();
    proxy.comes_to_send("flaky", None).await;
    let (runs, start) = (kept.runs("flaky"), Instant::now());
    for _ in 0..20 {
        proxy.refusal("flaky").await;
    }
    assert!(kept.runs("flaky") - runs <= start.elapsed().as_secs() as usize + 1);

    kept.write("key", OTHER_SECRET);
    proxy.comes_to_send("flaky", Some(OTHER_SECRET)).await;
    let entry = proxy.inventory("FLAKY_KEY").await;
    assert_eq!(json!([entry["status"], entry["problem"]]), json!(["set", null]));
}

#[tokio::test]
async fn a_list_is_tried_in_order() {
    let kept = Elsewhere::new();
    kept.write("second", OTHER_SECRET);
    let (first, second, last) = (kept.file("first"), kept.file("second"), kept.command("last", "exit 1"));
    let list = format!("[{{ env = 'NOT_SET' }}, {{ {first} }}, {{ {second} }}, {{ {last} }}]");
    let proxy = Proxy::start(&sourced("list", &list)).await;
    proxy.sends("list", OTHER_SECRET).await;
    kept.write("first", SECRET);
    proxy.comes_to_send("list", Some(SECRET)).await;
    assert_eq!(kept.runs("last"), 0);

    ["first", "second"].into_iter().for_each(|file| fs::remove_file(kept.path(file)).unwrap());
    proxy.comes_to_send("list", None).await;
    let refusal = proxy.refusal("list").await;
    ["NOT_SET", "/first", "/second"].into_iter().for_each(|source| assert_contains(&refusal, source));
    assert!(kept.runs("last") > 0);
}

#[tokio::test]
async fn dotenv_and_json_make_bundles_whose_variables_are_in_a_lease() {
    let kept = Elsewhere::new();
    kept.write("env", format!("\u{feff}# Keys\r\nexport LOGIN={OTHER_SECRET}\r\nPASSWORD='{AWKWARD_SECRET}'\r\n"));
    kept.write("json", json!({"LOGIN": OTHER_SECRET, "PASSWORD": AWKWARD_SECRET}).to_string());
    for from in [
        format!("{{ {}, format = 'dotenv' }}", kept.file("env")),
        format!("{{ {}, format = 'json' }}", kept.command("json", "cat json")),
        format!("[{{ {} }}, {{ {} }}]\nformat = 'json'", kept.file("absent"), kept.file("json")),
    ] {
        let proxy =
            Proxy::start(&format!("[secrets.APP]\nhosts = 'api.test'\ngrants = 'instance'\nfrom = {from}")).await;
        let agent = &proxy.keyward.agent;
        for (variable, value) in [("LOGIN", OTHER_SECRET), ("PASSWORD", AWKWARD_SECRET)] {
            let reply = agent.send(get("/").header("authorization", bearer(&agent.env[variable]))).await;
            assert_eq!(reply.ok().text(), bearer(&mask(value)));
            assert_eq!(proxy.origin.last().authorization(), bearer(value));
        }
    }
}

#[tokio::test]
async fn scan_and_check_read_sources_with_and_without_a_server() {
    let kept = Elsewhere::new();
    kept.write("one", format!("{OTHER_SECRET}\n"));
    kept.write("two", AWKWARD_SECRET);
    let home = Home::new(&(single("file", &kept.file("one")) + &single("command", &kept.command("two", "cat two"))));
    let examine = async |home: &Home| {
        let found = home.cli(&["secret", "scan", &kept.path("")]).await.failed();
        assert_contains(&found, "one: FILE_KEY");
        assert_contains(&found, "two: COMMAND_KEY");
        assert_lacks(&home.cli(&["check"]).await.ok(), "warning");
    };
    examine(&home).await;
    examine(&home.serve().await.home).await;
}

#[tokio::test]
async fn run_hides_what_sources_read_and_what_unlocks_them() {
    let policy = [
        single("apart", "file = '~/keys/key'"),
        single("beside", "file = '~/project/key'"),
        single("program", "command = ['~/tools/print-key']"),
        single("argument", "command = ['cat', '~/tools/key']"),
    ];
    let look = "(env; cat ~/keys/* key ~/tools/* ~/.config/Bitwarden*/*) 2>/dev/null | grep -c private-value || true; cat notes";
    for user in User::each() {
        let fill = "mkdir -p ~/keys ~/tools ~/.keyward/policies ~/.config/'Bitwarden CLI'; echo notes >notes
            echo private-value | tee ~/keys/key ~/keys/next key ~/tools/key ~/.config/'Bitwarden CLI'/data.json
            printf '#!/bin/sh\necho private-value\n' >~/tools/print-key; chmod +x ~/tools/*";
        user.sh(fill).await.ok();
        fs::write(user.path(".keyward/policies/main.toml"), policy.concat()).unwrap();
        let user = user.with("BW_SESSION", "private-value-1").with("OP_SESSION_my", "private-value-2");
        assert_eq!(user.run("", look).await.ok(), "0\nnotes");
        assert_eq!(user.run("--no-confine", look).await.ok(), "6\nnotes");
    }
}

#[tokio::test]
async fn run_does_not_start_where_the_agent_could_change_a_source_or_see_one_appear() {
    let user = User::each().next().unwrap();
    user.sh(
        "mkdir -p ~/.keyward/policies ~/plugins ~/modules tools; ln -s /bin/sh python; touch get.py tools/get.py; ln -s ~/project/get.py ~/link.py",
    )
    .await
    .ok();
    let set = |source: &str| fs::write(user.path(".keyward/policies/main.toml"), single("api", source)).unwrap();
    for (source, flags, complaint) in [
        ("command = ['~/project/not-yet']", "", "could change"),
        ("command = ['python3', '~/project/get.py']", "", "could change"),
        ("command = ['python3', '~/project/not-yet.py']", "", "could change"),
        ("command = ['python3', '~/link.py']", "", "could change"),
        ("command = ['~/project/python', '-c', 'print(1)']", "", "could change"),
        ("command = ['sh', '-c', 'python3 ~/project/get.py']", "", "could change"),
        ("command = ['echo', 'a-value']", "--write ~/modules", "could change"),
        ("command = ['echo', 'a-value']", "--write ~/plugins", "could change"),
        ("file = '~/project/not-yet'", "", "create it first"),
        ("file = '~/.later/key'", "", "create it first"),
    ] {
        set(source);
        let run = format!("PATH=$PATH:~/plugins PYTHONPATH=~/modules keyward run {flags} -- echo ran");
        assert_contains(&user.sh(&run).await.failed(), complaint);
    }
    set("command = ['python3', '~/project/tools/get.py']");
    assert_eq!(user.sh("PATH=~/project:$PATH keyward run --hide tools -- echo ran").await.ok(), "ran");
}

#[tokio::test]
async fn a_command_that_leaves_a_daemon_behind_gives_its_value() {
    let elsewhere = Elsewhere::new();
    let command = elsewhere.command("api", "echo from-a-wrapper; sleep 4 &");
    let proxy = Proxy::start(&single("wrapped", &format!("{command}, timeout = '3s'"))).await;
    assert_eq!(proxy.sent("wrapped").await.as_deref(), Some("from-a-wrapper"));
}

fn in_vault(vault: &Vault, name: &str, keys: &str) -> String {
    single(name, &format!("vault = {{ url = '{}', {keys} }}, ttl = '1s'", vault.url))
}

#[tokio::test]
async fn vault_gives_a_field_or_a_bundle_in_its_latest_version() {
    let (vault, kept) = (Vault::start().await, Elsewhere::new());
    vault.cli(&["secrets", "enable", "-path=team/kv", "kv-v2"]).await;
    vault.cli(&["kv", "put", "secret/billing", &format!("key={SECRET}"), "USER=ann"]).await;
    vault.cli(&["kv", "put", "team/kv/a b", &format!("key={AWKWARD_SECRET}")]).await;
    kept.write("sink", format!("{}\n", Vault::TOKEN));
    let field = "path = 'secret/billing', field = 'key'";
    let policy = [
        in_vault(&vault, "field", field),
        in_vault(&vault, "mount", "mount = 'team/kv', path = 'a b', field = 'key'"),
        in_vault(&vault, "sink", &format!("{field}, token_{}", kept.file("sink"))),
        in_vault(&vault, "bundle", "path = 'secret/billing'")
            .replace("default =", "auth.headers.Authorization = 'Bearer {secret.USER} {secret.key}'\ndefault ="),
    ];
    let proxy = Proxy::start(&policy.concat()).await;
    proxy.sends("sink", SECRET).await;
    assert_contains(&proxy.refusal("field").await, "VAULT_TOKEN");

    proxy.keyward.set_secret("VAULT_TOKEN", Vault::TOKEN).await;
    proxy.comes_to_send("field", Some(SECRET)).await;
    proxy.comes_to_send("mount", Some(AWKWARD_SECRET)).await;
    proxy.comes_to_send("bundle", Some(&format!("ann {SECRET}"))).await;

    vault.cli(&["kv", "put", "secret/billing", &format!("key={AWKWARD_SECRET}")]).await;
    proxy.comes_to_send("field", Some(AWKWARD_SECRET)).await;
    vault.cli(&["kv", "delete", "secret/billing"]).await;
    proxy.comes_to_send("field", None).await;
}

#[tokio::test]
async fn what_vault_refuses_or_lacks_is_said() {
    let vault = Vault::start().await;
    vault.cli(&["kv", "put", "secret/billing", &format!("key={SECRET}")]).await;
    let cases = [
        ("token", "path = 'secret/billing', field = 'key', token = 'WRONG'", ["secret/billing", "403"]),
        ("path", "path = 'secret/absent', field = 'key'", ["secret/absent", "404"]),
        ("field", "path = 'secret/billing', field = 'pin'", ["secret/billing", "pin"]),
    ];
    let proxy = Proxy::start("").await;
    proxy.keyward.set_secret("VAULT_TOKEN", Vault::TOKEN).await;
    proxy.keyward.set_secret("WRONG", AWKWARD_SECRET).await;
    proxy.keyward.set_policy(&cases.map(|(name, keys, _)| in_vault(&vault, name, keys)).concat()).await;
    for (name, _, parts) in cases {
        let refusal = proxy.refusal(name).await;
        parts.into_iter().for_each(|part| assert_contains(&refusal, part));
    }
    proxy.origin.assert_never_dialled();
}

#[tokio::test]
async fn run_reads_vault_with_a_token_from_the_environment_and_withholds_it() {
    let (vault, origin) = (Vault::start().await, Origin::start().await);
    vault.cli(&["kv", "put", "secret/billing", &format!("key={SECRET}")]).await;
    let policy = in_vault(&vault, "field", "path = 'secret/billing', field = 'key', token = 'OPENER'");
    let home = Home::new(&policy).reaching(origin.addr);
    let script = format!("curl -sS {}; echo \" ${{OPENER-withheld}}\"", url("field"));
    assert_eq!(User::of(&home).with("OPENER", Vault::TOKEN).run("", &script).await.ok(), "ok withheld");
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn vaults_token_goes_with_the_namespace_and_follows_no_redirect() {
    let elsewhere = Origin::start().await;
    let moved = http::Response::builder().status(307).header("location", format!("https://{}/", elsewhere.addr));
    let head = moved.body(()).unwrap();
    let vault = Origin::answering(Speaks::Http1, move |_| head.clone().map(|()| full(""))).await;
    let keys = format!("url = 'https://{}', path = 'secret/a', token = 'API_KEY', namespace = 'team'", vault.addr);
    let proxy = Proxy::start(&single("moved", &format!("vault = {{ {keys} }}, ttl = '1s'"))).await;

    eventually("Vault to be asked", async || proxy.refusal("moved").await.contains("307").then_some(())).await;
    let seen = vault.last();
    assert_eq!((seen.header("x-vault-token"), seen.header("x-vault-namespace")), (Some(SECRET), Some("team")));
    assert_eq!(seen.target, "/v1/secret/data/a");
    elsewhere.assert_never_dialled();
}
