//! Calling the admin API: of a remote server, of this home's server, or with no server, in this process.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, bail};
use axum::Router;
use axum::body::Body;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full};
use percent_encoding::utf8_percent_encode;
use serde_json::Value;
use tower::ServiceExt;

use super::Context;
use crate::admin;
use crate::app::App;
use crate::home::{Home, Running, Visit};
use crate::net::{Dialer, Origin, ProxyUrl, Scheme};
use crate::scrub::URL_ESCAPED;
use crate::settings::Settings;
use crate::text::inert;

pub struct Client {
    server: Server,
    token: String,
    /// For this home's server.
    pub local: Option<(Running, Visit)>,
}

enum Server {
    At(Origin, Arc<Dialer>),
    InProcess(Router),
}

fn own_token() -> Option<String> {
    std::env::var("KEYWARD_TOKEN").ok()
}

impl Client {
    pub async fn new(context: &Context) -> Result<Self> {
        if let Some(remote) = Self::remote()? {
            return Ok(remote);
        }
        let home = context.home()?;
        let visit = Visit::begin(&home)?;
        match home.claim()? {
            Err(running) => Self::local(running, visit),
            Ok(lock) => {
                let settings = Settings::load(home.root())?;
                let app = App::open(home, lock, settings, None, false).await?;
                let own = admin::owner_token(&app.home)?;
                app.tokens.admit_owner(&own);
                Ok(Self {
                    server: Server::InProcess(admin::router(app)),
                    token: own_token().unwrap_or(own),
                    local: None,
                })
            }
        }
    }

    /// Starts a temporary server if none runs. It is a process of its own, because it may outlive this command: other
    /// commands share it.
    pub fn with_server(home: &Home) -> Result<Self> {
        if let Some(remote) = Self::remote()? {
            return Ok(remote);
        }
        let visit = Visit::begin(home)?;
        if let Some(running) = home.running_server() {
            return Self::local(running, visit);
        }
        let log = home.state("run.log");
        let mut server = Command::new(std::env::current_exe()?);
        server.arg("--home").arg(home.root()).args(["serve", "--temporary"]).current_dir("/");
        server.envs(search_path_outside_work(&std::env::current_dir()?).map(|path| ("PATH", path)));
        let mut server = server.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(File::create(&log)?).spawn()?;
        if let Some(mut ready) = server.stdout.take() {
            let _ = ready.read(&mut [0; 16])?;
        }
        match home.running_server() {
            Some(running) => Self::local(running, visit),
            None => bail!("{}", fs::read_to_string(log)?.trim().trim_start_matches("keyward: ")),
        }
    }

    /// Ends a temporary server, unless another command needs it.
    pub fn leave(self, home: &Home) -> Result<()> {
        self.local.filter(|(running, _)| running.is_temporary).map_or(Ok(()), |(_, visit)| visit.end(home))
    }

    fn remote() -> Result<Option<Self>> {
        let Ok(url) = std::env::var("KEYWARD_URL") else { return Ok(None) };
        let url: ProxyUrl = url.parse().map_err(|fault| anyhow!("KEYWARD_URL is not a server's address: {fault}"))?;
        let server = Server::At(url.origin.clone(), dialer_for(&url.origin)?);
        Ok(Some(Self { server, token: own_token().context("KEYWARD_URL needs KEYWARD_TOKEN too")?, local: None }))
    }

    fn local(running: Running, visit: Visit) -> Result<Self> {
        let origin = Origin::parse(Scheme::Http, &running.local.to_string()).map_err(anyhow::Error::msg)?;
        let server = Server::At(origin.clone(), dialer_for(&origin)?);
        Ok(Self { server, token: own_token().unwrap_or(running.token.clone()), local: Some((running, visit)) })
    }

    pub fn has_server(&self) -> bool {
        matches!(self.server, Server::At(..))
    }

    /// Whether the server is one that `keyward run` started.
    pub fn is_temporary(&self) -> bool {
        self.local.as_ref().is_some_and(|(running, _)| running.is_temporary)
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, None).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Result<Value> {
        self.call(Method::POST, path, Some(body)).await
    }

    pub async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        json(self.open(method, path, body).await?).await
    }

    /// A successful answer, with its body still to come.
    pub async fn open(&self, method: Method, path: &str, body: Option<Value>) -> Result<Response<Body>> {
        let response = self.send(method, path, body).await?;
        if !response.status().is_success() {
            bail!("{}", inert(text(&json(response).await?, "message")));
        }
        Ok(response)
    }

    async fn send(&self, method: Method, path: &str, body: Option<Value>) -> Result<Response<Body>> {
        let request =
            Request::builder().method(method).uri(path).header(AUTHORIZATION, format!("Bearer {}", self.token.trim()));
        let request = request.header(CONTENT_TYPE, "application/json");
        let request = request.body(Full::from(body.map(|body| body.to_string()).unwrap_or_default()))?;
        match &self.server {
            Server::InProcess(router) => Ok(router.clone().oneshot(request).await?),
            Server::At(origin, dialer) => Ok(dialer.call(origin, request).await?.map(Body::new)),
        }
    }
}

/// A server that runs sources' commands cannot serve a sandbox that may write to its `PATH`, as a project's venv is.
fn search_path_outside_work(directory: &Path) -> Option<OsString> {
    let is_project = !std::env::home_dir().is_some_and(|home| home.starts_with(directory));
    let is_safe = |folder: &PathBuf| {
        folder.is_absolute() && !(is_project && folder.canonicalize().unwrap_or(folder.clone()).starts_with(directory))
    };
    std::env::join_paths(std::env::split_paths(&std::env::var_os("PATH")?).filter(is_safe)).ok()
}

async fn json(response: Response<Body>) -> Result<Value> {
    let status = response.status();
    let body = response.into_body().collect().await?.to_bytes();
    serde_json::from_slice(&body).with_context(|| format!("the server answered {status}, and not in JSON"))
}

pub fn dialer_for(server: &Origin) -> Result<Arc<Dialer>> {
    let roots =
        if server.scheme == Scheme::Https { rustls_native_certs::load_native_certs().certs } else { Vec::new() };
    Settings::default().dialer(&roots, Vec::new()).map(Arc::new)
}

/// `collection/id`, with the id as data.
pub fn item(collection: &str, id: &str) -> String {
    format!("{collection}/{}", utf8_percent_encode(id, URL_ESCAPED))
}

pub fn text<'a>(answer: &'a Value, field: &str) -> &'a str {
    answer.get(field).and_then(Value::as_str).unwrap_or_default()
}

pub fn items<'a>(answer: &'a Value, field: &str) -> &'a [Value] {
    answer.get(field).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}
