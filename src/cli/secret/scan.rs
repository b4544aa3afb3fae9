//! `keyward secret scan`. It reads the store itself, since no call of the admin API gives out every value.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aho_corasick::AhoCorasick;
use anyhow::{Context as _, Result, ensure};
use serde_json::json;

use crate::app::documents;
use crate::cli::{Context, check};
use crate::credential::Vault;
use crate::policy::{Policy, Subject};
use crate::scrub::SHORTEST_SCRUBBED;
use crate::settings::Settings;
use crate::store::Store;
use crate::text::inert;

const CHUNK: u64 = 1 << 20;
/// Enough to tell a long value by, and it keeps the search small.
const LONGEST_SOUGHT: usize = 1024;

pub async fn run(context: &Context, folder: &Path) -> Result<()> {
    ensure!(
        std::env::var_os("KEYWARD_URL").is_none(),
        "a scan needs the values, so it works only on this machine's home"
    );
    fs::metadata(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let (names, values): (Vec<_>, Vec<_>) = sought(context).await?.into_iter().unzip();
    let search = AhoCorasick::new(&values)?;

    let (mut found, mut unread, mut ahead) = (BTreeMap::new(), Vec::new(), vec![PathBuf::from(folder)]);
    while let Some(path) = ahead.pop() {
        let mut visit = || {
            // A link inside is not followed: it may lead in a circle, or out of the folder.
            let kind = if path == folder { path.metadata() } else { path.symlink_metadata() }?.file_type();
            if kind.is_dir() {
                ahead.extend(fs::read_dir(&path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?);
            } else if kind.is_file() {
                let held: BTreeSet<_> =
                    held_in(&path, &search)?.into_iter().filter_map(|number| names.get(number)).collect();
                found.extend((!held.is_empty()).then(|| (path.display().to_string(), held)));
            }
            io::Result::Ok(())
        };
        unread.extend(visit().err().map(|error| format!("{}: {error}", path.display())));
    }
    unread.iter().for_each(|fault| eprintln!("keyward: cannot read {}", inert(fault)));
    let files: Vec<_> = found.iter().map(|(file, secrets)| json!({ "file": file, "secrets": secrets })).collect();
    let line = |(file, secrets): (&String, &BTreeSet<&String>)| {
        format!("{}: {}\n", inert(file), Vec::from_iter(secrets.iter().map(|name| name.as_str())).join(", "))
    };
    let for_people = || {
        if found.is_empty() {
            "No file that was read holds a stored value.\n".into()
        } else {
            found.iter().map(line).collect()
        }
    };
    context.print(&json!({ "files": files }), for_people)?;
    ensure!(found.is_empty(), "files that hold a stored value: {}", found.len());
    ensure!(unread.is_empty(), "some files could not be read");
    Ok(())
}

/// Each value under its name, with either kind of line end.
async fn sought(context: &Context) -> Result<Vec<(String, Vec<u8>)>> {
    let home = context.home()?;
    let settings = Settings::load(home.root())?;
    let store = Arc::new(Store::open(&home, &settings.store).await?);
    let policy = match store.is_shared() {
        true => Policy::compile(&documents::read(&store.db).await?)?.into(),
        false => check::load(&home, &settings)?,
    };
    let vault = Vault::load(store, &home, None, true).await?;
    let (mut secrets, mut unread) = (vault.list(), Vec::new());
    let is_sourced = |subject: &&Arc<Subject>| subject.source.is_some() && subject.connection.is_none();
    for subject in policy.subjects().into_iter().filter(is_sourced) {
        match vault.value_of(subject, None).await {
            Ok(secret) => secrets.push((subject.id.to_string(), secret)),
            Err(fault) => unread.push(fault.problem(subject)),
        }
    }
    unread.iter().for_each(|problem| eprintln!("keyward: not looked for: {problem}"));
    let mut sought = Vec::new();
    for (key, secret) in secrets {
        let latest = vault.up_to_date(&secret).await?;
        for (variable, value) in secret
            .value
            .parts()
            .into_iter()
            .chain(latest.parts())
            .filter(|(_, value)| value.trim().len() >= SHORTEST_SCRUBBED)
        {
            let name = variable.map_or(key.clone(), |variable| format!("{key}.{variable}"));
            let forms = BTreeSet::from(["\n", "\r\n", "\\n"].map(|line_end| value.trim().replace('\n', line_end)));
            sought.extend(forms.into_iter().map(|form| (name.clone(), form.bytes().take(LONGEST_SOUGHT).collect())));
        }
    }
    Ok(sought)
}

fn held_in(path: &Path, search: &AhoCorasick) -> io::Result<BTreeSet<usize>> {
    let (file, mut window, mut held) = (File::open(path)?, Vec::new(), BTreeSet::new());
    while (&file).take(CHUNK).read_to_end(&mut window)? > 0 {
        held.extend(search.find_overlapping_iter(&window).map(|hit| hit.pattern().as_usize()));
        window.drain(..window.len().saturating_sub(LONGEST_SOUGHT));
    }
    Ok(held)
}
