//! Allowed, asked and refused requests over time.

use maud::{Markup, html};

use super::parts::{clock, number};
use crate::audit::Counts;

const HEIGHT: f64 = 100.0;
/// One refusal among thousands of requests must still show.
const LEAST_HEIGHT: f64 = 1.5;

fn series(counts: &Counts) -> [(&'static str, &'static str, i64); 3] {
    [("good", "Allowed", counts.allowed), ("warn", "Asked", counts.asked), ("bad", "Refused", counts.refused)]
}

/// `stretches` have their starts, and `each` is their length in words.
pub fn chart(stretches: &[(i64, Counts)], each: &str, ranges: Markup) -> Markup {
    let total = stretches.iter().fold(Counts::default(), |total, (_, counts)| total.plus(counts));
    let most = stretches.iter().map(|(_, counts)| counts.total()).max().unwrap_or(0);
    html! {
        section.panel.chart {
            div.totals {
                @for (tone, name, count) in series(&total) { div class=(tone) { span.quiet { (name) } strong { (number(count)) } } }
                (ranges)
            }
            svg viewBox={ "0 0 " (stretches.len() * 10) " " (HEIGHT) } preserveAspectRatio="none" role="img" aria-label="Requests over time" {
                @for (place, (_, counts)) in stretches.iter().enumerate() { (bar(place, counts, most)) }
            }
            div.axis.quiet {
                @if let Some((start, _)) = stretches.first() { (clock(*start)) }
                span { @if most > 0 { "All agents, at most " (number(most)) " in " (each) } @else { "No requests in this time" } }
                span { "Now" }
            }
        }
    }
}

fn bar(place: usize, counts: &Counts, most: i64) -> Markup {
    let parts = series(counts).into_iter().filter(|(.., count)| *count > 0).scan(HEIGHT, |top, (tone, _, count)| {
        let height = (count as f64 / most as f64 * (HEIGHT - 2.0 * LEAST_HEIGHT)).max(LEAST_HEIGHT);
        *top -= height;
        Some((tone, *top, height))
    });
    html! {
        g {
            title { (series(counts).map(|(_, name, count)| format!("{name}: {}", number(count))).join("\n")) }
            @for (tone, top, height) in parts {
                rect class=(tone) x=(place * 10 + 1) width="8" y=(format!("{top:.1}")) height=(format!("{height:.1}")) {}
            }
        }
    }
}
