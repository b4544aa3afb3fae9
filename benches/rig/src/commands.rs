//! Whole commands by the clock: without the proxy, with `keyward env`'s variables, and inside `keyward run`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::peers::{Kind, policy};
use crate::process::{Process, free_port};
use crate::report::median;
use crate::stage::{SECRET, nginx, text, write_certificates};

pub const IDS: [&str; 5] = ["run", "clone", "npm", "load", "history"];

const CORES: &str = "0,1";
const FILES: usize = 2000;
const FILE_BYTES: usize = 100_000;
const RECORDS: usize = 1_000_000;
const PACKAGES: usize = 300;
const TIMES: &str = "| | ms |\n| --- | ---: |\n";
const REGISTRY: &str = "registry.npmjs.org";

const POLICY: &str = r#"
[connections.github]
connector = "github"
secret = "GITHUB_TOKEN"

[connections.npm]
connector = "npm"
secret = "NPM_TOKEN"
"#;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Direct,
    Variables,
    Run,
    RunAlone,
}

impl Way {
    fn name(self) -> &'static str {
        match self {
            Self::Direct => "Direct",
            Self::Variables => "With `keyward env`'s variables",
            Self::Run => "In `keyward run`, with a server running",
            Self::RunAlone => "In `keyward run`, with no server",
        }
    }
}

/// Runs the workloads with these ids, and prints a table for each.
pub fn run(ids: &[&str], keyward: &Path, rounds: usize) -> Result<()> {
    // The commands inherit this: they get both cores, as they would in use.
    output(Command::new("taskset").args(["-c", "-p", CORES, &std::process::id().to_string()]))?;
    let bench = Bench::new(keyward)?;
    let ways = [Way::Direct, Way::Variables, Way::Run];
    for &id in ids {
        let table = match id {
            "run" => compare("`true`", [Way::Direct, Way::Run, Way::RunAlone], rounds * 10, |way| bench.nothing(way)),
            "load" => bench.load(rounds),
            "history" => bench.history(rounds),
            "clone" => {
                bench.write_repository()?;
                compare("`git clone` of 200 MB", ways, rounds, |way| bench.git_clone(way))
            }
            _ => {
                bench.write_registry()?;
                compare("`npm install` of 300 packages", ways, rounds, |way| bench.npm_install(way))
            }
        };
        println!("{}", table.context(id.to_owned())?);
    }
    Ok(())
}

/// Each round starts with another way, and the first round only warms up. `turn` answers in milliseconds.
fn compare(title: &str, ways: [Way; 3], rounds: usize, turn: impl Fn(Way) -> Result<f64>) -> Result<String> {
    let mut times = ways.map(|_| Vec::new());
    for round in 0..=rounds {
        for place in (0..ways.len()).map(|step| (round + step) % ways.len()) {
            let time = turn(ways[place]).context(ways[place].name())?;
            times[place].extend((round > 0).then_some(time));
        }
    }
    let spread = |values: Vec<f64>, digits: usize| {
        let (least, most) = values.iter().fold((f64::MAX, f64::MIN), |(a, b), value| (value.min(a), value.max(b)));
        format!("{:.digits$} ({least:.digits$}–{most:.digits$})", median(values.into_iter()))
    };
    let mut table = format!(
        "### {title}\n\n| | ms (range) | ms more than direct | This ÷ direct (range) |\n| --- | ---: | ---: | ---: |\n"
    );
    for (way, own) in ways.iter().zip(&times) {
        let pairs = || own.iter().zip(&times[0]);
        let (more, ratio) = match way {
            Way::Direct => Default::default(),
            _ => (
                format!("{:.1}", median(pairs().map(|(own, direct)| own - direct))),
                spread(pairs().map(|(own, direct)| own / direct).collect(), 2),
            ),
        };
        table += &format!("| {} | {} | {more} | {ratio} |\n", way.name(), spread(own.clone(), 1));
    }
    Ok(table)
}

/// An origin that is both a forge and a registry and wants the credential, and a Keyward that has it.
struct Bench {
    keyward: PathBuf,
    /// The origin's own address.
    origin: String,
    variables: HashMap<String, String>,
    _servers: Vec<Process>,
    folder: TempDir,
}

