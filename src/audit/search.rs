//! Reading the audit log back, the newest record first.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::policy::Fields;

/// How much of the log one page looks through. No record is nearly as long.
const WINDOW: u64 = 4 << 20;

/// Up to `limit` records that end before the offset `before` and have the `wanted` fields, and the next page's offset.
pub fn search(
    log: &Path,
    before: u64,
    limit: usize,
    wanted: &[(&str, String)],
) -> io::Result<(Vec<Fields>, Option<u64>)> {
    let file = match File::open(log) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((Vec::new(), None)),
        file => file?,
    };
    let mut end = before.min(file.metadata()?.len());
    let start = end.saturating_sub(WINDOW);
    let mut window = vec![0; (end - start) as usize];
    file.read_exact_at(&mut window, start)?;

    let mut records = Vec::new();
    for line in window.split_inclusive(|byte| *byte == b'\n').rev() {
        // The window's first line may be the end of a longer one.
        let is_cut = start > 0 && end - line.len() as u64 == start && line.len() < window.len();
        if is_cut || records.len() == limit {
            break;
        }
        end -= line.len() as u64;
        let record = serde_json::from_slice::<Fields>(line).ok();
        records.extend(
            record.filter(|record| {
                wanted.iter().all(|(field, value)| record.get(*field).is_some_and(|own| own == value))
            }),
        );
    }
    Ok((records, Some(end).filter(|end| *end > 0)))
}
