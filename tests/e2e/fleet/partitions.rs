//! A node whose connections to the database go silent, while the others' work.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use super::*;
use crate::tokens::issuer::{Issuer, signed_in, token};
use crate::tokens::{oauth2, set_client};

/// Once the relay is armed, the first connection that carries this goes silent too.
const FATAL: &str = "this-silences-its-connection";

/// Stands between one node and the database.
struct Relay {
    state: Arc<State>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct State {
    /// A connection that carries anything while this is set stays open, and never carries anything again.
    is_cut: AtomicBool,
    is_armed: AtomicBool,
    /// The node has closed a connection that went silent.
    was_given_up: AtomicBool,
}

impl Relay {
    async fn before(node: &mut Keyward) -> Self {
        let url = node.home.variables["KEYWARD_STORE_URL"].clone();
        let database: SocketAddr = url.split(['@', '/']).nth(3).unwrap().parse().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = url.replace(&database.to_string(), &listener.local_addr().unwrap().to_string());
        let (state, mut task) = (Arc::new(State::default()), JoinSet::new());
        let shared = state.clone();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut near, _)) = listener.accept().await {
                let (mut far, state) = (TcpStream::connect(database).await.unwrap(), shared.clone());
                near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
                connections.spawn(async move {
                    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
                    let was_cut = tokio::select! {
                        was_cut = carry(from_near, to_far, &state) => was_cut,
                        was_cut = carry(from_far, to_near, &state) => was_cut,
                    };
                    if was_cut {
                        // PostgreSQL drops no database while a connection is stuck in the middle of signing in.
                        let _far = Some(far).filter(|_| !state.is_cut.load(Ordering::Relaxed));
                        tokio::io::copy(&mut near, &mut tokio::io::sink()).await.ok();
                        state.was_given_up.store(true, Ordering::Relaxed);
                        std::future::pending::<()>().await;
                    }
                });
            }
        });
        node.server.stop(Signal::TERM).await;
        node.home.variables.insert("KEYWARD_STORE_URL", url);
        node.restart().await;
        Self { state, _task: task }
    }
}

/// Says whether it was the cut that ended it.
async fn carry(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, state: &State) -> bool {
    let mut buffer = vec![0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        let is_fatal = String::from_utf8_lossy(&buffer[..length]).contains(FATAL);
        if state.is_cut.load(Ordering::Relaxed) || (is_fatal && state.is_armed.swap(false, Ordering::Relaxed)) {
            return true;
        }
        if to.write_all(&buffer[..length]).await.is_err() {
            break;
        }
    }
    false
}

#[tokio::test]
async fn a_node_that_is_cut_off_misses_a_suspension_for_the_grace_at_most_and_then_catches_up() {
    let (origin, mut fleet) = start("store.grace = '3s'").await;
    let relay = Relay::before(&mut fleet.nodes[2]).await;
    let [first, _, lonely] = &fleet.nodes;
    lonely.agent.get("/before").await.ok();

    relay.state.is_cut.store(true, Ordering::Relaxed);
    first.admin("PUT /suspensions/api", Value::Null).await.ok();
    pause(3200).await;
    lonely.agent.get_absolute("https://api.test/suspended").await.refused(503, "unavailable");
    assert_eq!(lonely.admin_as(None, "GET /readyz", Value::Null).await.json()["error"], "store_lost");
    eventually("the balancer to pass it over", async || {
        let statuses = join_all([(); 6].map(|()| attempt(&fleet.agent, "other.test", "/"))).await;
        (statuses == [Some(200); 6]).then_some(())
    })
    .await;

    relay.state.is_cut.store(false, Ordering::Relaxed);
    let knows = async || (attempt(&lonely.agent, "api.test", "/suspended").await == Some(403)).then_some(());
    eventually("the node to recover", knows).await;
    assert_eq!(arrivals(&origin, "/suspended"), 0);
    assert_one_log(&fleet).await;
}

#[tokio::test]
async fn a_node_whose_write_gets_no_answer_starts_afresh_and_follows_again() {
    let (_origin, mut fleet) = start("").await;
    let relay = Relay::before(&mut fleet.nodes[2]).await;
    relay.state.is_armed.store(true, Ordering::Relaxed);
    let [first, _, unlucky] = &fleet.nodes;
    let writing = unlucky.admin("POST /leases", json!({"agent": "default", "conversationId": FATAL}));
    tokio::time::timeout(Duration::from_secs(12), writing).await.expect_err("the write should hang");

    first.admin("PUT /suspensions/api", Value::Null).await.ok();
    let is_back = async || (unlucky.home.log().matches("Keyward is serving").count() == 3).then_some(());
    eventually("the node to start afresh", is_back).await;
    assert!(unlucky.home.log().contains("a write has had no answer"));
    assert_eq!(attempt(&unlucky.agent, "api.test", "/").await, Some(403));
}

#[tokio::test]
async fn a_suspension_whose_write_gets_no_answer_is_stored_all_the_same() {
    let origin = Origin::start().await;
    let policy = reads() + &format!("[agents.default]\n[agents.{FATAL}]");
    let mut fleet = Fleet::start(Cluster::shared(), || Home::new(&policy).reaching(origin.addr)).await;
    let sandboxes = fleet.everywhere(&fleet.nodes[0].lease(json!({"agent": FATAL})).await);
    let relay = Relay::before(&mut fleet.nodes[2]).await;
    relay.state.is_armed.store(true, Ordering::Relaxed);

    let reply = fleet.nodes[2].admin(&format!("PUT /suspensions/agent:{FATAL}"), Value::Null).await;
    assert_eq!(reply.status, 503);
    sandboxes[2].get("/").await.denied();
    eventually("it to spread", async || (sandboxes[0].get("/").await.status == 403).then_some(())).await;
    let is_closed = async || relay.state.was_given_up.load(Ordering::Relaxed).then_some(());
    eventually("the silent connection to be closed", is_closed).await;
    assert_lacks(&fleet.nodes[2].home.log(), "starts afresh");
}

#[tokio::test]
async fn a_refresh_token_that_is_stored_late_revives_the_node_that_tried_the_one_before() {
    let (mut issuer, origin) = (Issuer::start().await, Origin::start().await);
    let home = || issuer.home(origin.addr, &oauth2("")).settings("store.grace = '2m'");
    let mut fleet = Fleet::start(Cluster::shared(), home).await;
    let relay = Relay::before(&mut fleet.nodes[2]).await;
    let [other, _, late] = &fleet.nodes;
    set_client(late, signed_in()).await;
    fleet.catch_up().await;

    issuer.set(json!({"hold": true})).await;
    let _refreshing = late.agent.begin(get("/"));
    issuer.wait_for_fetches(1).await;
    relay.state.is_cut.store(true, Ordering::Relaxed);
    issuer.set(json!({"hold": false})).await;
    // As after 65 seconds.
    fleet.database.execute("UPDATE grants SET claimed_until = 1");
    other.agent.get("/").await.refused(503, "secret_unavailable");

    relay.state.is_cut.store(false, Ordering::Relaxed);
    eventually("the late token", async || (other.agent.get("/").await.status == 200).then_some(())).await;
    assert_eq!(origin.last().authorization(), token(1));
    assert_eq!(issuer.fetches().await, ["ok", "invalid_grant"]);
}
