//! Clients that misbehave, and clients of an origin that does. Keyward must serve the slow and clear the stalled.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, copy, repeat};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::ledger::{Expected, Ledger};
use super::origin::{DRIP, LONG, SHORT};
use super::{HOST, SILENCE};
use crate::client::{Call, Http2, Route, Tls, read_head, status_of};

/// Longer than any of these takes, if Keyward clears stalled peers.
const PATIENCE: Duration = Duration::from_secs(45);

#[derive(Clone, Copy, Debug)]
enum Case {
    SilentClient,
    StalledHandshake,
    StalledHead,
    SlowUpload,
    StalledUpload,
    StalledUnderBodyRule,
    LeavesMidUpload,
    LeavesUnderBodyRule,
    LeavesMidDownload,
    Http2LeavesMidDownload,
    StopsReading,
    HalfClosedClient,
    SlowOrigin,
    /// An origin that never finishes its answer, in the way that it knows by this name.
    BrokenOrigin(&'static str),
    Http2StalledOrigin,
    DeafOrigin,
}

const CASES: [Case; 19] = [
    Case::SilentClient,
    Case::StalledHandshake,
    Case::StalledHead,
    Case::SlowUpload,
    Case::StalledUpload,
    Case::StalledUnderBodyRule,
    Case::LeavesMidUpload,
    Case::LeavesUnderBodyRule,
    Case::LeavesMidDownload,
    Case::Http2LeavesMidDownload,
    Case::StopsReading,
    Case::HalfClosedClient,
    Case::SlowOrigin,
    Case::BrokenOrigin("silent"),
    Case::BrokenOrigin("stalls"),
    Case::BrokenOrigin("leaves"),
    Case::BrokenOrigin("half-closes"),
    Case::Http2StalledOrigin,
    Case::DeafOrigin,
];

/// Repeats each case until `end`, at most once a second.
pub async fn run(route: &Route, ledger: &Ledger, end: Instant) -> Result<()> {
    let client = &Client { route, ledger };
    let repeat = async |case| {
        while Instant::now() < end {
            let next = Instant::now() + Duration::from_secs(1);
            ledger.count_rough();
            let played = timeout(PATIENCE, client.play(case)).await;
            played.context("Keyward did not clear it").flatten().with_context(|| format!("the case {case:?}"))?;
            sleep_until(next).await;
        }
        anyhow::Ok(())
    };
    try_join_all(CASES.map(repeat)).await.map(drop)
}

struct Client<'a> {
    route: &'a Route,
    ledger: &'a Ledger,
}

