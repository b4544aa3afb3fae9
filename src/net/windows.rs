//! HTTP/2 flow-control windows.

/// A stream moves one window in each round trip, and a stalled one pins its window in memory. So a lease gets wide
/// windows only while it has few streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Window {
    Wide,
    Narrow,
}

impl Window {
    pub fn for_lease_with(open: usize) -> Self {
        if open <= 32 { Self::Wide } else { Self::Narrow }
    }

    pub fn bytes(self) -> u32 {
        match self {
            Self::Wide => 12 << 20,
            Self::Narrow => 256 << 10,
        }
    }
}
