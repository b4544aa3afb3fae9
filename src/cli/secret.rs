//! `keyward secret`.

mod import;
mod scan;

use std::io::{IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use clap::{Args, Subcommand};
use http::Method;
use serde_json::{Value, json};

use super::Context;
use super::client::{Client, item, items, text};
use crate::admin::Format;
use crate::config::Name;
use crate::net::HostPattern;
use crate::policy::Scope;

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
        #[command(flatten)]
        uses: Uses,
    },
    /// Store the values of a .env file
    Import {
        #[command(flatten)]
        options: import::Options,
        #[command(flatten)]
        uses: Uses,
    },
    /// Name the files in a folder that hold a stored value
    Scan {
        #[arg(default_value = ".")]
        folder: PathBuf,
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
    /// Remove a secret, which can be restored for 30 days
    Rm { name: String },
    /// Undo a removal
    Restore { name: String },
}

#[derive(Args)]
pub struct Uses {
    /// Where it goes unasked
    #[arg(long, value_delimiter = ',', value_name = "HOST,...")]
    hosts: Option<Vec<HostPattern>>,
    /// Who may use it without a connection: `instance`, `org:NAME`, `team:NAME` or `agent:NAME`
    #[arg(long, value_name = "SCOPE")]
    grant: Option<Scope>,
}

impl Uses {
    /// Before anything is stored.
    async fn check(&self, client: &Client) -> Result<()> {
        ensure!(
            !self.hosts.iter().flatten().any(HostPattern::is_any_host),
            "--hosts cannot have `*`; name the hosts that may have the value"
        );
        if let Some(scope) = self.grant.as_ref().filter(|scope| **scope != Scope::Instance) {
            let (section, id) = scope.address();
            client
                .get(&format!("/{}/{id}", section.name()))
                .await
                .with_context(|| format!("--grant: cannot find the scope {scope}"))?;
        }
        Ok(())
    }

    async fn apply(&self, client: &Client, name: &str) -> Result<()> {
        let stored_but = || format!("{name} is stored, but its policy is not");
        if let Some(hosts) = &self.hosts {
            let body = json!({ "guard": true, "hosts": hosts });
            client.call(Method::PUT, &item("/secrets/hosts", name), Some(body)).await.with_context(stored_but)?;
        }
        if let Some(scope) = &self.grant {
            client
                .call(Method::PUT, &format!("/secrets/{name}/grants/{scope}"), None)
                .await
                .with_context(stored_but)?;
        }
        Ok(())
    }
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    match command {
        Command::Set { name, value, uses } => {
            ensure!(
                value.is_empty() && !name.contains('='),
                "a value in an argument stays in your shell's history; give only the name, then type or pipe the value"
            );
            Name::check_secret(&name).map_err(anyhow::Error::msg)?;
            let body = json!({ "key": name, "value": read_value(&name)? });
            let client = Client::new(context).await?;
            uses.check(&client).await?;
            let answer = client.post("/secrets", body).await?;
            uses.apply(&client, &name).await?;
            context.print(&answer, || format!("Stored {name}.\n"))
        }
        Command::Import { options, uses } => {
            let client = Client::new(context).await?;
            uses.check(&client).await?;
            let names = import::run(&client, &options).await?;
            let keys =
                options.bundle.clone().filter(|_| !names.is_empty()).map_or(names.clone(), |bundle| vec![bundle]);
            for key in &keys {
                uses.apply(&client, key).await?;
            }
            let within = options.bundle.map(|bundle| format!(" in the bundle {bundle}")).unwrap_or_default();
            let next = if uses.grant.is_none() {
                "No agent is granted them by this; a connection, or --grant and --hosts, does that.\n"
            } else {
                ""
            };
            context.print(&json!({ "keys": keys, "variables": names }), || match &names[..] {
                [] => "The file holds no value to store.\n".into(),
                names => format!("Stored {}{within}.\n{next}", names.join(", ")),
            })
        }
        Command::Scan { folder } => scan::run(context, &folder).await,
        Command::Restore { name } => {
            let answer =
                Client::new(context).await?.call(Method::POST, &(item("/secrets", &name) + "/restore"), None).await?;
            context.print(&answer, || format!("Restored {name}.\n"))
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
    Ok(crate::credential::Value::from_file(&text).map(|value| value.text().to_string()).unwrap_or_default())
}
