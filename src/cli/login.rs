//! `keyward login`.

use std::io::IsTerminal;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result};
use axum::Router;
use axum::extract::RawQuery;
use axum::routing::get;
use clap::Args;
use http::StatusCode;
use serde_json::json;
use tokio::sync::mpsc;

use super::Context;
use super::client::{Client, item};
use crate::admin::{self, Begun};
use crate::credential::LONGEST_LOGIN;
use crate::net::Acceptor;
use crate::settings::Limits;
use crate::text::inert;

#[derive(Args)]
pub struct Options {
    connection: String,
    /// Show a code to type on any device, in place of an address for this machine's browser
    #[arg(long)]
    device: bool,
    /// The port that the browser returns to [default: a free one]
    #[arg(long, conflicts_with = "device")]
    port: Option<u16>,
}

pub async fn run(context: &Context, Options { connection, device, port }: Options) -> Result<()> {
    let socket = (!device).then(|| Acceptor::bind((Ipv4Addr::LOCALHOST, port.unwrap_or(0)).into())).transpose()?;
    let address = socket.as_ref().map(|socket| socket.local_addr()).transpose()?;
    let redirect_uri = address.map(|address| format!("http://{address}/callback"));
    // Without a server, the wait for a person would lock every other command out of the home.
    let home = context.home()?;
    let client = Client::with_server(&home)?;
    let begun = client.post("/logins", json!({ "connection": connection, "redirectUri": redirect_uri })).await?;
    let Begun { id, invitation } = serde_json::from_value(begun)?;

    eprintln!("To sign {connection} in, open this address:\n\n{}\n", inert(&invitation.url));
    let callback = match socket.zip(invitation.state) {
        Some((socket, state)) => {
            eprintln!("If the browser is on another machine, paste here the address at which it ends up.");
            open_browser(&invitation.url);
            Some(callback(socket, state).await?)
        }
        None => {
            eprintln!("The code is {}", inert(&invitation.user_code.unwrap_or_default()));
            None
        }
    };
    let answer = client.post(&item("/logins", &id), json!({ "callback": callback })).await?;
    client.leave(&home)?;
    if answer.get("refreshes") == Some(&false.into()) {
        eprintln!(
            "The server gave no refresh token, so this lasts only as long as its access token. Many give one for the scope offline_access."
        );
    }
    context.print(&answer, || format!("Signed {connection} in.\n"))
}

fn open_browser(url: &str) {
    let has_screen =
        cfg!(target_os = "macos") || ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    if has_screen && std::io::stderr().is_terminal() {
        let mut opener = Command::new(if cfg!(target_os = "macos") { "open" } else { "xdg-open" });
        let _ = opener.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    }
}

/// The first query, from the browser or pasted, that has this `state`. Any page could send one without it.
async fn callback(socket: std::net::TcpListener, state: String) -> Result<String> {
    let (sender, mut queries) = mpsc::unbounded_channel();
    let offer = move |query: &str| {
        let is_ours = form_urlencoded::parse(query.as_bytes()).any(|(name, value)| name == "state" && value == state);
        is_ours && sender.send(query.to_owned()).is_ok()
    };
    let offer_pasted = offer.clone();
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(Result::ok).filter(|line| !line.trim().is_empty()) {
            if !line.trim().split(['?', '#']).nth(1).is_some_and(&offer_pasted) {
                eprintln!("That address does not belong to this sign-in.");
            }
        }
    });
    let page = get(async move |RawQuery(query)| match offer(&query.unwrap_or_default()) {
        true => (StatusCode::OK, "Keyward has the answer. Go back to the terminal.\n"),
        false => (StatusCode::BAD_REQUEST, "This address does not belong to the sign-in that Keyward waits for.\n"),
    });
    tokio::spawn(admin::serve(socket, None, Router::new().route("/callback", page), Limits::default()));
    tokio::time::timeout(LONGEST_LOGIN.0, queries.recv()).await.ok().flatten().context("the browser never came back")
}
