//! `/metrics`, in Prometheus's text format. No label holds what an agent can choose.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;

use crate::app::App;
use crate::approval::Status;
use crate::audit::{Counts, DURATIONS, Figures};

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// Each sample has what follows the name: a suffix, labels, or nothing.
    fn family(
        &mut self,
        (name, kind): (&str, &str),
        help: &str,
        samples: impl IntoIterator<Item = (String, impl Display)>,
    ) {
        self.0 += &format!("# HELP keyward_{name} {help}\n# TYPE keyward_{name} {kind}\n");
        self.0.extend(samples.into_iter().map(|(rest, value)| format!("keyward_{name}{rest} {value}\n")));
    }

    fn counter<'a>(
        &mut self,
        (name, label): (&str, &str),
        help: &str,
        samples: impl IntoIterator<Item = (&'a str, impl Display)>,
    ) {
        self.family(
            (name, "counter"),
            help,
            samples.into_iter().map(|(own, value)| (format!("{{{label}=\"{own}\"}}"), value)),
        );
    }

    fn gauge(&mut self, name: &str, help: &str, value: usize) {
        self.family((name, "gauge"), help, [(String::new(), value)]);
    }
}

pub async fn metrics(State(app): State<Arc<App>>) -> String {
    let Figures { decisions, errors, bytes_up, bytes_down, scrubbed, durations, total_ms } =
        app.tally.since_start.lock().clone();
    let (Counts { allowed, asked, refused }, mut text) = (decisions, Exposition::default());
    text.counter(
        ("requests_total", "decision"),
        "Requests that have ended.",
        [("allow", allowed), ("ask", asked), ("deny", refused)],
    );
    text.counter(("errors_total", "error"), "Requests that were refused, failed or were abandoned.", errors);
    text.counter(("body_bytes_total", "direction"), "Bytes of bodies.", [("up", bytes_up), ("down", bytes_down)]);
    text.family(("scrubbed_total", "counter"), "Credentials that were found in answers.", [(String::new(), scrubbed)]);

    let buckets = DURATIONS.into_iter().zip(durations).scan(0, |so_far, (bound, count)| {
        *so_far += count;
        Some((format!("_bucket{{le=\"{}\"}}", bound as f64 / 1e3), *so_far as f64))
    });
    let count = decisions.total() as f64;
    let totals = [("_bucket{le=\"+Inf\"}", count), ("_sum", total_ms as f64 / 1e3), ("_count", count)];
    let samples = buckets.chain(totals.map(|(suffix, value)| (suffix.into(), value)));
    text.family(
        ("request_duration_seconds", "histogram"),
        "From a request's first byte to its answer's last.",
        samples,
    );

    let open = app.approvals.ledger.list(|question| question.status() == Status::Pending).len();
    text.gauge("open_questions", "Questions that wait for a person.", open);
    text.gauge("leases", "Live leases.", app.leases.count());
    text.gauge("suspensions", "Scopes and subjects that are suspended.", app.suspensions.list().len());
    text.gauge("policy_loaded", "0 while the saved policy does not load.", app.policy.error().is_none().into());
    text.gauge("store_reachable", "0 while this node cannot reach PostgreSQL.", app.store.is_reachable().into());
    text.gauge(
        "audit_writable",
        "0 while the audit log cannot be written.",
        (!app.tally.is_failing.load(Relaxed)).into(),
    );
    text.0
}
