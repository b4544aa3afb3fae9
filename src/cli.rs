//! The command line. Nearly all of it is a client of the admin API.

mod access;
mod approvals;
mod backup;
mod check;
mod client;
mod connectors;
mod console;
mod doctor;
mod env;
mod explain;
mod learn;
mod log;
mod login;
mod policy;
mod replay;
mod rotate;
mod run;
mod schema;
mod secret;
mod serve;
mod ssh;
mod suspend;
mod table;
mod token;
mod watch;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use serde_json::Value;
use tracing_subscriber::EnvFilter;

use crate::home::Home;
use crate::policy::Scope;
use crate::sandbox::confine;

/// Lets an AI agent use credentials that it never holds.
#[derive(Parser)]
#[command(name = "keyward", version)]
struct Arguments {
    /// Where settings, policies and state live [default: ~/.keyward]
    #[arg(long, global = true, env = "KEYWARD_HOME", value_name = "DIR")]
    home: Option<PathBuf>,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
    /// The form of the log on standard error
    #[arg(long, global = true, env = "KEYWARD_LOG_FORMAT", value_enum, default_value = "text")]
    log_format: LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command behind the proxy, confined, with or without a server
    Run(Box<run::Options>),
    /// Run the proxy and the admin API
    Serve(serve::Options),
    /// List the services that Keyward knows, or show the rules of one
    Connectors { name: Option<String> },
    /// Make a lease and print the variables that put a sandbox behind the proxy
    Env(env::Options),
    /// Store, list and remove secrets
    #[command(subcommand)]
    Secret(secret::Command),
    /// Sign a connection in with OAuth, and store the grant
    Login(login::Options),
    /// Show what a scope may use, and where each setting comes from
    Access {
        /// `instance`, `org:NAME`, `team:NAME` or `agent:NAME`
        scope: Scope,
    },
    /// Print a link that signs you in to the web console, once
    Console,
    /// List the requests that wait for an answer
    Approvals {
        /// Show each as it comes, and answer with one key
        #[arg(long)]
        watch: bool,
    },
    /// Let a waiting request through
    Approve(approvals::Approve),
    /// Refuse a waiting request
    Deny(approvals::Deny),
    /// Load the settings and the policy, and say what is wrong with them
    Check {
        /// Also say which recorded requests would now get another verdict
        #[arg(long)]
        replay: bool,
    },
    /// Say what would happen to a request, step by step, without sending it
    Explain(explain::Options),
    /// Print narrow rules for what was refused or asked about
    Learn {
        /// Only this agent's requests
        #[arg(long)]
        agent: Option<String>,
    },
    /// Show the audit log
    Log(log::Options),
    /// Print the JSON Schema of policy files, for editors
    Schema {
        /// That of keyward.toml
        #[arg(long)]
        settings: bool,
    },
    /// Find what is wrong inside a sandbox or on the host, and say how to mend it
    Doctor(doctor::Options),
    /// Stop an agent, a connection or a secret at once, open streams too
    Suspend(suspend::Target),
    /// Undo a suspension
    Resume(suspend::Target),
    /// Make, list and revoke tokens for the admin API
    #[command(subcommand)]
    Token(token::Command),
    /// Move policy out of and into a store on PostgreSQL
    #[command(subcommand)]
    Policy(policy::Command),
    /// Replace the master key
    #[command(subcommand)]
    Key(Rotate),
    /// Replace the certificate authority: one call publishes the next, and a second switches to it
    #[command(subcommand)]
    Ca(Rotate),
    /// Write the store, the policy and the settings to a file, also while a server runs
    Backup {
        /// A file that does not exist yet
        file: PathBuf,
    },
    /// Fill a new home or database from a backup
    Restore {
        /// What `keyward backup` wrote
        file: PathBuf,
    },
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// In a sandbox: serve the lease's SSH keys on a socket, for SSH_AUTH_SOCK
    SshAgent { socket: PathBuf },
    /// In a sandbox: reach a host through the proxy, as ssh's ProxyCommand
    SshProxy { host: String, port: u16 },
    /// The first process of a confined command
    #[command(hide = true)]
    ConfinedInit { control: i32, sockets: i32 },
}

#[derive(Subcommand)]
enum Rotate {
    /// Replace it with a new one (docs/operations.md has the steps)
    Rotate,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// What every command is given.
struct Context {
    home: Option<PathBuf>,
    json: bool,
}

impl Context {
    fn home(&self) -> Result<Home> {
        Home::open(self.home.clone())
    }

    /// Prints `answer` for programs, or `for_people`.
    fn print(&self, answer: &Value, for_people: impl FnOnce() -> String) -> Result<()> {
        print(&if self.json { format!("{answer}\n") } else { for_people() })
    }
}

/// A reader that has had enough, such as `head`, is no failure.
fn print(text: &str) -> Result<()> {
    let mut output = std::io::stdout();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn main() -> ExitCode {
    let Arguments { home, json, log_format, command } = Arguments::parse();
    let filter = EnvFilter::try_from_env("KEYWARD_LOG").unwrap_or_else(|_| "warn,keyward=info".into());
    // h2 logs the bytes of header fields, and sqlx the parameters of a URL that it does not know, secret or not.
    let filter = ["h2=warn", "sqlx=warn", "sqlx_postgres::options=off"]
        .iter()
        .filter_map(|rule| rule.parse().ok())
        .fold(filter, EnvFilter::add_directive);
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    match log_format {
        LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(command, &Context { home, json }))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            match log_format {
                LogFormat::Text => eprintln!("keyward: {error:#}"),
                LogFormat::Json => tracing::error!("{error:#}"),
            }
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command, context: &Context) -> Result<()> {
    match command {
        Command::Run(options) => run::run(context, *options).await,
        Command::ConfinedInit { control, sockets } => confine::init([control, sockets]),
        Command::Serve(options) => serve::run(context, options).await,
        Command::Connectors { name } => connectors::run(context, name),
        Command::Env(options) => env::run(context, options).await,
        Command::Secret(command) => secret::run(context, command).await,
        Command::Approvals { watch: false } => approvals::list(context).await,
        Command::Approvals { watch: true } => watch::run(context).await,
        Command::Suspend(target) => suspend::run(context, target, true).await,
        Command::Resume(target) => suspend::run(context, target, false).await,
        Command::Token(command) => token::run(context, command).await,
        Command::Approve(options) => approvals::approve(context, options).await,
        Command::Deny(options) => approvals::deny(context, options).await,
        Command::Doctor(options) => doctor::run(context, options).await,
        Command::Access { scope } => access::run(context, scope).await,
        Command::Check { replay } => check::run(context, replay).await,
        Command::Explain(options) => explain::run(context, options).await,
        Command::Learn { agent } => learn::run(context, agent),
        Command::Log(options) => log::run(context, options).await,
        Command::Login(options) => login::run(context, options).await,
        Command::SshAgent { socket } => ssh::agent(&socket).await,
        Command::SshProxy { host, port } => ssh::proxy(&host, port).await,
        Command::Console => console::run(context).await,
        Command::Policy(command) => policy::run(context, command).await,
        Command::Key(Rotate::Rotate) => rotate::key(context).await,
        Command::Ca(Rotate::Rotate) => rotate::authority(context).await,
        Command::Backup { file } => backup::backup(context, &file).await,
        Command::Restore { file } => backup::restore(context, &file).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "keyward", &mut script);
            print(&String::from_utf8(script)?)
        }
        Command::Schema { settings } => schema::run(settings),
    }
}
