//! `keyward run`.

mod grant;
mod ports;
mod ssh;
mod summary;
mod supervise;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use clap::Args;
use tokio::sync::mpsc;

use self::grant::{Grant, Requests};
use self::supervise::Target;
use super::Context;
use super::client::Client;
use crate::config::List;
use crate::home::Home;
use crate::sandbox::confine::Cell;
use crate::sandbox::{Launch, Layout, Repositories, Variables, Wishes, Withheld, start_unconfined};
use crate::settings::Settings;
use crate::text::inert;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    requests: Requests,
    /// Let the command reach this port of the host's loopback
    #[arg(long, value_delimiter = ',', value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    forward: Vec<u16>,
    /// Let the host reach this port of the command's loopback
    #[arg(long, value_delimiter = ',', value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    publish: Vec<u16>,
    /// Let writes under this path last, as they do in the working directory
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Let the command read this path, which would be hidden
    #[arg(long, value_name = "PATH")]
    show: Vec<PathBuf>,
    /// Hide this path too
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
    /// Pass on this variable, which would be withheld
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    keep_env: Vec<String>,
    /// Only set the variables: the command can then do all that you can
    #[arg(long)]
    no_confine: bool,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub async fn run(context: &Context, options: Options) -> Result<()> {
    // First, so that the kernel builds the namespaces while the server starts.
    let cell = (!options.no_confine).then(Cell::create).transpose()?.map(Arc::new);
    let (home, directory) = (context.home()?, std::env::current_dir().context("cannot find the working directory")?);
    let client = Client::with_server(&home)?;
    let mut grant = Grant::obtain(&client, &home, &options.requests).await?;
    let relays = match &cell {
        Some(cell) => Some(ports::open(cell, &mut grant, &options.forward, &options.publish)?),
        None => None,
    };

    let mut variables: Variables = std::env::vars_os().collect();
    let withheld = Withheld::take(&mut variables, &grant.withhold, &options.keep_env);
    let is_kept = |name: &str| options.keep_env.iter().any(|kept| kept == name) && std::env::var_os(name).is_some();
    variables
        .extend(grant.variables().filter(|(name, _)| !is_kept(name)).map(|(name, value)| (name.into(), value.into())));
    let agent = grant.has_ssh_keys().then(|| ssh::Agent::start(&grant)).transpose()?;
    variables.extend(agent.as_ref().map(|agent| ("SSH_AUTH_SOCK".into(), agent.socket().into())));
    if cell.is_some() {
        // The working directory is a mount of its own, where git would stop looking for its repository.
        variables.insert("GIT_DISCOVERY_ACROSS_FILESYSTEM".into(), "1".into());
    }
    let mut words = options.command.iter().cloned();
    let launch = Launch {
        program: words.next().unwrap_or_default(),
        arguments: words.collect(),
        variables: variables.clone().into_iter().collect(),
        directory: directory.clone().into(),
    };

    let (sender, reports) = mpsc::unbounded_channel();
    let report = move |report| drop(sender.send(report));
    let (ending, repositories) = match &cell {
        Some(cell) => {
            let (layout, repositories) =
                plan(&options, &home, &directory, (&grant, agent.as_ref()), (&withheld, &variables))?;
            let target = supervise::pass_on_signals(|| Target::Confined(Arc::downgrade(cell)))?;
            cell.start(layout, launch, report)?;
            (supervise::follow(reports, target).await, Some(repositories))
        }
        None => {
            let target = supervise::pass_on_signals(|| Target::Plain(start_unconfined(&launch, report)))?;
            (supervise::follow(reports, target).await, None)
        }
    };

    for note in repositories.iter().flat_map(Repositories::disarm) {
        eprintln!("keyward: {}", inert(&note));
    }
    summary::greet(&home, &grant.additions, &grant.shadowed, &grant.connectors);
    match grant.end(&client).await {
        Ok(refused) => summary::print(&refused),
        Err(error) => eprintln!("keyward: the server is gone: {error:#}"),
    }
    if let Some(mut relays) = relays {
        relays.shutdown().await;
    }
    client.leave(&home)?;
    drop((cell, agent));
    ending.imitate()
}

fn plan(
    options: &Options,
    home: &Home,
    directory: &Path,
    (grant, agent): (&Grant, Option<&ssh::Agent>),
    (withheld, variables): (&Withheld, &Variables),
) -> Result<(Layout, Repositories)> {
    let settings = Settings::load(home.root())?;
    let absolute = |path: &PathBuf| match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(below), Some(user_home)) => user_home.join(below),
        _ => directory.join(path),
    };
    // What the settings name need not exist for every project. What a flag names must.
    let both = |flags: &[PathBuf], set: &List<PathBuf, true>| {
        let flags = flags
            .iter()
            .map(absolute)
            .map(|path| path.metadata().with_context(|| format!("cannot find {}", path.display())).map(|_| path));
        let is_missing = |path: &&PathBuf| (path.is_absolute() || path.starts_with("~")) && !absolute(path).exists();
        set.iter()
            .filter(is_missing)
            .for_each(|path| eprintln!("keyward: [run] names {}, which does not exist", path.display()));
        flags.chain(set.iter().map(absolute).filter(|path| path.exists()).map(Ok)).collect::<Result<Vec<_>>>()
    };
    let program = options.command.first().map(|program| directory.join(program)).filter(|program| program.is_file());
    Layout::plan(Wishes {
        directory,
        write: both(&options.write, &settings.run.write)?,
        show: [
            both(&options.show, &settings.run.show)?,
            agent.iter().flat_map(|own| [own.socket(), own.known_hosts()]).collect(),
        ]
        .concat(),
        hide: [
            both(&options.hide, &settings.run.hide)?,
            settings.key_files().map(|file| home.root().join(file)).collect(),
        ]
        .concat(),
        home: home.root(),
        guard: settings.upstream.ca_files.iter().map(|file| home.root().join(file)).collect(),
        sources: &grant.source_paths,
        replace: ssh::config(agent)?,
        certs: &grant.certs,
        program,
        withheld,
        variables,
    })
}
