//! What a confined command sees of the file system. All that is not named here is read-only.

mod sources;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::sources::SourcePaths;
use super::files::{entries, is_dotted, mount_points, subfolders, way_to};
use super::git::repository_linked_to;
use super::stores::{credential_stores, host_sockets};
use super::{Repositories, Variables, Withheld};

/// Where the host's programs keep their sockets and scratch files.
const PRIVATE: [&str; 4] = ["/tmp", "/var/tmp", "/run", "/var/run"];
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// Below the user's home, unless absolute. As a working directory they stay read-only: other programs run what is there.
const TOO_WIDE: [&str; 12] = [
    "",
    "bin",
    ".config",
    ".local",
    ".local/bin",
    ".local/share",
    "/",
    "/etc",
    "/usr",
    "/usr/bin",
    "/usr/local",
    "/usr/local/bin",
];
const LARGEST_MASKED: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Mount {
    /// Empty at first, and gone afterwards.
    Private,
    /// The host's, with writes that do not last.
    Throwaway,
    Writable,
    ReadOnly,
    /// Empty and read-only.
    Hidden,
    /// A read-only file with other contents.
    Masked(Vec<u8>),
    /// One of the host's devices, from this path.
    Device(OsString),
}

/// A folder comes before what is in it.
#[derive(Deserialize, Serialize)]
pub struct Layout(pub Vec<(OsString, Mount)>);

/// What the caller asks for. Paths are absolute.
pub struct Wishes<'a> {
    pub directory: &'a Path,
    pub write: Vec<PathBuf>,
    pub show: Vec<PathBuf>,
    pub hide: Vec<PathBuf>,
    /// Keyward's home.
    pub home: &'a Path,
    /// What Keyward trusts, and the command must not change.
    pub guard: Vec<PathBuf>,
    pub sources: &'a SourcePaths,
    /// A file, if there is one, and other contents for it.
    pub replace: (PathBuf, Vec<u8>),
    pub certs: &'a Path,
    pub program: Option<PathBuf>,
    pub withheld: &'a Withheld,
    /// The command's.
    pub variables: &'a Variables,
}

#[derive(Default)]
struct Draft {
    mounts: BTreeMap<PathBuf, Mount>,
    /// Shown or made writable by name, which a hidden folder above does not undo.
    asked_for: BTreeSet<PathBuf>,
}

impl Layout {
    pub fn plan(wishes: Wishes) -> Result<(Self, Repositories)> {
        let (directory, mut draft) = (real(wishes.directory)?, Draft::default());
        let user_home = std::env::home_dir().and_then(|path| path.canonicalize().ok());
        let user_home = user_home.as_deref().filter(|path| *path != Path::new("/"));
        let write = writable(&wishes, &directory, user_home)?;

        // Each step overrides those before it.
        draft.make_private();
        if let Some(user_home) = user_home.filter(|user_home| !write.iter().any(|path| path == user_home)) {
            draft.make_home_throwaway(user_home, &directory);
        }
        draft.show_programs(wishes.program.clone(), wishes.variables);
        draft.show_surroundings(&directory, user_home);
        for path in &wishes.show {
            draft.ask_for(allowed(path, wishes.home)?, Mount::ReadOnly);
        }
        write.iter().for_each(|path| draft.ask_for(path.clone(), Mount::Writable));
        let repositories = Repositories::find(write);
        repositories.guarded.iter().chain(&wishes.guard).for_each(|path| draft.guard(path));
        draft.hide_stores(user_home, &directory);
        wishes.hide.iter().for_each(|path| draft.hide(path));
        draft.protect_sources(wishes.sources, user_home, wishes.variables)?;
        draft.mounts.extend(wishes.replace.0.canonicalize().ok().map(|path| (path, Mount::Masked(wishes.replace.1))));
        draft.hide_keyward(wishes.home, wishes.certs)?;
        draft.mask(wishes.withheld, wishes.variables, user_home, &directory);
        Ok((Self(draft.mounts.into_iter().map(|(path, mount)| (path.into(), mount)).collect()), repositories))
    }
}

fn search_path(variables: &Variables) -> impl Iterator<Item = PathBuf> {
    variables.get(std::ffi::OsStr::new("PATH")).into_iter().flat_map(std::env::split_paths)
}

fn real(path: &Path) -> Result<PathBuf> {
    path.canonicalize().with_context(|| format!("cannot find {}", path.display()))
}

