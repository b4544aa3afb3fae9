//! The results, as Markdown tables and one chart.

use std::time::Duration;

use crate::load::Sample;
use crate::peers::Kind;
use crate::workloads::{Unit, Workload};

/// Each peer's samples, one for each round. The first peer is the one that the others are compared with.
pub type Results = Vec<(Kind, Vec<Sample>)>;

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0
}

/// In milliseconds, of latencies that are sorted.
pub fn percentile(latencies: &[Duration], percent: usize) -> f64 {
    latencies.get(latencies.len() * percent / 100).map_or(f64::NAN, |latency| latency.as_secs_f64() * 1e3)
}

fn figure(unit: Unit, samples: &[Sample]) -> f64 {
    median(samples.iter().map(|sample| unit.of(sample)))
}

pub fn number(value: f64) -> String {
    match value.round() as u64 {
        ..100 => format!("{value:.1}"),
        whole @ ..1000 => whole.to_string(),
        whole @ ..1_000_000 => format!("{},{:03}", whole / 1000, whole % 1000),
        whole => format!("{},{:03},{:03}", whole / 1_000_000, whole / 1000 % 1000, whole % 1000),
    }
}

pub fn table(workload: &Workload, results: &Results) -> String {
    let (unit, (first, own)) = (workload.unit, &results[0]);
    let mut table = format!(
        "### {}\n\n| | {} | {} ÷ this (range) | Per second | p50, ms | p99, ms | MiB resident |\n| --- |{}\n",
        workload.title,
        unit.name(),
        first.name(),
        " ---: |".repeat(6)
    );
    for (kind, samples) in results {
        let ratios = || own.iter().zip(samples).map(|(own, other)| unit.of(own) / unit.of(other));
        let (least, most) = (ratios().fold(f64::MAX, f64::min), ratios().fold(0.0, f64::max));
        let ratio =
            if kind == first { String::new() } else { format!("{:.2} ({least:.2}–{most:.2})", median(ratios())) };
        let timed = |cell: &dyn Fn(&Sample) -> f64, show: fn(f64) -> String| {
            // A turn has too few large transfers for percentiles.
            if unit != Unit::PerCpuSecond { String::new() } else { show(median(samples.iter().map(cell))) }
        };
        let latency = |percent: usize| timed(&|sample| percentile(&sample.latencies, percent), |ms| format!("{ms:.3}"));
        let rate = match unit {
            Unit::MibPerCpuSecond => number(figure(Unit::MibPerSecond, samples)),
            _ => timed(&|sample| sample.operations / sample.seconds, number),
        };
        let resident = median(samples.iter().map(|sample| sample.resident_kib / 1024.0));
        let cells = [
            kind.name(),
            &number(figure(unit, samples)),
            &ratio,
            &rate,
            &latency(50),
            &latency(99),
            &format!("{resident:.0}"),
        ];
        table += &format!("| {} |\n", cells.join(" | "));
    }
    table
}

/// A panel of bars for each workload, two to a row.
pub fn chart(panels: &[(&Workload, Results)]) -> String {
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 880 {}' font-family='sans-serif' font-size='12' fill='#222'>\n\
         <rect width='100%' height='100%' fill='white'/>\n",
        panels.len().div_ceil(2) * 190 + 10
    );
    for (place, (workload, results)) in panels.iter().enumerate() {
        let (left, top) = (20 + place % 2 * 440, 26 + place / 2 * 190);
        svg += &format!("<text x='{left}' y='{top}' font-size='14' font-weight='bold'>{}</text>\n", workload.title);
        svg += &format!("<text x='{left}' y='{}' fill='#666'>{}</text>\n", top + 17, workload.unit.name());
        let mut bars: Vec<_> = results.iter().map(|(kind, samples)| (*kind, figure(workload.unit, samples))).collect();
        bars.sort_by(|a, b| b.1.total_cmp(&a.1));
        for (row, (kind, value)) in bars.iter().enumerate() {
            let (y, width) = (top + 28 + row * 21, value / bars[0].1 * 260.0);
            let colour = if *kind == Kind::Keyward { "#0b62d6" } else { "#b9c0ca" };
            svg += &format!(
                "<text x='{left}' y='{0}'>{1}</text><rect x='{2}' y='{y}' width='{width:.1}' height='16' fill='{colour}'/><text x='{3:.1}' y='{0}'>{4}</text>\n",
                y + 12,
                kind.name(),
                left + 80,
                left as f64 + 86.0 + width,
                number(*value)
            );
        }
    }
    svg + "</svg>\n"
}