impl Bench {
    fn new(keyward: &Path) -> Result<Self> {
        let (folder, keyward) = (TempDir::new()?, keyward.canonicalize().context("the binary to measure")?);
        let (path, root) = (folder.path(), folder.path().display());
        let (port, cgi, proxy) = (free_port()?, free_port()?, free_port()?);
        write_certificates(path, &["127.0.0.1", "github.com", REGISTRY])?;
        fs::create_dir(path.join("user"))?;
        let (git, basic) = (output(Command::new("git").arg("--exec-path"))?, basic());
        let server = format!(
            "server {{
               listen 127.0.0.1:{port} ssl http2; access_log off;
               location /acme/ {{
                 if ($http_authorization != '{basic}') {{ return 401; }}
                 fastcgi_pass 127.0.0.1:{cgi}; fastcgi_buffering off; fastcgi_buffer_size 64k; fastcgi_buffers 4 64k;
                 fastcgi_param SCRIPT_FILENAME {git}/git-http-backend;
                 fastcgi_param GIT_PROJECT_ROOT {root}/forge; fastcgi_param GIT_HTTP_EXPORT_ALL 1;
                 fastcgi_param REQUEST_METHOD $request_method; fastcgi_param PATH_INFO $uri;
                 fastcgi_param QUERY_STRING $query_string;
                 fastcgi_param CONTENT_TYPE $content_type; fastcgi_param CONTENT_LENGTH $content_length;
               }}
               location / {{
                 if ($http_authorization != 'Bearer {SECRET}') {{ return 401; }}
                 types {{ application/octet-stream tgz; }} default_type application/json;
                 root {root}/registry; try_files /$host$uri $uri =404;
               }}
             }}"
        );
        let _servers = vec![
            Process::start(CORES, &["fcgiwrap", "-s", &format!("tcp:127.0.0.1:{cgi}")], cgi, path)?,
            nginx(path, CORES, port, &server)?,
        ];
        let origin = format!("127.0.0.1:{port}");
        let mut bench = Self { keyward, origin, variables: HashMap::new(), _servers, folder };

        bench.write_home("alone", free_port()?)?;
        bench.write_home("served", proxy)?;
        let (binary, home) = (bench.keyward.to_string_lossy(), bench.path("served"));
        let serve = ["env", "-i", &binary, "--home", &home.to_string_lossy(), "serve"];
        bench._servers.push(Process::start(CORES, &serve, proxy, bench.folder.path())?);
        wait_until("the server's start", || home.join("state/server.json").exists())?;
        bench.variables = serde_json::from_str(&output(bench.keyward("served").args(["env", "--format", "json"]))?)?;
        Ok(bench)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Without the caller's proxy, registry or git settings.
    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", self.path("user")).env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_TERMINAL_PROMPT", "0");
        command
    }

    fn keyward(&self, home: &str) -> Command {
        let mut command = self.command(&self.keyward);
        command.arg("--home").arg(self.path(home));
        command
    }

    fn write_home(&self, name: &str, proxy: u16) -> Result<()> {
        let (home, origin, admin) = (self.path(name), &self.origin, free_port()?);
        fs::create_dir_all(home.join("policies"))?;
        fs::write(home.join("policies/main.toml"), POLICY)?;
        let settings = format!(
            "proxy.listen = '127.0.0.1:{proxy}'
             admin.listen = '127.0.0.1:{admin}'
             upstream.ca_files = ['../ca.pem']
             upstream.resolve = {{ 'github.com:443' = '{origin}', '{REGISTRY}:443' = '{origin}' }}"
        );
        fs::write(home.join("keyward.toml"), settings)?;
        fs::write(self.path("secret"), SECRET)?;
        for secret in ["GITHUB_TOKEN", "NPM_TOKEN"] {
            output(self.keyward(name).args(["secret", "set", secret]).stdin(File::open(self.path("secret"))?))?;
        }
        Ok(())
    }

    /// One commit of files that do not compress, in one pack, so that the origin has little to do.
    fn write_repository(&self) -> Result<()> {
        let (repository, import) = (self.path("forge/acme/app.git"), self.path("import"));
        let (mut stream, mut random) = (BufWriter::new(File::create(&import)?), fastrand::Rng::with_seed(3));
        stream.write_all(b"commit refs/heads/main\ncommitter Bench <bench@bench.test> 0 +0000\ndata 0\n")?;
        let mut content = vec![0; FILE_BYTES];
        for file in 0..FILES {
            random.fill(&mut content);
            write!(stream, "M 100644 inline files/{file}\ndata {FILE_BYTES}\n")?;
            stream.write_all(&content)?;
        }
        stream.flush()?;
        output(self.command("git").args(["init", "--bare", "--initial-branch=main"]).arg(&repository))?;
        let arguments = ["-c", "pack.compression=0", "fast-import", "--quiet", "--depth=0"];
        output(self.command("git").current_dir(&repository).args(arguments).stdin(File::open(&import)?))?;
        Ok(fs::remove_file(import)?)
    }

    /// A tree in which each package needs three more. Each host has its own listings, which name its own tarballs.
    fn write_registry(&self) -> Result<()> {
        let (source, registry) = (self.path("package"), self.path("registry"));
        fs::create_dir(&source)?;
        let content = text(10 * 8192);
        for (file, part) in content.as_bytes().chunks(8192).enumerate() {
            fs::write(source.join(format!("data-{file}.jsonl")), part)?;
        }
        for number in 0..PACKAGES {
            let name = format!("bench-{number}");
            let needed = (3 * number + 1..=3 * number + 3).filter(|&other| other < PACKAGES);
            let dependencies: Map<_, _> = needed.map(|other| (format!("bench-{other}"), "^1.0.0".into())).collect();
            let mut manifest = json!({"name": name, "version": "1.0.0", "dependencies": dependencies});
            fs::write(source.join("package.json"), manifest.to_string())?;

            let tarball = format!("{name}/-/{name}-1.0.0.tgz");
            fs::create_dir_all(registry.join(&name).join("-"))?;
            output(
                Command::new("tar").current_dir(self.path("")).arg("-czf").arg(registry.join(&tarball)).arg("package"),
            )?;
            let hex = output(Command::new("sha512sum").arg(registry.join(&tarball)))?;
            let digest: Result<Vec<_>, _> = (0..64).map(|at| u8::from_str_radix(&hex[2 * at..][..2], 16)).collect();
            let integrity = format!("sha512-{}", BASE64_STANDARD.encode(digest?));
            for (host, authority) in [(REGISTRY, REGISTRY), ("127.0.0.1", &self.origin)] {
                manifest["dist"] = json!({"tarball": format!("https://{authority}/{tarball}"), "integrity": integrity});
                let listing = json!({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}});
                fs::create_dir_all(registry.join(host))?;
                fs::write(registry.join(host).join(&name), listing.to_string())?;
            }
        }
        Ok(())
    }

    /// An empty working directory, with nothing left for the disk to do from the turn before.
    fn workdir(&self) -> Result<PathBuf> {
        let work = self.path("work");
        if work.exists() {
            fs::remove_dir_all(&work)?;
        }
        fs::create_dir(&work)?;
        output(Command::new("sync").arg("--file-system").arg(&work))?;
        Ok(work)
    }

    /// Milliseconds from the command's start to its exit.
    fn time(&self, way: Way, work: &Path, words: &[&str]) -> Result<f64> {
        let mut command = match way {
            Way::Direct | Way::Variables => self.command(words[0]),
            Way::Run => self.keyward("served"),
            Way::RunAlone => self.keyward("alone"),
        };
        match way {
            // git reads as many roots as it does behind the proxy.
            Way::Direct => command
                .env("GIT_SSL_CAINFO", self.path("served/certs/bundle.pem"))
                .env("NODE_EXTRA_CA_CERTS", self.path("ca.pem")),
            Way::Variables => command.envs(&self.variables),
            Way::Run | Way::RunAlone => command.args(["run", "--", words[0]]),
        };
        let log = File::create(self.path("command.out"))?;
        command.args(&words[1..]).current_dir(work).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let started = Instant::now();
        let status = command.status().context(words[0].to_owned())?;
        let time = started.elapsed();
        ensure!(status.success(), "{words:?} failed:\n{}", fs::read_to_string(self.path("command.out"))?);
        Ok(time.as_secs_f64() * 1e3)
    }

    fn nothing(&self, way: Way) -> Result<f64> {
        let time = self.time(way, &self.workdir()?, &["true"])?;
        // A server that outlived its command would spare the next one from starting its own.
        let lock = File::open(self.path("alone/state/lock"))?;
        wait_until("the temporary server's end", || lock.try_lock().is_ok())?;
        Ok(time)
    }

    /// Times the commands that read every audit record.
    fn history(&self, rounds: usize) -> Result<String> {
        self.write_home("history", free_port()?)?;
        write_records(&self.path("history/state/audit.jsonl"))?;
        let learn = self.row("history", &["learn"], "/repos/acme/app96/milestones/*", rounds)?;
        let replay = self.row("history", &["check", "--replay"], &format!("Of {RECORDS} recorded"), rounds)?;
        Ok(format!("### A million audit records\n\n{TIMES}{learn}{replay}"))
    }

    fn load(&self, rounds: usize) -> Result<String> {
        self.write_home("large", free_port()?)?;
        fs::write(self.path("large/policies/main.toml"), policy("'localhost'", Kind::LargePolicy))?;
        Ok(format!(
            "### Loading a large organisation\n\n{TIMES}{}",
            self.row("large", &["check"], "The policy loads", rounds)?
        ))
    }

    /// The median time of one of Keyward's commands.
    fn row(&self, home: &str, words: &[&str], expected: &str, rounds: usize) -> Result<String> {
        let turn = |_| {
            let started = Instant::now();
            ensure!(output(self.keyward(home).args(words))?.contains(expected), "{words:?} lacks {expected}");
            Ok(started.elapsed().as_secs_f64() * 1e3)
        };
        let times = (0..rounds).map(turn).collect::<Result<Vec<_>>>()?;
        Ok(format!("| `keyward {}` | {:.0} |\n", words.join(" "), median(times.into_iter())))
    }

    fn git_clone(&self, way: Way) -> Result<f64> {
        let (work, header) = (self.workdir()?, format!("http.extraHeader=Authorization: {}", basic()));
        let (host, login) = match way {
            Way::Direct => (self.origin.as_str(), &["-c", &header][..]),
            _ => ("github.com", &[][..]),
        };
        let url = format!("https://{host}/acme/app.git");
        let time = self.time(way, &work, &[&["git"], login, &["clone", "--quiet", &url]].concat())?;
        ensure!(fs::read_dir(work.join("app/files"))?.count() == FILES, "the clone lacks files");
        Ok(time)
    }

    fn npm_install(&self, way: Way) -> Result<f64> {
        let (work, host) = (self.workdir()?, if way == Way::Direct { &self.origin } else { REGISTRY });
        fs::write(work.join("package.json"), json!({"dependencies": {"bench-0": "^1.0.0"}}).to_string())?;
        let (registry, login) = (format!("--registry=https://{host}/"), format!("--//{host}/:_authToken={SECRET}"));
        let mut words = vec!["npm", "install", &registry, "--cache=cache", "--globalconfig=none", "--fetch-retries=0"];
        words.extend(["--no-audit", "--no-fund", "--no-update-notifier"]);
        words.extend((way == Way::Direct).then_some(login.as_str()));
        let time = self.time(way, &work, &words)?;
        let installed: Value = serde_json::from_slice(&fs::read(work.join("node_modules/.package-lock.json"))?)?;
        ensure!(installed["packages"].as_object().map(Map::len) == Some(PACKAGES), "packages are missing");
        Ok(time)
    }
}