/// The real name of a path, if a command may be given it.
fn allowed(path: &Path, home: &Path) -> Result<PathBuf> {
    let (path, home) = (real(path)?, real(home)?);
    let is_keywards = path == home
        || ["state", "policies", "certs", "keyward.toml"].iter().any(|part| path.starts_with(home.join(part)));
    ensure!(
        !is_keywards,
        "a command cannot be given {}, which is Keyward's own; start it in another folder",
        path.display()
    );
    ensure!(path != Path::new("/"), "a command that may have all of / is not confined; pass --no-confine for that");
    Ok(path)
}

fn writable(wishes: &Wishes, directory: &Path, user_home: Option<&Path>) -> Result<Vec<PathBuf>> {
    let mut write = wishes.write.iter().map(|path| allowed(path, wishes.home)).collect::<Result<Vec<_>>>()?;
    if !TOO_WIDE.iter().any(|name| user_home.unwrap_or(Path::new("/")).join(name) == directory) {
        write.push(allowed(directory, wishes.home)?);
        write.extend(repository_linked_to(directory));
    } else if !write.iter().any(|path| path == directory) {
        eprintln!("keyward: {} is read-only for the command; start it in a project's folder", directory.display());
    }
    Ok(write)
}

impl Draft {
    /// The mount that `path` is on.
    fn at(&self, path: &Path) -> &Mount {
        path.ancestors().find_map(|folder| self.mounts.get(folder)).unwrap_or(&Mount::ReadOnly)
    }

    fn is_visible(&self, path: &Path) -> bool {
        !matches!(self.at(path), Mount::Private | Mount::Hidden)
    }

