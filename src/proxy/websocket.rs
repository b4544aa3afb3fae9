//! WebSocket: the one upgrade that is passed on, with the origin's messages scrubbed.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::prelude::*;
use bytes::{Bytes, BytesMut};
use http::Response;
use http::header::{SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use super::answer::withheld;
use super::exchange::Exchange;
use super::link::{Peekable, Takeover, Wire};
use super::reply::Broken;
use super::tunnel::{both_ways, copy, next_read};
use crate::net::{Download, Io};
use crate::refusal::Refusal;
use crate::scrub::{Cut, Scrubber, Sieve};

/// RFC 6455, section 1.3.
const ACCEPT_GUID: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";

/// Takes a 101. Nothing after it is judged, so the origin must prove that it has left HTTP.
pub async fn accept(
    exchange: &Arc<Exchange>,
    response: &mut Response<Download>,
    scrubber: Option<Arc<Scrubber>>,
) -> Result<(), Refusal> {
    let key = exchange
        .head
        .headers
        .get(SEC_WEBSOCKET_KEY)
        .filter(|_| exchange.target.get().is_some_and(|target| target.is_websocket));
    let proof = key
        .map(|key| BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &[key.as_bytes(), ACCEPT_GUID].concat())));
    if proof.zip(response.headers().get(SEC_WEBSOCKET_ACCEPT)).is_none_or(|(proof, given)| *given != proof) {
        return Err(withheld("it switches protocols, but not to a WebSocket that was asked for"));
    }
    let origin = hyper::upgrade::on(response).await.map_err(|_| withheld(Broken::Origin))?;
    exchange.link.state.lock().takeover =
        Some(Takeover::WebSocket(exchange.clone(), Box::new(TokioIo::new(origin)), scrubber));
    Ok(())
}

pub async fn relay(
    exchange: Arc<Exchange>,
    client: Peekable,
    origin: Io,
    scrubber: Option<Arc<Scrubber>>,
) -> Option<()> {
    let (from_client, to_client) = split(Wire { io: client, link: exchange.link.clone() });
    let (from_origin, to_origin) = split(origin);
    let mut frames = scrubber.map(|scrubber| Frames::new(Sieve::new(scrubber, None)));
    let down = async {
        match &mut frames {
            Some(frames) => frames.copy(&exchange, from_origin, to_client).await,
            None => copy(from_origin, to_client).await,
        }
    };
    let finished = both_ways(&exchange, copy(from_client, to_origin), down).await;
    exchange.notes.lock().scrubbed += frames.map_or(0, |frames| frames.sieve.hits);
    finished
}

/// Passes the origin's frames on as they are, with their payloads going through one sieve.
struct Frames {
    sieve: Sieve,
    /// Of the frame that is being read: payload still to come, and whether it ends its message.
    unread: u64,
    is_final: bool,
    /// Headers that wait their turn, each with the payload that is still to follow it.
    unwritten: VecDeque<(Bytes, u64)>,
    cleared: Bytes,
}

impl Frames {
    fn new(sieve: Sieve) -> Self {
        Self { sieve, unread: 0, is_final: false, unwritten: VecDeque::new(), cleared: Bytes::new() }
    }

    async fn copy(
        &mut self,
        exchange: &Exchange,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let (mut input, mut last) = (BytesMut::new(), 0);
        loop {
            input.reserve(next_read(last));
            let ended = tokio::select! {
                biased;
                read = from.read_buf(&mut input) => { last = read?; last == 0 }
                () = poll_fn(|cx| self.sieve.poll_patience(cx)) => false,
            };
            self.read(&mut input).inspect_err(|cut| Broken::Cut(*cut).note(exchange)).map_err(io::Error::other)?;
            to.write_all(&self.writable()).await?;
            to.flush().await?;
            if ended {
                return to.shutdown().await;
            }
        }
    }

    fn read(&mut self, input: &mut BytesMut) -> Result<(), Cut> {
        while !input.is_empty() {
            if self.unread > 0 {
                let payload = input.split_to(input.len().min(self.unread.try_into().unwrap_or(usize::MAX)));
                self.unread -= payload.len() as u64;
                self.sieve.push(payload.freeze())?;
            } else if !self.read_header(input)? {
                break;
            }
            if self.unread == 0 && self.is_final {
                self.sieve.end_message();
            }
        }
        Ok(())
    }

    /// Whether there was a whole one.
    fn read_header(&mut self, input: &mut BytesMut) -> Result<bool, Cut> {
        const FINAL: u8 = 0x80;
        const EXTENSIONS: u8 = 0x70;
        const CONTROL: u8 = 0x08;
        let (flags, size, length) = match input[..] {
            // Masked or compressed payloads cannot be scanned, and no extension was offered.
            [flags, second, ..]
                if flags & EXTENSIONS != 0 || second > 127 || (flags & CONTROL != 0 && second > 125) =>
            {
                return Err(Cut::Unreadable);
            }
            [flags, length @ ..126, ..] => (flags, 2, u64::from(length)),
            [flags, 126, a, b, ..] => (flags, 4, u64::from(u16::from_be_bytes([a, b]))),
            [flags, 127, a, b, c, d, e, f, g, h, ..] => (flags, 10, u64::from_be_bytes([a, b, c, d, e, f, g, h])),
            _ => return Ok(false),
        };
        if flags & CONTROL == 0 {
            (self.unread, self.is_final) = (length, flags & FINAL != 0);
            self.unwritten.push_back((input.split_to(size).freeze(), length));
        } else if input.len() >= size + length as usize {
            // It may stand between two fragments of a message, so it is scanned apart from them.
            let mut frame = input.split_to(size + length as usize);
            self.sieve.hits += self.sieve.scrubber().mask(frame.get_mut(size..).unwrap_or_default()).len();
            self.unwritten.push_back((frame.freeze(), 0));
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn writable(&mut self) -> Vec<u8> {
        let mut output = Vec::new();
        while let Some((header, missing)) = self.unwritten.front_mut() {
            output.extend_from_slice(&std::mem::take(header));
            if *missing == 0 {
                self.unwritten.pop_front();
                continue;
            }
            if self.cleared.is_empty() {
                let Some(cleared) = self.sieve.pop() else { break };
                self.cleared = cleared;
            }
            let payload = self.cleared.split_to(self.cleared.len().min((*missing).try_into().unwrap_or(usize::MAX)));
            *missing -= payload.len() as u64;
            output.extend_from_slice(&payload);
        }
        output
    }
}
