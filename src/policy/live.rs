//! The policy in force, and following the files as they are saved.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::edit::{Rewritten, explain};
use super::{Change, Policy};
use crate::config::{Problem, Size, SourceFile};
use crate::home::{PRIVATE, replace_if_unchanged, write_atomically};

const FOLDER: &str = "policies";
const JOURNAL: &str = "state/edit.json";
/// Files must look the same twice running, so that half of a save is never loaded.
const QUIET: Duration = Duration::from_millis(100);

const EDIT_ATTEMPTS: usize = 5;

pub enum EditError<E> {
    Refused(E),
    Invalid(String),
    Conflict(String),
    Unwritable(anyhow::Error),
}

pub struct Edited {
    files: Vec<SourceFile>,
    rewritten: Vec<Rewritten>,
    pub after: Arc<Policy>,
}

pub struct LivePolicy {
    home: PathBuf,
    limit: Size,
    current: ArcSwap<Policy>,
    /// Otherwise the documents are in a shared store, and it is told of each change.
    follows_files: bool,
    /// Those documents do not load here, as when a later release wrote them.
    lags_store: AtomicBool,
    attempt: Mutex<Attempt>,
}

/// The latest try at loading.
struct Attempt {
    listing: Listing,
    error: Option<Problem>,
}

/// Polling this sees a change however it is made: in place, by rename, or by moving a link.
type Listing = Result<Vec<Stamp>, String>;

#[derive(Clone, PartialEq)]
struct Stamp {
    name: String,
    size: u64,
    inode: u64,
    changed: (i64, i64),
}

impl LivePolicy {
    pub fn load(home: &Path, limit: Size) -> Result<Self, Problem> {
        let listing = list(home);
        let current = ArcSwap::from_pointee(Policy::compile(&read(home, &listing, limit)?)?);
        Ok(Self {
            home: home.into(),
            limit,
            current,
            follows_files: true,
            lags_store: false.into(),
            attempt: Mutex::new(Attempt { listing, error: None }),
        })
    }

    pub fn of_documents(files: &[SourceFile], limit: Size) -> Result<Self, Problem> {
        let (current, attempt) =
            (ArcSwap::from_pointee(Policy::compile(files)?), Attempt { listing: Ok(Vec::new()), error: None });
        Ok(Self {
            home: PathBuf::new(),
            limit,
            current,
            follows_files: false,
            lags_store: false.into(),
            attempt: Mutex::new(attempt),
        })
    }

    /// The home's files, whether or not they load.
    pub fn files(home: &Path, limit: Size) -> Result<Vec<SourceFile>, Problem> {
        read(home, &list(home), limit)
    }

    /// Puts a shared store's policy in force, or notes why it cannot be.
    pub fn replace(&self, compiled: Result<Arc<Policy>, Problem>) {
        let attempt = &mut *self.attempt.lock();
        self.settle(attempt, compiled);
        self.lags_store.store(attempt.error.is_some(), Relaxed);
    }

    /// Whether other nodes may be enforcing a policy that this one cannot.
    pub fn lags_store(&self) -> bool {
        self.lags_store.load(Relaxed)
    }

    pub fn current(&self) -> Guard<Arc<Policy>> {
        self.current.load()
    }

    /// Why the files on disk are not the policy in force.
    pub fn error(&self) -> Option<Problem> {
        self.attempt.lock().error.clone()
    }

    /// Blocks for ever, loading each change.
    pub fn follow(&self) -> ! {
        loop {
            std::thread::sleep(QUIET);
            self.catch_up();
        }
    }

    /// Whether the files have changed since the latest try at loading them.
    pub fn is_behind(&self) -> bool {
        self.follows_files && self.attempt.try_lock().is_none_or(|attempt| attempt.listing != list(&self.home))
    }

    /// Blocks while it loads a change, if there is one and it is complete.
    pub fn catch_up(&self) {
        if self.is_behind() {
            let listing = list(&self.home);
            std::thread::sleep(QUIET);
            self.reload(&listing);
        }
    }

    /// Writes the changes that `plan` makes of the policy, and puts them in force. Blocks. Gives the policy just
    /// before, and after.
    pub fn edit<E>(
        &self,
        plan: impl Fn(&Arc<Policy>) -> Result<Vec<Change>, E>,
    ) -> Result<(Arc<Policy>, Arc<Policy>), EditError<E>> {
        for _ in 0..EDIT_ATTEMPTS {
            self.catch_up();
            let (mut attempt, before) = (self.attempt.lock(), self.current.load_full());
            if attempt.error.is_some() {
                return Err(EditError::Conflict(
                    "The policy on disk does not load; mend that first. GET /status says why.".into(),
                ));
            }
            let changes = plan(&before).map_err(EditError::Refused)?;
            let Some(Edited { files, rewritten, after }) = self.edited(&before, &changes)? else {
                return Ok((before.clone(), before));
            };
            if attempt.listing == list(&self.home)
                && write_together(&self.home, &rewritten).map_err(EditError::Unwritable)?
            {
                // If the files differ from these by now, the next poll must see that.
                let listing = list(&self.home);
                let on_disk = read(&self.home, &listing, self.limit).unwrap_or_default();
                if on_disk.iter().map(|file| &file.text).eq(files.iter().map(|file| &file.text)) {
                    attempt.listing = listing;
                }
                self.current.store(after.clone());
                return Ok((before, after));
            }
        }
        Err(EditError::Conflict("The policy files keep changing; try again.".into()))
    }