    fn make_private(&mut self) {
        let named = ["TMPDIR", "XDG_RUNTIME_DIR"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
        let folders = PRIVATE.iter().map(PathBuf::from).chain(named).filter_map(|path| path.canonicalize().ok());
        self.mounts.extend(folders.filter(|path| path != Path::new("/")).map(|path| (path, Mount::Private)));
        self.mounts.extend(["/dev", "/dev/shm"].map(|path| (path.into(), Mount::Private)));
        for path in DEVICES.iter().map(|name| Path::new("/dev").join(name)).filter(|path| path.exists()) {
            self.mounts.insert(path.clone(), Mount::Device(path.into()));
        }
        // The C library finds its terminal's name by searching /dev.
        if let Ok(terminal) = rustix::termios::ttyname(std::io::stdin(), Vec::new()) {
            self.mounts.insert("/dev/console".into(), Mount::Device(terminal.to_string_lossy().into_owned().into()));
        }
    }

    fn make_home_throwaway(&mut self, user_home: &Path, directory: &Path) {
        let mount_points = mount_points();
        if directory != user_home {
            return self.make_throwaway(user_home.into(), &mount_points);
        }
        // Read-only, so that no work is lost. Caches still work.
        self.mounts.insert(user_home.into(), Mount::ReadOnly);
        subfolders(user_home)
            .into_iter()
            .filter(|folder| is_dotted(folder))
            .for_each(|folder| self.make_throwaway(folder, &mount_points));
    }

    /// A write to the rest of the project must fail, not seem to work and then be dropped.
    fn show_surroundings(&mut self, directory: &Path, user_home: Option<&Path>) {
        let mut within =
            directory.ancestors().take_while(|folder| Some(*folder) != user_home && !self.mounts.contains_key(*folder));
        let project = within.clone().find(|folder| folder.join(".git").exists()).or(within.next());
        if let Some(project) = project.filter(|project| *project != Path::new("/")) {
            self.mounts.insert(project.into(), Mount::ReadOnly);
        }
    }

    /// The kernel refuses an overlay that would uncover what is under a mount, so such a folder is built of its parts.
    fn make_throwaway(&mut self, path: PathBuf, mount_points: &[PathBuf]) {
        if !path.symlink_metadata().is_ok_and(|file| file.is_dir()) {
            self.mounts.insert(path, Mount::ReadOnly);
        } else if mount_points.iter().any(|point| point.starts_with(&path) && *point != path) {
            entries(&path).into_iter().for_each(|entry| self.make_throwaway(entry, mount_points));
            self.mounts.insert(path, Mount::Private);
        } else {
            self.mounts.insert(path, Mount::Throwaway);
        }
    }

    /// Programs must still be found where they lie in a private folder, as on NixOS and under version managers.
    fn show_programs(&mut self, program: Option<PathBuf>, variables: &Variables) {
        let programs =
            search_path(variables).filter(|folder| folder.is_absolute()).chain(std::env::current_exe()).chain(program);
        for way in programs.map(|path| way_to(&path)) {
            let ends = way.iter().filter(|step| step.is_symlink()).chain(way.last());
            for path in ends.filter(|path| path.symlink_metadata().is_ok()) {
                if !self.is_visible(path) && !self.mounts.contains_key(path) {
                    self.mounts.insert(path.clone(), Mount::ReadOnly);
                }
            }
        }
    }

    fn ask_for(&mut self, path: PathBuf, mount: Mount) {
        let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
        // Programs that were shown on their own are part of it now.
        self.mounts.retain(|other, own| {
            !(other.starts_with(&path) && *own == Mount::ReadOnly && !self.asked_for.contains(other))
        });
        self.mounts.insert(path.clone(), if is_device { Mount::Device(path.clone().into()) } else { mount });
        self.asked_for.insert(path);
    }

    /// Keeps each folder and link on the way to `path` from being swapped for another: a mount point cannot be renamed.
    fn pin(&mut self, path: &Path) {
        for step in way_to(path) {
            if *self.at(&step) == Mount::Writable {
                self.mounts.insert(step, Mount::Writable);
            }
        }
    }

    fn guard(&mut self, path: &Path) {
        self.pin(path);
        if let Ok(real) = path.canonicalize()
            && *self.at(&real) == Mount::Writable
            && !self.asked_for.contains(&real)
        {
            self.mounts.insert(real, Mount::ReadOnly);
        }
    }

    fn hide(&mut self, path: &Path) {
        let Some(real) = path.canonicalize().ok().filter(|real| !real.starts_with("/dev")) else { return };
        self.pin(path);
        let was_visible = self.is_visible(&real) || self.mounts.contains_key(&real);
        self.mounts.retain(|other, _| !other.starts_with(&real) || self.asked_for.contains(other));
        // A folder is covered even where it could not be seen, so that writing to it fails and is not lost unseen.
        if was_visible || (real.is_dir() && *self.at(&real) == Mount::Private) {
            self.mounts.insert(real, Mount::Hidden);
        }
    }

    fn hide_stores(&mut self, user_home: Option<&Path>, directory: &Path) {
        for store in credential_stores(user_home).iter().chain(&host_sockets()) {
            if store
                .canonicalize()
                .is_ok_and(|store| !self.asked_for.contains(&store) && !directory.starts_with(&store))
            {
                self.hide(store);
            }
        }
    }

    /// With whatever its links lead to.
    fn hide_keyward(&mut self, home: &Path, certs: &Path) -> Result<()> {
        let folders = ["", "state", "policies"].map(|part| home.join(part));
        let links = folders
            .iter()
            .flat_map(|folder| entries(folder))
            .filter(|path| path.is_symlink() && !path.ends_with("certs"));
        folders.iter().cloned().chain(links).for_each(|path| self.hide(&path));
        self.pin(certs);
        self.mounts.insert(real(certs)?, Mount::ReadOnly);
        Ok(())
    }

    /// Start-up files and `.env` files are where the withheld values came from.
    fn mask(&mut self, withheld: &Withheld, variables: &Variables, user_home: Option<&Path>, directory: &Path) {
        if withheld.is_empty() {
            return;
        }
        // Other files of the project are left alone: a masked one could be committed.
        let is_env = |file: &PathBuf| {
            file.file_name()
                .map(|name| name.to_string_lossy())
                .is_some_and(|name| name.starts_with(".env") || name.ends_with(".env"))
        };
        let dotted = user_home
            .into_iter()
            .flat_map(entries)
            .filter(|file| is_dotted(file))
            .chain(entries(directory).into_iter().filter(is_env));
        let settings = ["fish", "fish/conf.d", "zsh", "environment.d", "git"]
            .iter()
            .filter_map(|name| Some(user_home?.join(".config").join(name)));
        let settings = settings
            .chain(user_home.map(|home| home.join(".claude")))
            .chain(["/etc/profile.d".into()])
            .flat_map(|folder| entries(&folder));
        for file in dotted.chain(settings).chain([directory.join(".git/config"), "/etc/environment".into()]) {
            let is_small = file.metadata().is_ok_and(|file| file.is_file() && file.len() <= LARGEST_MASKED);
            let Some(real) = file.canonicalize().ok().filter(|real| is_small && self.is_visible(real)) else {
                continue;
            };
            if let Some(masked) = fs::read(&real).ok().and_then(|text| withheld.mask(&text, variables)) {
                self.pin(&file);
                self.mounts.insert(real, Mount::Masked(masked));
            }
        }
    }
}
