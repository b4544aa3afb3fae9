//! The proxy as an agent sees it: a lease, its environment, and ways to use them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use http::Version;
use serde_json::Value;
use tokio::net::TcpStream;

use super::canary::Canary;
use super::client::{Connection, Pending};
use super::process::Output;
use super::{Call, Home, Reply, Wire, basic, command, get, run};

#[derive(Clone)]
pub struct Sandbox {
    pub proxy: SocketAddr,
    pub env: BTreeMap<String, String>,
    /// Without one, no `Proxy-Authorization` is sent.
    pub token: Option<String>,
    /// The proxy's CA, in PEM.
    pub ca: String,
    lease_id: Option<String>,
    workdir: PathBuf,
    canary: Canary,
}

impl Sandbox {
    pub(super) fn from_lease(home: &Home, proxy: SocketAddr, lease: &Value) -> Self {
        let env = serde_json::from_value(lease["env"].clone()).unwrap();
        Self { lease_id: lease["id"].as_str().map(String::from), ..Self::from_env(home, proxy, env) }
    }

    pub(super) fn from_env(home: &Home, proxy: SocketAddr, env: BTreeMap<String, String>) -> Self {
        let (user_info, _) = env["HTTPS_PROXY"].rsplit_once('@').unwrap();
        let token = user_info.rsplit(':').next().map(String::from);
        let ca = home.read("certs/ca.pem");
        Self { proxy, env, token, ca, lease_id: None, workdir: home.workdir(), canary: home.canary.clone() }
    }

    pub fn lease_id(&self) -> &str {
        self.lease_id.as_deref().expect("only the admin API tells a lease's id")
    }

    /// Runs a program with the lease's environment and nothing else.
    pub async fn run(&self, program: &str, args: &[&str]) -> Output {
        run(command(program, &self.workdir).envs(&self.env).args(args), "").await.inspected(&self.canary)
    }

    pub async fn get(&self, url: &str) -> Reply {
        self.send(get(url)).await
    }

    /// Sends one request on a connection of its own.
    pub async fn send(&self, call: Call) -> Reply {
        self.begin(call).reply().await
    }

    /// The same, in the background.
    pub fn begin(&self, call: Call) -> Pending {
        let sandbox = self.clone();
        Pending::spawn(async move {
            let wire = match call.is_https() {
                true => sandbox.tls_to(&call.authority(), call.version).await,
                false => sandbox.tunnel(&call.authority()).await,
            };
            Connection::over(wire, call.version, sandbox.canary).await.begin(call).await
        })
    }

    /// A connection to `api.test` for several requests.
    pub async fn connect(&self, version: Version) -> Connection {
        Connection::over(self.tls_to("api.test:443", version).await, version, self.canary.clone()).await
    }

    /// A tunnel to `api.test`, ready for HTTP/1.1 written by hand.
    pub async fn wire(&self) -> Wire {
        self.tls_to("api.test:443", Version::HTTP_11).await
    }

    async fn tls_to(&self, authority: &str, version: Version) -> Wire {
        let host = authority.rsplit_once(':').unwrap().0.trim_matches(['[', ']']);
        let alpn = if version == Version::HTTP_2 { "h2" } else { "http/1.1" };
        let stream = self.tunnel(authority).await.handshake(host, &self.ca, &[alpn]).await.unwrap();
        assert_eq!(stream.get_ref().1.alpn_protocol(), Some(alpn.as_bytes()));
        self.watched(stream)
    }

    /// A socket just after a successful CONNECT.
    pub async fn tunnel(&self, authority: &str) -> Wire {
        let mut wire = self.dial().await;
        wire.send(self.connect_head(authority)).await;
        let head = wire.head().await;
        assert!(head.starts_with("HTTP/1.1 200"), "{head}");
        wire
    }

    pub fn connect_head(&self, authority: &str) -> String {
        self.proxy_head(&format!("CONNECT {authority}"), authority)
    }

    /// The head of a request to the proxy itself. `line` is the method and the target.
    pub fn proxy_head(&self, line: &str, host: &str) -> String {
        let header = |token: &String| format!("Proxy-Authorization: {}\r\n", basic("keyward", token));
        format!("{line} HTTP/1.1\r\nHost: {host}\r\n{}\r\n", self.token.as_ref().map(header).unwrap_or_default())
    }

    /// Sends a GET in absolute form, with no CONNECT.
    pub async fn get_absolute(&self, url: &str) -> Reply {
        let mut wire = self.dial().await;
        wire.send(self.proxy_head(&format!("GET {url}"), url.split('/').nth(2).unwrap())).await;
        wire.reply().await
    }

    pub async fn dial(&self) -> Wire {
        let socket = TcpStream::connect(self.proxy).await.unwrap();
        socket.set_nodelay(true).unwrap();
        self.watched(socket)
    }

    /// Puts a stream that the test opened itself under the canary check.
    pub fn watched(&self, stream: impl super::wire::Io + 'static) -> Wire {
        Wire::new(self.canary.tap(stream))
    }
}
