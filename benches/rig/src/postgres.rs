//! Debian's PostgreSQL with its default settings, in the scratch folder and on a loopback port.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Signal, geteuid};

use crate::process::{Process, free_port, succeed};
use crate::server::random_text;
use crate::stage::LOAD_CORE;

pub struct Postgres {
    process: Process,
    programs: PathBuf,
    url: String,
}

impl Postgres {
    pub fn start(folder: &Path) -> Result<Self> {
        let installed = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let versions = installed.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
        let programs = versions
            .map(|version| (version, format!("/usr/lib/postgresql/{version}/bin")))
            .filter(|(_, programs)| Path::new(programs).join("initdb").exists())
            .max()
            .context("PostgreSQL is not installed")?
            .1;
        // PostgreSQL refuses to run as root, and a change of user clears the signal that ends it with the benchmark.
        let mut user = vec!["setpriv", "--pdeathsig", "INT"];
        if geteuid().is_root() {
            user.extend(["--reuid", "postgres", "--regid", "postgres", "--init-groups"]);
        }

        let (port, password, data) = (free_port()?, random_text(24), format!("{}/postgres", folder.display()));
        let password_file = folder.join("postgres.password");
        fs::write(&password_file, &password)?;
        let mut initdb = Command::new(user[0]);
        initdb.args(&user[1..]).arg(format!("{programs}/initdb")).current_dir(folder);
        initdb.args(["-D", &data, "-U", "keyward", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"]);
        succeed(initdb.arg("--pwfile").arg(&password_file))?;
        fs::remove_file(password_file)?;

        let serve =
            [&format!("{programs}/postgres"), "-D", &data, "-h", "127.0.0.1", "-k", "", "-p", &port.to_string()];
        let process = Process::start(LOAD_CORE, &[&user[..], &serve].concat(), port, folder)?;
        Ok(Self { process, programs: programs.into(), url: format!("postgres://keyward:{password}@127.0.0.1:{port}") })
    }

    /// Makes an empty database, and returns its URL.
    pub fn database(&self, name: &str) -> Result<String> {
        let (mut createdb, started) = (Command::new(self.programs.join("createdb")), Instant::now());
        createdb.args(["--maintenance-db", &format!("{}/postgres", self.url), name]);
        // It listens a moment before it takes connections.
        while let Err(error) = succeed(&mut createdb) {
            if started.elapsed() > Duration::from_secs(10) {
                return Err(error);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(format!("{}/{name}?sslmode=disable", self.url))
    }

    pub fn cpu_seconds(&self) -> f64 {
        self.process.cpu_seconds() + self.process.reaped_cpu_seconds()
    }
}

impl Drop for Postgres {
    /// Killed, it would leave its shared memory behind.
    fn drop(&mut self) {
        self.process.stop(Signal::QUIT);
    }
}