/// Each has a path of its own, and a tenth were asked about.
pub fn write_records(file: &Path) -> Result<()> {
    let mut log = BufWriter::new(File::options().create(true).append(true).open(file)?);
    for number in 0..RECORDS {
        let (method, decision, rule) =
            if number % 10 == 0 { ("PATCH", "ask", "default") } else { ("GET", "allow", "read") };
        let (id, path) = ("0123456789abcdef", format!("/repos/acme/app{}/milestones/{number}", number % 97));
        let record = json!({
            "time": number, "requestId": format!("{number:024x}"), "agent": "default", "leaseId": id,
            "conversationId": null, "labels": {}, "client": "127.0.0.1:40000", "method": method,
            "host": "api.github.com", "port": 443, "path": path, "operation": null, "leaseHasTerms": false,
            "policyVersion": id, "secretVersion": 1, "decision": decision, "subject": "github", "rule": rule,
            "error": null, "approvedBy": null, "status": 200, "bytesUp": 0, "bytesDown": 1024, "scrubbed": 0,
            "durationMs": 80,
        });
        writeln!(log, "{record}")?;
    }
    Ok(log.flush()?)
}

/// The credential as the `github` connector sends it to git's routes.
fn basic() -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{SECRET}")))
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("{:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
}

fn wait_until(what: &str, has_happened: impl Fn() -> bool) -> Result<()> {
    let started = Instant::now();
    while !has_happened() {
        ensure!(started.elapsed() < Duration::from_secs(30), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
