//! `keyward secret`.

use std::io::{IsTerminal, Read};

use anyhow::{Context as _, Result, ensure};
use clap::Subcommand;
use http::Method;
use serde_json::{Value, json};

use super::Context;
use super::client::{Client, item, items};
use crate::policy::Name;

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
    },
    /// List the names of the stored secrets
    List,
    /// Remove a secret
    Rm { name: String },
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    match command {
        Command::Set { name, value } => {
            ensure!(
                value.is_empty() && !name.contains('='),
                "a value in an argument stays in your shell's history; give only the name, then type or pipe the value"
            );
            Name::check_secret(&name).map_err(anyhow::Error::msg)?;
            let body = json!({ "key": name, "value": read_value(&name)? });
            context.print(&Client::new(context).await?.post("/secrets", body).await?, || format!("Stored {name}.\n"))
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