impl Client<'_> {
    async fn play(&self, case: Case) -> Result<()> {
        let Self { route, ledger } = self;
        match case {
            Case::SilentClient => {
                ledger.count_unfinished_head();
                drain(TcpStream::connect(("127.0.0.1", route.proxy)).await?).await;
            }
            Case::StalledHandshake => {
                ledger.count_unfinished_head();
                let mut tcp = route.tunnel(HOST, false).await?;
                // The start of a TLS record.
                tcp.write_all(&[22, 3, 1, 2, 0]).await?;
                drain(tcp).await;
            }
            Case::StalledHead => {
                ledger.count_unfinished_head();
                let mut tls = route.open(HOST, false, false).await?;
                tls.write_all(b"GET /v1/allowed/never HTTP/1.1\r\nHo").await?;
                drain(tls).await;
            }
            Case::SlowUpload => {
                let mut tls = self.upload(Expected::Allow, "rough/sink", SHORT as u64).await?;
                for _ in 1..SHORT {
                    sleep(DRIP).await;
                    tls.write_all(b" ").await?;
                }
                read_head(&mut tls, &mut Vec::with_capacity(4096), 200).await?;
            }
            Case::StalledUpload => _ = drain(self.upload(Expected::Allow, "rough/sink", LONG).await?).await,
            Case::StalledUnderBodyRule => {
                _ = drain(self.upload(Expected::NoVerdict, "backend/read", 1 << 20).await?).await
            }
            Case::LeavesMidUpload => {
                let mut tls = self.upload(Expected::Allow, "rough/silent", LONG).await?;
                tls.write_all(&vec![b' '; 64 << 10]).await?;
            }
            Case::LeavesUnderBodyRule => {
                let mut tls = self.upload(Expected::NoVerdict, "backend/read", 1 << 20).await?;
                tls.write_all(&vec![b' '; 512 << 10]).await?;
            }
            Case::LeavesMidDownload => _ = self.download("long").await?.read_exact(&mut vec![0; 64 << 10]).await?,
            Case::Http2LeavesMidDownload => {
                let mut http2 = Http2::open(route, &self.call("slow").1).await?;
                http2.begin_distinct(0).await?.await?.body_mut().data().await.context("no body")??;
            }
            Case::StopsReading => {
                let tls = self.download("long").await?;
                sleep(SILENCE * 3).await;
                ensure!(drain(tls).await < LONG / 2, "the download outlived `limits.silence`");
            }
            Case::HalfClosedClient => {
                let mut tls = self.download("stalls").await?;
                tls.shutdown().await?;
                drain(tls).await;
            }
            Case::SlowOrigin => {
                let (mut tls, (number, call)) = (route.open(HOST, false, false).await?, self.call("slow"));
                ledger.answered(number, status_of(&mut tls, route, &call).await?);
            }
            Case::BrokenOrigin(how) => {
                let answer = status_of(&mut route.open(HOST, false, false).await?, route, &self.call(how).1).await;
                ensure!(!matches!(answer, Ok(200)), "a broken answer arrived as a whole one");
            }
            Case::Http2StalledOrigin => {
                let (_, call) = self.call("stalls");
                let answer = Http2::open(route, &call).await?.exchange(&call).await;
                ensure!(answer.is_err(), "a broken answer arrived as a whole one");
            }
            Case::DeafOrigin => {
                let mut tls = self.upload(Expected::Allow, "rough/deaf", LONG).await?;
                let sent = copy(&mut repeat(b' ').take(LONG - 1), &mut tls).await;
                ensure!(sent.is_err(), "Keyward took a whole body that the origin did not read");
            }
        }
        Ok(())
    }

    fn call(&self, how: &'static str) -> (usize, Call) {
        let number = self.ledger.enter(Expected::Allow, how);
        (number, Call::get(format!("/v1/rough/{how}/{number}")))
    }

    /// A connection on which the answer has begun.
    async fn download(&self, how: &'static str) -> Result<Tls> {
        let mut tls = self.route.open(HOST, false, false).await?;
        tls.write_all(&self.route.head(HOST, &self.call(how).1, "")).await?;
        read_head(&mut tls, &mut Vec::with_capacity(4096), 200).await?;
        Ok(tls)
    }

    /// A connection on which one byte of the body is sent. Keyward's invitation shows that it has the request.
    async fn upload(&self, expected: Expected, folder: &'static str, length: u64) -> Result<Tls> {
        let mut tls = self.route.open(HOST, false, false).await?;
        let head = format!(
            "POST /v1/{folder}/{} HTTP/1.1\r\nHost: {HOST}:{}\r\nContent-Type: application/json\r\n\
             Content-Length: {length}\r\nExpect: 100-continue\r\n\r\n",
            self.ledger.enter(expected, folder),
            self.route.origin
        );
        tls.write_all(head.as_bytes()).await?;
        read_head(&mut tls, &mut Vec::with_capacity(4096), 100).await?;
        tls.write_all(b"{").await?;
        Ok(tls)
    }
}

/// Reads until Keyward closes or resets the connection, and returns how much came.
async fn drain(mut io: impl AsyncRead + Unpin) -> u64 {
    let (mut buffer, mut total) = (vec![0; 16 << 10], 0);
    while let Ok(length @ 1..) = io.read(&mut buffer).await {
        total += length as u64;
    }
    total
}