    /// `None` if the changes change nothing. It writes nothing.
    pub fn edited<E>(&self, before: &Policy, changes: &[Change]) -> Result<Option<Edited>, EditError<E>> {
        let rewritten = before.rewrite(changes).map_err(|why| EditError::Invalid(format!("{why}.")))?;
        let (Some(Change::Table(section, id, _)), false) = (changes.first(), rewritten.is_empty()) else {
            return Ok(None);
        };
        let kept = before.documents().filter(|file| rewritten.iter().all(|new| new.name != file.name));
        let mut files: Vec<_> =
            kept.chain(rewritten.iter().map(|new| SourceFile::new(&new.name, &new.after))).collect();
        files.sort_by(|a, b| a.name.cmp(&b.name));
        if files.iter().map(|file| file.text.len()).sum::<usize>() > self.limit.0 {
            return Err(EditError::Invalid(format!("The policy would be over {} (`limits.policy`).", self.limit)));
        }
        let after = Policy::compile_after(Some(before), &files).map(Arc::new);
        let after = after.map_err(|problem| EditError::Invalid(explain(&problem, &files, (*section, id))))?;
        Ok(Some(Edited { files, rewritten, after }))
    }

    /// Completes an edit of several files that a crash cut short. The caller must have the home's lock.
    pub fn recover(home: &Path) -> anyhow::Result<()> {
        let Ok(journal) = fs::read(home.join(JOURNAL)) else { return Ok(()) };
        for Rewritten { name, before, after } in serde_json::from_slice::<Vec<_>>(&journal)? {
            replace_if_unchanged(&home.join(name), before.as_deref(), &after)?;
        }
        Ok(fs::remove_file(home.join(JOURNAL))?)
    }

    fn reload(&self, listing: &Listing) {
        // Failing to read, as when descriptors run out, is tried again. Failing to compile waits for the next save.
        let mut attempt = self.attempt.lock();
        if attempt.listing == *listing {
            return;
        }
        let files = read(&self.home, listing, self.limit);
        if list(&self.home) != *listing {
            return;
        }
        attempt.listing = if files.is_ok() { listing.clone() } else { Err(String::new()) };
        self.settle(
            &mut attempt,
            files.and_then(|files| Policy::compile_after(Some(&self.current()), &files).map(Arc::new)),
        );
    }

    fn settle(&self, attempt: &mut Attempt, compiled: Result<Arc<Policy>, Problem>) {
        match compiled {
            Ok(policy) => {
                tracing::info!("policy {} is in force", policy.version);
                self.current.store(policy);
                attempt.error = None;
            }
            Err(problem) => {
                if attempt.error.as_ref().map(Problem::to_string) != Some(problem.to_string()) {
                    let outcome = match self.follows_files {
                        true => format!("{} stays in force", self.current().version),
                        false => "this node refuses requests".into(),
                    };
                    tracing::error!("the saved policy does not load, so {outcome}:\n{problem}");
                }
                attempt.error = Some(problem);
            }
        }
    }
}

/// All of the files or, if one has been edited meanwhile, none.
fn write_together(home: &Path, files: &[Rewritten]) -> anyhow::Result<bool> {
    let replace = |file: &Rewritten| replace_if_unchanged(&home.join(&file.name), file.before.as_deref(), &file.after);
    if let [file] = files {
        return replace(file);
    }
    write_atomically(&home.join(JOURNAL), &serde_json::to_vec(files)?, PRIVATE)?;
    let failure = files.iter().map(replace).enumerate().find(|(_, outcome)| !matches!(outcome, Ok(true)));
    for file in files.iter().take(failure.as_ref().map_or(0, |(written, _)| *written)) {
        replace_if_unchanged(&home.join(&file.name), Some(&file.after), file.before.as_deref().unwrap_or_default())?;
    }
    fs::remove_file(home.join(JOURNAL))?;
    failure.map_or(Ok(true), |(_, outcome)| outcome)
}

/// Whether a file of this name, from the home on, is read as policy.
pub fn is_document(name: &str) -> bool {
    let file = name.strip_prefix(FOLDER).and_then(|rest| rest.strip_prefix('/'));
    file.is_some_and(|file| {
        !file.starts_with('.') && !file.contains(['/', '\0']) && file.to_lowercase().ends_with(".toml")
    })
}

/// The `.toml` files in order of name, less hidden ones such as editors' lock files.
fn list(home: &Path) -> Listing {
    let mut stamps = Vec::new();
    for entry in fs::read_dir(home.join(FOLDER)).map_err(|error| error.to_string())? {
        let path = entry.map_err(|error| error.to_string())?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if !is_document(&format!("{FOLDER}/{name}")) {
            continue;
        }
        let file = fs::metadata(&path).map_err(|error| format!("{name}: {error}"))?;
        if !file.is_file() {
            return Err(format!("{name} is not a regular file"));
        }
        let changed = (file.ctime(), file.ctime_nsec());
        stamps.push(Stamp { name: format!("{FOLDER}/{name}"), size: file.len(), inode: file.ino(), changed });
    }
    stamps.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(stamps)
}

fn read(home: &Path, listing: &Listing, limit: Size) -> Result<Vec<SourceFile>, Problem> {
    let stamps = listing.as_ref().map_err(|error| Problem::in_file(FOLDER, error))?;
    if stamps.iter().map(|stamp| stamp.size).sum::<u64>() > limit.0 as u64 {
        return Err(Problem::in_file(FOLDER, format!("the files hold more than {limit} (`limits.policy`)")));
    }
    stamps.iter().map(|stamp| SourceFile::read(home, &stamp.name)).collect()
}
