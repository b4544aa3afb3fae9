//! This node's audit log on disk: `audit.jsonl`, and before it `audit-END.jsonl`. An offset counts from the log's
//! very first byte, so it keeps its meaning when a file is rotated.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::clock;
use crate::config::Size;
use crate::home::{Home, PRIVATE};

const CURRENT: &str = "audit.jsonl";
const DAY: i64 = 86_400;

#[derive(Clone)]
pub struct Files(PathBuf);

/// One file, as far as it was written when it was opened.
pub struct Part {
    pub file: File,
    pub span: Range<u64>,
}

impl Files {
    pub fn of(home: &Home) -> Self {
        Self(home.state(""))
    }

    /// With where each ends, the oldest first.
    fn rotated(&self) -> io::Result<Vec<(u64, PathBuf)>> {
        let end =
            |path: &Path| path.file_name()?.to_str()?.strip_prefix("audit-")?.strip_suffix(".jsonl")?.parse().ok();
        let paths = fs::read_dir(&self.0)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        let mut rotated = Vec::from_iter(paths.into_iter().filter_map(|path| Some((end(&path)?, path))));
        rotated.sort();
        Ok(rotated)
    }

    /// The oldest first. Each is opened only when it is reached.
    pub fn parts(&self) -> io::Result<impl DoubleEndedIterator<Item = io::Result<Part>> + use<>> {
        let (rotated, current) = loop {
            let (rotated, current) = (self.rotated()?, open_if_there(&self.0.join(CURRENT))?);
            if self.rotated()? == rotated {
                break (rotated, current);
            }
        };
        let start = rotated.last().map_or(0, |(end, _)| *end);
        let current = current.map(|(file, length)| Ok(Part { file, span: start..start + length }));
        let open = |(end, path): (u64, PathBuf)| {
            Ok(open_if_there(&path)?.map(|(file, length)| Part { file, span: end.saturating_sub(length)..end }))
        };
        Ok(rotated.into_iter().filter_map(move |entry| open(entry).transpose()).chain(current))
    }

    /// The newest rotated file is only emptied, since its name says where the current one starts.
    pub fn forget_before(&self, time: i64) -> io::Result<()> {
        let rotated = self.rotated()?;
        for (place, (_, path)) in rotated.iter().enumerate() {
            if path.metadata()?.mtime() * 1000 < time {
                if place + 1 < rotated.len() { fs::remove_file(path)? } else { drop(File::create(path)?) }
            }
        }
        Ok(())
    }
}

fn open_if_there(path: &Path) -> io::Result<Option<(File, u64)>> {
    match File::open(path) {
        Ok(file) => file.metadata().map(|written| Some((file, written.len()))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Appends, and begins a new file each day and at a size.
pub struct Appender {
    files: Files,
    file: File,
    largest: Size,
    is_in_line: bool,
}

impl Appender {
    /// With `begins_anew`, no two processes add to one file, even if this home is a copy of another.
    pub fn open(files: Files, largest: Size, begins_anew: bool) -> io::Result<Self> {
        let mut file = open_for_appending(&files.0.join(CURRENT))?;
        // A crash can leave half a line, which must not spoil the next.
        let mut last = [b'\n'];
        if let Some(end) = file.metadata()?.len().checked_sub(1) {
            file.read_exact_at(&mut last, end)?;
        }
        if last != [b'\n'] {
            file.write_all(b"\n")?;
        }
        let mut appender = Self { files, file, largest, is_in_line: false };
        if begins_anew {
            appender.rotate_at(Size(0))?;
        }
        Ok(appender)
    }

    /// Or on a new day.
    fn rotate_at(&mut self, largest: Size) -> io::Result<()> {
        let (written, current) = (self.file.metadata()?, self.files.0.join(CURRENT));
        if written.len() == 0
            || (written.len() < largest.0 as u64 && written.mtime() / DAY >= clock::now() / 1000 / DAY)
        {
            return Ok(());
        }
        // It may have been moved by the last try, or by somebody else.
        if current.metadata().is_ok_and(|named| named.ino() == written.ino()) {
            let end = self.files.rotated()?.last().map_or(0, |(end, _)| *end) + written.len();
            fs::rename(&current, self.files.0.join(format!("audit-{end:015}.jsonl")))?;
        }
        self.file = open_for_appending(&current)?;
        Ok(())
    }
}

fn open_for_appending(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).mode(PRIVATE).open(path)
}

/// A flood of records reuses a few pages of the kernel's cache. New ones would push other files out, and in a virtual
/// machine each costs more than the records in it.
#[cfg(target_os = "linux")]
fn spare_the_cache(mut file: &File, batch: usize) {
    const FLOOD: usize = 256 << 10;
    const KEPT: u64 = 4 << 20;
    if batch >= FLOOD
        && let Ok(end) = io::Seek::stream_position(&mut file)
        && let Some(old) = std::num::NonZero::new(end.saturating_sub(KEPT))
    {
        let _ = rustix::fs::fadvise(file, 0, Some(old), rustix::fs::Advice::DontNeed);
    }
}

impl Write for Appender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_in_line {
            self.rotate_at(self.largest)?;
        }
        let written = self.file.write(bytes)?;
        #[cfg(target_os = "linux")]
        spare_the_cache(&self.file, written);
        self.is_in_line = bytes.get(..written).is_some_and(|part| !part.ends_with(b"\n"));
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct AlsoPrinted(pub Appender);

impl Write for AlsoPrinted {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        // The file has it, and a second try would put it there twice.
        let _ = io::stdout().write_all(bytes.split_at(written).0);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
