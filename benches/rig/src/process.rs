//! The programs that the benchmark starts, and what they use.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// It and its children end when it is dropped.
pub struct Process {
    child: Child,
    port: u16,
    log: PathBuf,
}

impl Process {
    /// Starts `words` on `cores`, and waits until it listens on `port`.
    pub fn start(cores: &str, words: &[&str], port: u16, folder: &Path) -> Result<Self> {
        let log = folder.join(format!("{port}.out"));
        let output = File::create(&log)?;
        let mut command = Command::new("taskset");
        // The signal ends it even if the benchmark itself is killed.
        command.args(["-c", cores, "setpriv", "--pdeathsig", "TERM"]).args(words).process_group(0);
        let child = command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn()?;
        let mut process = Self { child, port, log };
        let started = Instant::now();
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            if process.child.try_wait()?.is_some() || started.elapsed() > Duration::from_secs(30) {
                bail!("{words:?} did not start:\n{}", process.last_words());
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(process)
    }

    pub fn last_words(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines = Vec::from_iter(log.lines());
        lines[lines.len().saturating_sub(20)..].join("\n")
    }

    fn tree(&self) -> Vec<u32> {
        let (mut tree, mut next) = (vec![self.child.id()], 0);
        while let Some(pid) = tree.get(next) {
            let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
            tree.extend(children.split_whitespace().filter_map(|child| child.parse::<u32>().ok()));
            next += 1;
        }
        tree
    }

    /// User and system time of every thread in the tree.
    pub fn cpu_seconds(&self) -> f64 {
        let threads =
            self.tree().into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task"))).flatten().flatten();
        let nanoseconds = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
        };
        threads.filter_map(nanoseconds).sum::<f64>() / 1e9
    }

    /// User and system time of the children that have ended.
    pub fn reaped_cpu_seconds(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id())).unwrap_or_default();
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: f64 = fields.skip(13).take(2).filter_map(|field| field.parse::<f64>().ok()).sum();
        ticks / rustix::param::clock_ticks_per_second() as f64
    }

    pub fn descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.child.id()))?.count())
    }

    /// Gives it five seconds to end by itself, for a program that must clean up.
    pub fn stop(&mut self, signal: Signal) {
        let (_, started) = (kill_process(Pid::from_child(&self.child), signal), Instant::now());
        while matches!(self.child.try_wait(), Ok(None)) && started.elapsed() < Duration::from_secs(5) {
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn resident_kib(&self) -> f64 {
        self.status_kib("VmRSS:")
    }

    pub fn peak_kib(&self) -> f64 {
        self.status_kib("VmHWM:")
    }

    fn status_kib(&self, field: &str) -> f64 {
        let kib = |pid| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?.parse::<f64>().ok()
        };
        self.tree().into_iter().filter_map(kib).sum()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
        // Squid, when killed, leaves these behind.
        let segments = fs::read_dir("/dev/shm").into_iter().flatten().flatten();
        let own =
            segments.filter(|file| file.file_name().to_string_lossy().starts_with(&format!("bench{}-", self.port)));
        own.for_each(|file| drop(fs::remove_file(file.path())));
    }
}

/// Runs a command to its end, and fails with what it said unless it succeeds.
pub fn succeed(command: &mut Command) -> Result<()> {
    let output = command.stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "{:?} failed: {}", command.get_program(), String::from_utf8_lossy(&output.stderr));
    Ok(())
}

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}
