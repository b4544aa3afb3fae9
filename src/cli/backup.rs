//! `keyward backup` and `keyward restore`. They use the store itself, so that a restore needs no server.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, BufWriter};
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, ensure};
use serde_json::json;
use tempfile::NamedTempFile;
use toml_edit::DocumentMut;

use super::{Context, policy};
use crate::app::documents;
use crate::config::SourceFile;
use crate::home::{Home, PRIVATE, write_atomically};
use crate::policy::{LivePolicy, version_of};
use crate::settings::{self, Settings};
use crate::store::{Store, backup};

fn own_home(context: &Context) -> Result<Home> {
    ensure!(std::env::var_os("KEYWARD_URL").is_none(), "this works only on this machine's home; unset KEYWARD_URL");
    context.home()
}

fn by_name(files: Vec<SourceFile>) -> BTreeMap<String, String> {
    files.into_iter().map(|file| (file.name, file.text)).collect()
}

pub async fn backup(context: &Context, file: &Path) -> Result<()> {
    let home = own_home(context)?;
    ensure!(!file.exists(), "{} exists, and a backup never overwrites", file.display());
    let settings = Settings::load(home.root())?;
    let store = Store::open_existing(&home, &settings.store).await?;
    let mut files = by_name(match store.is_shared() {
        true => documents::read(&store.db).await?,
        false => LivePolicy::files(home.root(), settings.limits.policy)?,
    });
    if let Ok(text) = fs::read_to_string(home.root().join(settings::FILE)) {
        // That URL may hold a password, and would aim a restored home at the old database.
        let mut document: DocumentMut = text.parse()?;
        let url = document.get_mut("store").and_then(|store| store.as_table_like_mut()?.remove("url"));
        files.insert(settings::FILE.into(), if url.is_some() { document.to_string() } else { text });
    }

    let folder = std::path::absolute(file)?.with_file_name("");
    let mut out = BufWriter::new(
        NamedTempFile::new_in(&folder).with_context(|| format!("cannot write in {}", folder.display()))?,
    );
    let rows = backup::write(&store, files, &mut out).await?;
    let draft = out.into_inner().map_err(|error| error.into_error())?;
    draft.as_file().sync_all()?;
    draft.persist_noclobber(file)?;
    context.print(&json!({ "file": file, "rows": rows }), || {
        format!(
            "Wrote {}. It does not hold the master key, which a restore needs: keep a copy of that apart.\n",
            file.display()
        )
    })
}

pub async fn restore(context: &Context, file: &Path) -> Result<()> {
    let home = own_home(context)?;
    let _lock = home
        .claim()?
        .map_err(|running| anyhow!("a server (process {}) runs on this home; stop it first", running.pid))?;
    let mut reader = backup::Reader::new(BufReader::new(
        File::open(file).with_context(|| format!("cannot read {}", file.display()))?,
    ))?;
    let (mut files, settings_file) = (std::mem::take(&mut reader.heading.files), home.root().join(settings::FILE));
    // A home's own settings stay: they say where the store now is.
    let saved = files.remove(settings::FILE).filter(|_| settings_file.symlink_metadata().is_err());
    let settings: Settings = match &saved {
        Some(text) => SourceFile::new(settings::FILE, text).parse()?,
        None => Settings::load(home.root())?,
    };
    let local = by_name(LivePolicy::files(home.root(), settings.limits.policy)?);
    ensure!(
        local.iter().all(|(name, text)| files.get(name) == Some(text)),
        "policies/ differs from the backup's, and a restore never overwrites"
    );
    let write_files = || {
        policy::write_files(&home, &files)?;
        policy::note_base(&home, &version_of(&LivePolicy::files(home.root(), settings.limits.policy)?))?;
        saved.iter().try_for_each(|text| write_atomically(&settings_file, text.as_bytes(), PRIVATE))
    };
    let rows = reader.restore((&home, &settings.store), &files, write_files).await?;
    context.print(&json!({ "rows": rows }), || {
        format!("Restored {} into {}. Its commands need the same master key.\n", file.display(), home.root().display())
    })
}
