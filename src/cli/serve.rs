//! `keyward serve`.

use std::io::IsTerminal;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use clap::Args;
use futures_util::future::{OptionFuture, join};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Context, print};
use crate::admin;
use crate::app::App;
use crate::approval::webhook::Courier;
use crate::audit::{Audit, Shipper};
use crate::clock::within;
use crate::crypto::new_token;
use crate::home::{Running, Visit};
use crate::net::{Acceptor, tls};
use crate::pass::LINK_LIFE;
use crate::proxy::Proxy;
use crate::settings::{AuditOutput, Settings, reachable};

const LAST_REFRESH: Duration = Duration::from_secs(70);
const LAST_WRITES: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Options {
    /// For `keyward run`: listen on free ports, and end once no command needs the server.
    #[arg(long, hide = true)]
    temporary: bool,
}

pub async fn run(context: &Context, Options { temporary }: Options) -> Result<()> {
    let (home, program) = (context.home()?, std::env::current_exe()?);
    let lock = match home.claim()? {
        Ok(lock) => lock,
        Err(_) if temporary => return Ok(()),
        Err(running) => {
            let cause =
                if running.is_temporary { "; `keyward run` started it, and it ends with its commands" } else { "" };
            bail!("a server (process {}) already runs on {}{cause}", running.pid, home.root().display())
        }
    };
    let mut settings = Settings::load(home.root())?;
    protect_process();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let any_port = (Ipv4Addr::LOCALHOST, 0).into();
    if temporary {
        // Out of reach of the terminal's signals, which are the command's.
        rustix::process::setsid()?;
        (settings.proxy.tls, settings.admin.tls, settings.audit.output) = (None, None, AuditOutput::File);
        (settings.proxy.listeners, settings.admin.advertise) = (Vec::new(), None);
    }

    let main = Acceptor::bind(if temporary { any_port } else { settings.proxy.listen.0 })?;
    let fixed = settings.proxy.listeners.iter().map(|listener| Acceptor::bind(listener.listen.0));
    let fixed = fixed.collect::<Result<Vec<_>>>()?;
    let admin = Acceptor::bind(if temporary { any_port } else { settings.admin.listen.0 })?;
    let admin_tls = settings
        .admin
        .tls
        .as_ref()
        .map(|files| tls::listener_config(home.root(), files))
        .transpose()
        .context("[admin] tls")?;
    // The command line cannot know which name the owner's certificate has, so it gets doors of its own.
    let local = admin_tls.as_ref().map(|_| Acceptor::bind(any_port)).transpose()?;
    let local_proxy = settings.proxy.tls.as_ref().map(|_| Acceptor::bind(any_port)).transpose()?;
    let running = Running {
        pid: std::process::id(),
        proxy: main.local_addr()?,
        admin: admin.local_addr()?,
        listeners: fixed.iter().map(TcpListener::local_addr).collect::<Result<_, _>>()?,
        local: reachable(local.as_ref().unwrap_or(&admin).local_addr()?),
        token: new_token("kwa"),
        local_proxy: reachable(local_proxy.as_ref().unwrap_or(&main).local_addr()?),
        is_temporary: temporary,
    };
    settings.admin.listen.0 = running.admin;
    if !temporary {
        settings.proxy.listen.0 = running.proxy;
    }

    let roots = tls::trusted_roots(home.root(), &settings.upstream)?;
    let own = [&[running.proxy, running.admin, running.local, running.local_proxy][..], &running.listeners].concat();
    let dialer = Arc::new(settings.dialer(&roots, own)?);
    let app = App::open(home, lock, settings, Some(dialer.clone()), temporary).await?;
    app.settings.check(app.home.root(), &app.policy.current())?;
    app.publish_bundle(&roots)?;
    let shipper = app.store.is_shared().then(|| Shipper::new(&app.home, app.store.clone()));
    let audit = Audit::open(&app.home, app.settings.audit, shipper.is_some(), app.usage.clone(), app.tally.clone())?;
    let audit = Arc::new(audit);
    app.tokens.admit_owner(&admin::owner_token(&app.home)?);
    app.tokens.admit_owner(&running.token);
    let router = admin::router(app.clone());
    if let Some(webhook) = app.settings.approvals.webhook.clone() {
        tokio::spawn(
            Courier { webhook, approvals: app.approvals.clone(), vault: app.vault.clone(), dialer: dialer.clone() }
                .run(),
        );
    }

    let mut proxy = Proxy::start(&app, &audit, dialer, router.clone(), (main, local_proxy), fixed)?;
    let (mut admins, router) = (JoinSet::new(), router.merge(admin::console::router(app.clone())));
    for (socket, tls) in [(admin, admin_tls)].into_iter().chain(local.map(|socket| (socket, None))) {
        admins.spawn(admin::serve(socket, tls, router.clone(), app.settings.limits));
    }
    let (writer, follower) = (audit.clone(), app.clone());
    thread::Builder::new().name("audit".into()).spawn(move || writer.write_continually())?;
    if !app.store.is_shared() {
        thread::Builder::new().name("policy".into()).spawn(move || follower.policy.follow())?;
    }
    let _announced = app.home.announce(&running)?;
    let (deserted, is_deserted) = oneshot::channel();
    if temporary {
        let visit = Visit::begin(&app.home)?;
        thread::spawn(move || deserted.send((visit.outlast_others(), visit)));
        print("ready\n")?;
    } else {
        greet(&app, &running).await?;
    }

    let serving = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => return Ok(()),
            // The lock is kept to the very end, so that a command which comes now waits and starts another server.
            Ok((outlasted, visit)) = is_deserted => return Ok(outlasted.map(|()| std::mem::forget(visit))?),
            () = app.out_of_step.notified() => bail!(OutOfStep),
            error = proxy.failure() => return Err(error),
            died = admins.join_next() => bail!("the admin listener died: {died:?}"),
        }
        if !temporary {
            tracing::info!("stopping once the requests under way have ended, or in {}", app.settings.proxy.drain);
            app.begin_draining();
            tokio::select! {
                _ = timeout(app.settings.proxy.drain.0, proxy.drain()) => {}
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        }
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = serving => outcome,
        _ = join(app.keep_tidy(), OptionFuture::from(shipper.as_ref().map(Shipper::run))) => Ok(()),
    };
    proxy.stop();
    audit.flush();
    save_what_is_left(&app, shipper).await;
    match outcome {
        Err(error) if error.is::<OutOfStep>() => {
            tracing::error!("{error}");
            Err(Command::new(program).args(std::env::args_os().skip(1)).exec().into())
        }
        outcome => outcome,
    }
}

