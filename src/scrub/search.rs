//! Finding several long texts at once, by looking at a fraction of the haystack.
//!
//! Each needle files its last few 8-byte windows. However it lies in a haystack, one of those windows starts at a
//! multiple of the stride, so only those places are looked at. The windows come from the needle's second half, because
//! a key's start is often public, and a window that an agent could complete would let it time its guesses.

use std::ops::{ControlFlow, Range};

use foldhash::HashMap;
use memchr::memmem::Finder;
use smallvec::SmallVec;

const WINDOW: usize = 8;
const LONGEST_STRIDE: usize = 32;
const FILTER_BITS: u32 = 15;

pub struct Search {
    needles: Vec<Vec<u8>>,
    /// Those that are shorter than a window.
    short: Vec<Finder<'static>>,
    shortest: usize,
    stride: usize,
    multiplier: u64,
    /// A bit for each filed window, which spares nearly every look-up in `windows`.
    filter: Box<[u8; 1 << (FILTER_BITS - 3)]>,
    /// Which needles have a window, and where.
    windows: HashMap<u64, SmallVec<[(usize, usize); 1]>>,
}

/// The multiplier is a secret of each search, or timing which words pass the filter would tell of those filed in it.
fn filter_bit(window: u64, multiplier: u64) -> (usize, u8) {
    let hash = (window.wrapping_mul(multiplier) >> (64 - FILTER_BITS)) as usize;
    (hash >> 3, 1 << (hash & 7))
}

fn window_at(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..)?.first_chunk().copied().map(u64::from_le_bytes)
}

impl Search {
    pub fn new(mut needles: Vec<Vec<u8>>) -> Self {
        needles.retain(|needle| !needle.is_empty());
        needles.sort_unstable();
        needles.dedup();
        let shortest = needles.iter().map(Vec::len).min().unwrap_or(usize::MAX);
        let short = needles
            .extract_if(.., |needle| needle.len() < WINDOW)
            .map(|needle| Finder::new(&needle).into_owned())
            .collect();
        let filed = |needle: &Vec<u8>| (needle.len() / 2).max(needle.len().min(2 * WINDOW));
        let stride = needles.iter().map(|needle| filed(needle) - WINDOW + 1).fold(LONGEST_STRIDE, usize::min);

        let multiplier = u64::from_le_bytes(crate::crypto::random()) | 1;
        let (mut filter, mut windows) = (Box::new([0; _]), HashMap::<_, SmallVec<_>>::default());
        for (number, needle) in needles.iter().enumerate() {
            for (offset, window) in
                (0..=needle.len() - WINDOW).rev().take(stride).filter_map(|at| Some((at, window_at(needle, at)?)))
            {
                let (byte, bit) = filter_bit(window, multiplier);
                filter.get_mut(byte).into_iter().for_each(|bits: &mut u8| *bits |= bit);
                windows.entry(window).or_default().push((number, offset));
            }
        }
        Self { needles, short, shortest, stride, multiplier, filter, windows }
    }

    pub fn is_in(&self, haystack: &[u8]) -> bool {
        haystack.len() >= self.shortest && self.each(haystack, |_| ControlFlow::Break(())).is_break()
    }

    /// In order, with those that overlap joined.
    pub fn find_all(&self, haystack: &[u8]) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        let _ = self.each(haystack, |range| {
            found.push(range);
            ControlFlow::Continue(())
        });
        found.sort_unstable_by_key(|range| range.start);
        found.dedup_by(|next, kept| {
            let overlaps = next.start < kept.end;
            kept.end = if overlaps { kept.end.max(next.end) } else { kept.end };
            overlaps
        });
        found
    }

    fn each(&self, haystack: &[u8], mut found: impl FnMut(Range<usize>) -> ControlFlow<()>) -> ControlFlow<()> {
        for finder in &self.short {
            finder.find_iter(haystack).try_for_each(|start| found(start..start + finder.needle().len()))?;
        }
        let mut at = 0;
        while let Some((place, window)) = self.next_candidate(haystack, at) {
            for (number, offset) in self.windows.get(&window).into_iter().flatten() {
                if let Some((needle, start)) = self.needles.get(*number).zip(place.checked_sub(*offset))
                    && haystack.get(start..start + needle.len()) == Some(needle)
                {
                    found(start..start + needle.len())?;
                }
            }
            at = place + self.stride;
        }
        ControlFlow::Continue(())
    }

    /// Every scrubbed byte passes through this loop, so it is kept apart from all else.
    #[inline(never)]
    fn next_candidate(&self, haystack: &[u8], mut at: usize) -> Option<(usize, u64)> {
        loop {
            let window = window_at(haystack, at)?;
            let (byte, bit) = filter_bit(window, self.multiplier);
            if self.filter.get(byte).is_some_and(|bits| bits & bit != 0) {
                return Some((at, window));
            }
            at += self.stride;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_trying_every_place_finds() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..3000 {
            let shortest = random.usize(8..80);
            let mut text = |length| (0..length).map(|_| random.u8(b'a'..b'c')).collect::<Vec<_>>();
            let needles = vec![text(shortest), text(shortest + 1), text(shortest * 2)];
            let mut haystack =
                [&text(shortest % 37)[..], &needles[1], &text(shortest % 3), &needles[0], &text(40)].concat();
            haystack.extend(&needles[2][..random.usize(shortest * 2 - 1..=shortest * 2)]);

            let mut expected = vec![false; haystack.len()];
            for (start, needle) in
                (0..haystack.len()).flat_map(|start| needles.iter().map(move |needle| (start, needle)))
            {
                if haystack[start..].starts_with(needle) {
                    expected[start..start + needle.len()].fill(true);
                }
            }
            let mut covered = vec![false; haystack.len()];
            Search::new(needles).find_all(&haystack).into_iter().for_each(|range| covered[range].fill(true));
            assert_eq!(covered, expected);
        }
    }
}
