//! Three nodes on one database, behind HAProxy.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::join_all;
use serde_json::Value;
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::daemon::{Daemon, Reserved};
use super::{Cluster, Database, Home, Keyward, Sandbox, command, eventually};

pub const OWNER_TOKEN: &str = "0c1d5e7a9b3f4826d0e1f2a3b4c5d6e7f8091a2b3c4d5e6f";

pub struct Fleet {
    /// The first node's lease, aimed at the balancer.
    pub agent: Sandbox,
    /// The balancer's address for the admin API.
    pub admin: SocketAddr,
    _balancer: Daemon,
    pub nodes: [Keyward; 3],
    pub database: Arc<Database>,
    /// A node keeps its ports across a restart.
    _ports: [[Reserved; 2]; 4],
}

impl Fleet {
    /// The nodes start at the same moment on an empty database. Only the first keeps its policy files, and pushes them.
    pub async fn start(cluster: Arc<Cluster>, home: impl Fn() -> Home) -> Self {
        let (database, ports) = (cluster.database(), [(); 4].map(|()| [Reserved::any(), Reserved::any()]));
        let [front, back @ ..] = ports.each_ref().map(|pair| pair.each_ref().map(|port| port.addr));
        let nodes = back.iter().enumerate().map(|(number, [proxy, admin])| {
            let home = home().on(&database).env("KEYWARD_OWNER_TOKEN", OWNER_TOKEN).without_library_logs();
            if number > 0 {
                fs::remove_file(home.path("policies/main.toml")).unwrap();
            }
            let proxy = format!("proxy = {{ listen = '{proxy}', advertise = 'http://{}' }}", front[0]);
            let admin = format!("admin = {{ listen = '{admin}', advertise = 'http://{}' }}", front[1]);
            home.settings(&proxy).settings(&admin).serve()
        });
        let nodes: [Keyward; 3] = join_all(nodes).await.try_into().ok().unwrap();
        let (mut agent, balancer) = (nodes[0].agent.clone(), haproxy(front, &back).await);
        agent.proxy = front[0];
        let fleet = Self { agent, admin: front[1], _balancer: balancer, nodes, database, _ports: ports };
        fleet.catch_up().await;
        fleet
    }

    /// One lease, aimed at each node.
    pub fn everywhere(&self, sandbox: &Sandbox) -> [Sandbox; 3] {
        self.nodes.each_ref().map(|node| {
            let mut sandbox = sandbox.clone();
            sandbox.proxy = node.server.proxy;
            sandbox
        })
    }

    /// A call of the admin API sees every write before it.
    pub async fn catch_up(&self) {
        join_all(self.nodes.iter().map(Keyward::status)).await;
    }

    /// Waits until each node's `/readyz` has this status, and this `state` or `error`.
    pub async fn all_report(&self, status: u16, word: &str) {
        for node in &self.nodes {
            eventually(&format!("/readyz to say {word}"), async || {
                let reply = node.admin_as(None, "GET /readyz", Value::Null).await;
                let field = if status == 200 { "state" } else { "error" };
                (reply.status == status && reply.json()[field] == word).then_some(())
            })
            .await;
        }
    }
}

/// Each pair is a proxy's address and an admin API's.
async fn haproxy(front: [SocketAddr; 2], nodes: &[[SocketAddr; 2]]) -> Daemon {
    let mut config = "global\n maxconn 400\n nbthread 1\ndefaults\n mode tcp\n balance roundrobin\n retries 3\n \
        option redispatch 1\n option httpchk GET /readyz\n timeout connect 5s\n timeout check 5s\n \
        timeout client 60s\n timeout server 60s\n"
        .to_owned();
    for (side, name) in ["proxy", "admin"].into_iter().enumerate() {
        config += &format!("listen {name}\n bind {}\n", front[side]);
        for (number, node) in nodes.iter().enumerate() {
            let check = format!("check port {} inter 1s fastinter 100ms downinter 100ms", node[1].port());
            config += &format!(" server node{number} {} {check} rise 1 fall 2\n", node[side]);
        }
    }
    let root = TempDir::new().unwrap();
    fs::write(root.path().join("haproxy.cfg"), config).unwrap();
    let mut command = command("haproxy", root.path());
    command.args(["-db", "-f", "haproxy.cfg"]).env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin");
    let daemon = Daemon::start("haproxy", command, root, "").await;
    eventually("haproxy to listen", async || TcpStream::connect(front[1]).await.ok()).await;
    daemon
}