#[derive(Debug, thiserror::Error)]
#[error("this node cannot follow the store any more, so it starts afresh")]
struct OutOfStep;

async fn save_what_is_left(app: &App, shipper: Option<Shipper>) {
    let shipped = async { OptionFuture::from(shipper.as_ref().map(Shipper::ship_all)).await.unwrap_or(Ok(())) };
    let outcomes = tokio::join!(
        // The answer to a refresh may hold the only copy of the next refresh token.
        within(LAST_REFRESH, app.vault.grants.settle(true)),
        within(LAST_WRITES, app.suspensions.settle()),
        within(LAST_WRITES, app.save_figures()),
        within(LAST_WRITES, shipped),
    );
    for error in <[_; 4]>::from(outcomes).into_iter().filter_map(Result::err) {
        tracing::warn!("the store did not take the last writes: {error:#}");
    }
}

/// Takes all the descriptors that it may, and keeps its memory, which holds every secret, out of core dumps.
pub fn protect_process() {
    let most = getrlimit(Resource::Nofile).maximum;
    // macOS reports no maximum, yet refuses more than this.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most.or(Some(10_240)), maximum: most });
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
}

async fn greet(app: &App, running: &Running) -> Result<()> {
    // Whoever reads the link can sign in as an owner, so it stays out of logs that are known to be collected.
    let is_collected = app.settings.audit.output == AuditOutput::Stdout
        || (std::env::var_os("JOURNAL_STREAM").is_some() && !std::io::stdout().is_terminal());
    let console = match is_collected {
        true => "`keyward console` prints a link to the console.".into(),
        false => format!(
            "Open the console within {LINK_LIFE}, or get another link with `keyward console`:\n  {}",
            admin::console::owners_link(app).await?
        ),
    };
    let home = app.home.root().display();
    let rules = match app.store.is_shared() {
        true => format!("keyward policy push        puts the rules in {home}/policies/ in force on all nodes"),
        false => format!("keyward check              checks the rules that you write in {home}/policies/main.toml"),
    };
    let token =
        if std::env::var_os(admin::OWNER_VARIABLE).is_some() { admin::OWNER_VARIABLE } else { "state/owner.token" };
    let greeting = format!(
        "Keyward is serving {home}\n  proxy  {}\n  admin  {}  (its token is in {token})\n\n\
         {console}\n\n\
         Next, in another terminal:\n  \
         keyward secret set NAME    stores a key\n  \
         {rules}\n  \
         eval \"$(keyward env)\"      puts that shell behind the proxy\n",
        running.proxy, running.admin
    );
    match app.settings.audit.output {
        AuditOutput::File => print(&greeting)?,
        AuditOutput::Stdout => tracing::info!("{greeting}"),
    }
    Ok(())
}
