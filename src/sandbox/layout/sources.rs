//! Keeping a command away from what secrets are read from, and from what Keyward runs to get them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Draft, Mount, TOO_WIDE, search_path};
use crate::policy::{Place, locate};
use crate::sandbox::Variables;
use crate::sandbox::files::way_to;

/// They hold too much else to be hidden for one file's sake.
const SHARED: [&str; 6] = ["/opt", "/var", "/var/lib", "/usr/lib", "/usr/libexec", "/usr/share"];

const SEARCH_PATHS: &str =
    "PATH PYTHONPATH PYTHONHOME NODE_PATH RUBYLIB GEM_PATH PERL5LIB CLASSPATH LD_LIBRARY_PATH LD_PRELOAD BASH_ENV";

#[derive(Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourcePaths {
    /// Those that hold a value.
    pub files: BTreeSet<PathBuf>,
    /// The programs of commands, and those of their arguments that may be files.
    words: BTreeSet<PathBuf>,
    /// Where commands look for programs and libraries.
    search_path: BTreeSet<PathBuf>,
}

impl SourcePaths {
    /// For the server to call, since its `PATH` is the one that counts.
    pub fn add(&mut self, home: &Path, place: &Place) {
        match place {
            Place::Env(_) => {}
            Place::File(path) => drop(self.files.insert(locate(home, path))),
            Place::Vault(vault) => self.files.extend(vault.token_file.iter().map(|path| locate(home, path))),
            Place::Command { program, arguments } => {
                // Any other word could be a secret, which an issuer must not read.
                let is_in_folder =
                    |path: &PathBuf| path.parent().is_some_and(|folder| folder != home && folder.is_dir());
                let inner = arguments
                    .iter()
                    .flat_map(|word| word.split(|c: char| c.is_whitespace() || "=;&|<>()'\"".contains(c)));
                let inner = inner.filter(|part| part.starts_with('/') || part.starts_with("~/"));
                let named = arguments.iter().map(String::as_str).chain(inner).map(|word| locate(home, word.as_ref()));
                self.words.extend(named.filter(|path| path.exists() || is_in_folder(path)));
                let folders = |name| {
                    let list = std::env::var_os(name).unwrap_or_default();
                    Vec::from_iter(std::env::split_paths(&list).map(|folder| home.join(folder)))
                };
                // A link in a safe folder can lead to one that is not.
                let found = folders("PATH").into_iter().map(|folder| folder.join(program)).find(|path| path.is_file());
                self.search_path.extend(SEARCH_PATHS.split_whitespace().flat_map(folders).chain(found));
                self.words.extend((program.components().count() > 1).then(|| locate(home, program)));
            }
        }
    }
}

impl Draft {
    pub(super) fn protect_sources(
        &mut self,
        paths: &SourcePaths,
        user_home: Option<&Path>,
        variables: &Variables,
    ) -> Result<()> {
        // Guarding the file would not do: a script loads its neighbours.
        let words = paths.words.iter().map(|path| (path, "Move it out of the writable folders, or pass --hide"));
        let searched =
            paths.search_path.iter().map(|path| (path, "Start the server without it in PATH, PYTHONPATH or the like"));
        for (path, remedy) in words.chain(searched) {
            let way = way_to(path);
            ensure!(
                way.iter()
                    .filter(|step| step.is_symlink())
                    .chain(way.last())
                    .all(|step| *self.at(step) != Mount::Writable),
                "a secret's `command` runs outside the sandbox, and depends on {}, which the agent could change. {remedy}",
                path.display()
            );
            self.pin(path);
        }
        let programs = Vec::from_iter(search_path(variables).filter_map(|folder| folder.canonicalize().ok()));
        let is_shared_program = |path: &Path| {
            let folders = [
                path.parent().and_then(|folder| folder.canonicalize().ok()),
                path.canonicalize().ok().map(|real| real.with_file_name("")),
            ];
            folders.iter().flatten().any(|folder| programs.contains(folder))
        };
        paths.words.iter().filter(|path| path.is_file() && !is_shared_program(path)).for_each(|path| self.hide(path));

        let wide = TOO_WIDE.iter().chain(&SHARED).map(|name| user_home.unwrap_or(Path::new("/")).join(name));
        let needed: Vec<_> = programs.iter().cloned().chain(wide).collect();
        paths.files.iter().try_for_each(|path| self.hide_source(path, &needed))
    }

    /// Of a path that need not exist.
    fn final_mount(&self, path: &Path) -> Mount {
        way_to(path).last().map_or(Mount::ReadOnly, |real| self.at(real).clone())
    }

    /// A mount on a file ends when the host replaces that file, so its folder is hidden where the command can do without.
    fn hide_source(&mut self, path: &Path, needed: &[PathBuf]) -> Result<()> {
        let real = path.canonicalize().ok();
        if real.as_ref().is_some_and(|real| self.asked_for.contains(real)) {
            return Ok(());
        }
        for folder in
            [Some(path), real.as_deref()].iter().filter_map(|file| file.as_ref()?.parent()?.canonicalize().ok())
        {
            let shown = self.mounts.iter().filter(|(_, mount)| **mount != Mount::Hidden).map(|(path, _)| path);
            let is_needed = *self.at(&folder) == Mount::Writable
                || needed.iter().chain(shown).any(|path| path.starts_with(&folder));
            if self.is_visible(&folder) && !is_needed {
                self.hide(&folder);
            }
        }
        self.hide(path);
        ensure!(
            real.is_some() || matches!(self.final_mount(path), Mount::Private | Mount::Hidden),
            "policy reads a secret from {}, which does not exist, and so cannot be hidden; create it first",
            path.display()
        );
        Ok(())
    }
}
