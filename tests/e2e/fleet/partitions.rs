//! A node whose connections to the database go silent, while the others' work.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use super::*;

/// A connection that carries this goes silent too.
const FATAL: &str = "this-silences-its-connection";

/// Stands between one node and the database.
struct Relay {
    /// A connection that carries anything while this is set stays open, and never carries anything again.
    is_cut: Arc<AtomicBool>,
    _task: JoinSet<()>,
}

impl Relay {
    async fn before(node: &mut Keyward) -> Self {
        let url = node.home.variables["KEYWARD_STORE_URL"].clone();
        let database: SocketAddr = url.split(['@', '/']).nth(3).unwrap().parse().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = url.replace(&database.to_string(), &listener.local_addr().unwrap().to_string());
        let (is_cut, mut task) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
        let flag = is_cut.clone();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut near, _)) = listener.accept().await {
                let (mut far, flag) = (TcpStream::connect(database).await.unwrap(), flag.clone());
                near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
                connections.spawn(async move {
                    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
                    let was_cut = tokio::select! {
                        was_cut = carry(from_near, to_far, &flag) => was_cut,
                        was_cut = carry(from_far, to_near, &flag) => was_cut,
                    };
                    if was_cut {
                        std::future::pending::<()>().await;
                    }
                });
            }
        });
        node.server.stop(Signal::TERM).await;
        node.home.variables.insert("KEYWARD_STORE_URL", url);
        node.restart().await;
        Self { is_cut, _task: task }
    }
}

/// Says whether it was the cut that ended it.
async fn carry(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, is_cut: &AtomicBool) -> bool {
    let mut buffer = vec![0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        if is_cut.load(Ordering::Relaxed) || String::from_utf8_lossy(&buffer[..length]).contains(FATAL) {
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

    relay.is_cut.store(true, Ordering::Relaxed);
    first.admin("PUT /suspensions/api", Value::Null).await.ok();
    pause(3200).await;
    lonely.agent.get_absolute("https://api.test/suspended").await.refused(503, "unavailable");
    assert_eq!(lonely.admin_as(None, "GET /readyz", Value::Null).await.json()["error"], "store_lost");
    eventually("the balancer to pass it over", async || {
        let statuses = join_all([(); 6].map(|()| attempt(&fleet.agent, "other.test", "/"))).await;
        (statuses == [Some(200); 6]).then_some(())
    })
    .await;

    relay.is_cut.store(false, Ordering::Relaxed);
    let knows = async || (attempt(&lonely.agent, "api.test", "/suspended").await == Some(403)).then_some(());
    eventually("the node to recover", knows).await;
    assert_eq!(arrivals(&origin, "/suspended"), 0);
    assert_one_log(&fleet).await;
}

#[tokio::test]
async fn a_node_whose_write_gets_no_answer_starts_afresh_and_follows_again() {
    let (_origin, mut fleet) = start("").await;
    let _relay = Relay::before(&mut fleet.nodes[2]).await;
    let [first, _, unlucky] = &fleet.nodes;
    let writing = unlucky.admin("POST /leases", json!({"agent": "default", "conversationId": FATAL}));
    tokio::time::timeout(Duration::from_secs(12), writing).await.expect_err("the write should hang");

    first.admin("PUT /suspensions/api", Value::Null).await.ok();
    let is_back = async || (unlucky.home.log().matches("Keyward is serving").count() == 3).then_some(());
    eventually("the node to start afresh", is_back).await;
    assert!(unlucky.home.log().contains("a write has had no answer"));
    assert_eq!(attempt(&unlucky.agent, "api.test", "/").await, Some(403));
}
