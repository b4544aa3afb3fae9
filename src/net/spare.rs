//! Large buffers that connections borrow while bytes are on their way, so that an idle one holds none.

use std::cell::RefCell;

use bytes::BytesMut;

pub const SIZE: usize = 256 << 10;
const KEPT: usize = 8;

thread_local! {
    static SPARE: RefCell<Vec<BytesMut>> = const { RefCell::new(Vec::new()) };
}

pub fn borrow() -> BytesMut {
    let mut buffer = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
    buffer.reserve(SIZE);
    buffer
}

/// It must be empty.
pub fn give_back(buffer: BytesMut) {
    SPARE.with_borrow_mut(|spare| {
        if spare.len() < KEPT {
            spare.push(buffer);
        }
    });
}
