//! `keyward secret`.

use std::io::{IsTerminal, Read};

use anyhow::{Context as _, Result, ensure};
use clap::Subcommand;
use http::Method;
use serde_json::{Value, json};

use super::Context;
use super::client::{Client, item, items, text};
use crate::admin::Format;
use crate::net::HostPattern;
use crate::policy::{Name, Scope};

/// No admin request can hold more than this, however its limit is set.
const MOST_READ: u64 = 64 << 20;

#[derive(Subcommand)]
pub enum Command {
    /// Store a value, read from a hidden prompt or from standard input
    Set {
        name: String,
        /// Taken only to refuse it without repeating it.
        #[arg(hide = true)]
        value: Vec<String>,
        /// Where it goes unasked
        #[arg(long, value_delimiter = ',', value_name = "HOST,...")]
        hosts: Option<Vec<HostPattern>>,
        /// Who may use it without a connection: `instance` or `agent:NAME`
        #[arg(long, value_name = "SCOPE")]
        grant: Option<Scope>,
    },
    /// List the names of the stored secrets
    List,
    /// Store a random value
    Generate {
        name: String,
        /// How much randomness [default: 32]
        #[arg(long)]
        bytes: Option<u8>,
        #[arg(long, value_enum, default_value = "hex")]
        format: Format,
    },
    /// Print a value, and record that in the change log
    Reveal { name: String },
    /// Remove a secret
    Rm { name: String },
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    match command {
        Command::Set { name, value, hosts, grant } => {
            ensure!(
                value.is_empty() && !name.contains('='),
                "a value in an argument stays in your shell's history; give only the name, then type or pipe the value"
            );
            Name::check_secret(&name).map_err(anyhow::Error::msg)?;
            let body = json!({ "key": name, "value": read_value(&name)? });
            let client = Client::new(context).await?;
            let answer = client.post("/secrets", body).await?;
            let stored_but = || format!("{name} is stored, but its policy is not");
            if let Some(hosts) = hosts {
                let body = json!({ "guard": true, "hosts": hosts });
                client.call(Method::PUT, &item("/secrets/hosts", &name), Some(body)).await.with_context(stored_but)?;
            }
            if let Some(scope) = grant {
                client
                    .call(Method::PUT, &format!("/secrets/{name}/grants/{scope}"), None)
                    .await
                    .with_context(stored_but)?;
            }
            context.print(&answer, || format!("Stored {name}.\n"))
        }
        Command::Generate { name, bytes, format } => {
            let answer = Client::new(context)
                .await?
                .post("/secrets/generate", json!({ "key": name, "bytes": bytes, "format": format }))
                .await?;
            context.print(&answer, || format!("Generated {name}.\n"))
        }
        Command::Reveal { name } => {
            let answer = Client::new(context).await?.post("/secrets/reveal", json!({ "key": name })).await?;
            context.print(&answer, || format!("{}\n", text(&answer, "value")))
        }
        Command::List => {
            let answer = Client::new(context).await?.get("/secrets").await?;
            context.print(&answer, || {
                items(&answer, "keys").iter().filter_map(Value::as_str).map(|name| format!("{name}\n")).collect()
            })
        }
        Command::Rm { name } => {
            let answer = Client::new(context).await?.call(Method::DELETE, &item("/secrets", &name), None).await?;
            context.print(&answer, || format!("Removed {name}.\n"))
        }
    }
}

fn read_value(name: &str) -> Result<String> {
    if std::io::stdin().is_terminal() {
        return Ok(rpassword::prompt_password(format!("Value for {name} (hidden): "))?);
    }
    let mut text = String::new();
    std::io::stdin().take(MOST_READ).read_to_string(&mut text).context("cannot read the value as UTF-8 text")?;
    // A byte-order mark and one final line end are the editor's, not the value's.
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text).into())
}
