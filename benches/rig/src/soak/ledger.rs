//! Every request that the soak sent, and its comparison with the audit log. A path ends in its request's number.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    Allow,
    Deny,
    /// What the rule `flip` says in the version that the record names.
    Flip,
    /// Not allowed: the body that a rule needs never becomes whole.
    NoVerdict,
}

struct Entry {
    /// The part of its path that says what kind of request it is.
    name: &'static str,
    expected: Expected,
    /// The last save known to be in force when it was sent.
    save: usize,
    /// What the client got, if it is one that reads its answer.
    status: Option<u16>,
    records: u32,
}

#[derive(Default)]
pub struct Ledger {
    entries: RefCell<Vec<Entry>>,
    /// The save that each version stands for.
    saves: RefCell<HashMap<String, usize>>,
    /// Connections on which no request head was finished.
    unfinished_heads: Cell<usize>,
    rough: Cell<usize>,
}

/// How often each kind of fault was found, with the first example.
#[derive(Default)]
struct Faults(BTreeMap<&'static str, (usize, String)>);

const WRONG: &str = "Wrong verdicts";
const STALE: &str = "Verdicts under a replaced or unknown policy";
const MISSING: &str = "Requests without a record";
const REPEATED: &str = "Requests with several records";
const STRAY: &str = "Records without a request";

impl Faults {
    fn note(&mut self, kind: &'static str, example: impl FnOnce() -> String) {
        self.0.entry(kind).or_insert_with(|| (0, example())).0 += 1;
    }
}

pub fn flip_allows(save: usize) -> bool {
    save.is_multiple_of(2)
}

impl Ledger {
    pub fn loaded(&self, version: String) {
        let mut saves = self.saves.borrow_mut();
        let save = saves.len();
        saves.insert(version, save);
    }

    /// The number of a request that is about to be sent.
    pub fn enter(&self, expected: Expected, name: &'static str) -> usize {
        let mut entries = self.entries.borrow_mut();
        entries.push(Entry { name, expected, save: self.saves.borrow().len() - 1, status: None, records: 0 });
        entries.len() - 1
    }

    pub fn answered(&self, number: usize, status: u16) {
        self.entries.borrow_mut()[number].status = Some(status);
    }

    pub fn count_rough(&self) {
        self.rough.update(|count| count + 1);
    }

    pub fn count_unfinished_head(&self) {
        self.unfinished_heads.update(|count| count + 1);
    }

    /// Reads the log's files in `state`. Returns a table, and a sentence for each kind of fault.
    pub fn compare(self, state: &Path) -> Result<(String, Vec<String>)> {
        let (mut entries, saves) = (self.entries.into_inner(), self.saves.into_inner());
        let (mut faults, mut files, mut bytes, mut records, mut headless) = (Faults::default(), 0, 0, 0, 0);
        let mut flips = [0, 0];
        for file in fs::read_dir(state)? {
            let file = file?;
            if !file.file_name().to_str().is_some_and(|name| name.starts_with("audit") && name.ends_with(".jsonl")) {
                continue;
            }
            (files, bytes) = (files + 1, bytes + file.metadata()?.len());
            for line in BufReader::new(File::open(file.path())?).lines() {
                let line = line?;
                let record: Value = serde_json::from_str(&line).with_context(|| format!("a broken record: {line}"))?;
                let path = record["path"].as_str().unwrap_or_default();
                if path.is_empty() && record["decision"] != "allow" && headless < self.unfinished_heads.get() {
                    headless += 1;
                    continue;
                }
                records += 1;
                let number = path.rsplit('/').next().and_then(|number| number.parse::<usize>().ok());
                let Some(entry) = number.and_then(|number| entries.get_mut(number)) else {
                    faults.note(STRAY, || line);
                    continue;
                };
                entry.records += 1;
                let save = record["policyVersion"].as_str().and_then(|version| saves.get(version));
                let allows = match (entry.expected, save.filter(|save| **save >= entry.save)) {
                    (Expected::NoVerdict, _) if record["decision"] != "allow" => continue,
                    (_, None) => {
                        faults.note(STALE, || line);
                        continue;
                    }
                    (Expected::Flip, Some(&save)) => {
                        flips[usize::from(flip_allows(save))] += 1;
                        flip_allows(save)
                    }
                    (expected, _) => expected == Expected::Allow,
                };
                let (decision, status) = if allows { ("allow", 200) } else { ("deny", 403) };
                if record["decision"] != decision
                    || entry.status.is_some_and(|got| got != status || record["status"] != got)
                {
                    faults.note(WRONG, || {
                        format!("expected {decision}; the client got {:?}, and the log has {line}", entry.status)
                    });
                }
            }
        }
        for (number, entry) in entries.iter().enumerate().filter(|(_, entry)| entry.records != 1) {
            let kind = if entry.records == 0 { MISSING } else { REPEATED };
            faults.note(kind, || format!("request {number} (`{}`), whose client got {:?}", entry.name, entry.status));
        }

        let counts = [
            ("Requests", entries.len()),
            ("Allowed by the rule that flips", flips[1]),
            ("Denied by the rule that flips", flips[0]),
            ("Connections with a peer that misbehaves", self.rough.get()),
            ("Policy reloads", saves.len() - 1),
            ("Audit records of requests", records),
            ("Audit records of unfinished heads", headless),
            ("Audit files", files),
            ("Audit log, MiB", (bytes >> 20) as usize),
        ];
        let found =
            [WRONG, STALE, MISSING, REPEATED, STRAY].map(|kind| (kind, faults.0.get(kind).map_or(0, |found| found.0)));
        let row = |(name, count)| format!("| {name} | {} |\n", crate::report::number(count as f64).replace(".0", ""));
        let rows: String = counts.into_iter().chain(found).map(row).collect();
        let faults = faults.0.iter().map(|(kind, (count, first))| format!("{kind}: {count}. The first: {first}"));
        Ok((format!("### Soak: the requests\n\n| | Count |\n| --- | ---: |\n{rows}"), faults.collect()))
    }
}
