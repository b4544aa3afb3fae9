//! SIGKILL in the middle of writes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::operations::{Launched, binary, read, revealed, stopped, text};
use crate::support::*;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Write {
    Secret,
    Lease,
    Token,
    Suspension,
    OneFile,
    SeveralFiles,
    Rotation,
}

use Write::*;

const WRITES: [Write; 7] = [Secret, Lease, Token, Suspension, OneFile, SeveralFiles, Rotation];

impl Write {
    fn call(self, round: usize, is_suspended: bool) -> (String, Value) {
        match self {
            Secret => ("POST /secrets".into(), json!({"key": "ROUND", "value": format!("value-{round}")})),
            Lease => ("POST /leases".into(), json!({"agent": "default"})),
            Token => ("POST /tokens".into(), json!({"role": "monitor"})),
            Suspension => {
                (format!("{} /suspensions/agent:idle", if is_suspended { "DELETE" } else { "PUT" }), json!({}))
            }
            OneFile => {
                ("PUT /connections/api".into(), json!({"hosts": [format!("n{round}.test")], "secret": "API_KEY"}))
            }
            SeveralFiles => (format!("DELETE /agents/doomed{round}"), json!({})),
            Rotation => ("POST /key/rotate".into(), json!({})),
        }
    }
}

/// `None` if the server died before it had answered.
async fn attempt(keyward: &Keyward, (line, body): (String, Value)) -> Option<Value> {
    let (token, body) = (bearer(keyward.home.read("state/owner.token").trim()), body.to_string());
    let head = format!("{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {token}\r\nConnection: close");
    let framing = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
    let (mut socket, mut answer) = (TcpStream::connect(keyward.server.admin).await.ok()?, String::new());
    socket.write_all(format!("{head}\r\n{framing}\r\n\r\n{body}").as_bytes()).await.ok()?;
    within("an answer", socket.read_to_string(&mut answer)).await.ok();
    let (head, body) = answer.split_once("\r\n\r\n")?;
    assert!(head.starts_with("HTTP/1.1 200"), "{line}: {answer}");
    body.parse().ok()
}

/// An agent and, in two more files, the rules that go when it is removed.
fn doomed_files(round: usize) -> [(String, String); 3] {
    let rule = format!("[[egress.rules]]\nscopes = ['agent:doomed{round}']\nhosts = ['other.test']\naction = 'deny'\n");
    [("a", format!("[agents.doomed{round}]\n")), ("b", rule.clone()), ("c", rule)]
        .map(|(part, text)| (format!("policies/doomed{round}{part}.toml"), format!("# start\n\n{text}\n# end\n")))
}

/// What must be there, from the writes that were acknowledged or have been seen since.
#[derive(Default)]
struct Ledger {
    secret: Value,
    hosts: Value,
    is_suspended: bool,
    ids: BTreeSet<String>,
}

impl Ledger {
    /// A write without an answer may have happened or not, but never in part.
    async fn check(&mut self, keyward: &Keyward, round: usize, answers: &BTreeMap<Write, Value>) {
        let settle = |write, known: &mut Value, new: Value, found: Value| {
            let may_be_old = !answers.contains_key(&write) && found == *known;
            assert!(found == new || may_be_old, "round {round}, {write:?}: {found}, after {known}");
            *known = found;
        };
        settle(Secret, &mut self.secret, format!("value-{round}").into(), revealed(keyward, "ROUND").await);
        let hosts = read(keyward, "/connections/api").await["hosts"].clone();
        settle(OneFile, &mut self.hosts, json!([format!("n{round}.test")]), hosts);
        let status = keyward.status().await;
        assert_eq!(status["policyError"], Value::Null);
        let is_suspended = status.to_string().contains("agent:idle");
        settle(Suspension, &mut self.is_suspended.into(), (!self.is_suspended).into(), is_suspended.into());
        self.is_suspended = is_suspended;

        self.ids.extend([Lease, Token].iter().filter_map(|write| Some(text(&answers.get(write)?["id"]).to_owned())));
        let listed = keyward.admin("GET /leases", Value::Null).await.text()
            + &keyward.admin("GET /tokens", Value::Null).await.text();
        let listed: BTreeSet<_> = listed.split('"').collect();
        assert_eq!(self.ids.iter().find(|id| !listed.contains(id.as_str())), None, "round {round}");

        let is_there = keyward.admin(&format!("GET /agents/doomed{round}"), Value::Null).await.status == 200;
        assert!(!(is_there && answers.contains_key(&SeveralFiles)), "round {round}");
        for (name, before) in doomed_files(round) {
            let now = keyward.home.read(&name);
            let is_edited = now.contains("# start") && now.contains("# end") && !now.contains("doomed");
            assert!(if is_there { now == before } else { is_edited }, "round {round}, {name}: {now}");
        }
        assert!(keyward.home.read("policies/main.toml").ends_with("[agents.idle]\n"));
    }
}

#[tokio::test]
async fn two_hundred_kills_lose_no_acknowledged_write_and_tear_no_policy_file() {
    const ROUNDS: usize = 200;
    let mut keyward = Home::new(&api("\n[agents.idle]")).without_library_logs().serve().await;
    keyward.set_secret("ROUND", "none").await;
    keyward.server.stop(rustix::process::Signal::TERM).await;
    let mut ledger = Ledger { secret: "none".into(), hosts: json!(["api.test"]), ..Ledger::default() };
    let (mut rng, mut answers, mut outcomes) = (fastrand::Rng::with_seed(7), BTreeMap::new(), BTreeSet::new());

    for round in 0..=ROUNDS {
        doomed_files(round).into_iter().for_each(|(name, text)| keyward.home.write(&name, text));
        for (name, _) in round.checked_sub(2).into_iter().flat_map(doomed_files) {
            fs::remove_file(keyward.home.path(&name)).unwrap();
        }
        let mut server = Launched::by(binary(&keyward.home).arg("serve"), &mut keyward).await;
        if round > 0 {
            ledger.check(&keyward, round - 1, &answers).await;
        }
        if round == ROUNDS {
            break;
        }

        let mut writes = WRITES;
        rng.shuffle(&mut writes);
        let send = async |write: Write| (write, attempt(&keyward, write.call(round, ledger.is_suspended)).await);
        let mut under_way: FuturesUnordered<_> = writes.into_iter().map(send).collect();
        // Counting answers, not time, spreads the kills over the writes on a machine of any speed.
        let mut ended: Vec<_> = under_way.by_ref().take(rng.usize(1..=WRITES.len())).collect().await;
        std::thread::sleep(Duration::from_micros(rng.u64(..2000)));
        server.child.kill().await.unwrap();
        ended.extend(under_way.collect::<Vec<_>>().await);
        assert_lacks(&keyward.home.read("launched.log"), "panicked");
        outcomes.extend(ended.iter().map(|(write, answer)| (*write, answer.is_some())));
        answers = ended.into_iter().filter_map(|(write, answer)| Some((write, answer?))).collect();
    }
    assert!(WRITES.iter().all(|write| outcomes.contains(&(*write, true))), "{outcomes:?}");
    for write in [Secret, OneFile, SeveralFiles, Rotation] {
        assert!(outcomes.contains(&(write, false)), "no kill met {write:?}");
    }
}

#[tokio::test]
async fn a_rotation_that_is_killed_without_a_server_loses_no_secret() {
    let mut keyward = stopped(Home::new("").without_library_logs()).await;
    let home = &keyward.home;
    let values: String = (0..200).map(|n| format!("KEY_{n}=value-number-{n}\n")).collect();
    fs::write(home.workdir().join("many.env"), values).unwrap();
    home.cli(&["secret", "import", "many.env"]).await.ok();

    let (mut rng, start) = (fastrand::Rng::with_seed(7), Instant::now());
    home.cli(&["key", "rotate"]).await.ok();
    let whole = start.elapsed();
    for _ in 0..15 {
        let before = home.read("state/master.key");
        let mut child = binary(home).args(["key", "rotate"]).stdout(Stdio::null()).spawn().unwrap();
        within("the rotation to begin", async {
            while home.read("state/master.key") == before {
                pause(1).await;
            }
        })
        .await;
        tokio::time::sleep(whole.mul_f64(rng.f64() / 2.0)).await;
        child.kill().await.unwrap();
    }
    home.cli(&["key", "rotate"]).await.ok();
    assert_eq!(home.read("state/master.key").lines().count(), 1);
    keyward.restart().await;
    for n in 0..200 {
        assert_eq!(revealed(&keyward, &format!("KEY_{n}")).await, format!("value-number-{n}"));
    }
}
