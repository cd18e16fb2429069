//! A report as one page, which has no script and loads nothing.

use super::{Report, Table};

const STYLE: &str = "\
:root{color-scheme:light dark}\
body{font:15px/1.5 system-ui,sans-serif;max-width:52rem;margin:2rem auto;padding:0 1rem;overflow-wrap:anywhere}\
h1{font-size:1.3rem;border-left:.4rem solid #c0392b;padding-left:.7rem}h1.pass{border-color:#27834a}\
h2{font-size:1.05rem;margin-top:2rem}table{border-collapse:collapse;font-variant-numeric:tabular-nums}\
th{overflow-wrap:normal}th,td{padding:.2rem .7rem;text-align:right;border-bottom:1px solid #8884}th:first-child,td:first-child{text-align:left}\
svg{width:100%;height:auto}text{font-size:12px;fill:currentColor}line{stroke:#8886}polyline{fill:none;stroke-width:1.5}";
const COLOURS: [&str; 4] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"];
/// A plot's area, in a picture of 800 by 260.
const LEFT: f64 = 60.0;
const WIDTH: f64 = 720.0;
const BOTTOM: f64 = 220.0;
const HEIGHT: f64 = 190.0;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn tag(name: &str, text: &str) -> String {
    format!("<{name}>{}</{name}>", escape(text))
}

fn label((x, y): (f64, f64), anchor: &str, text: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>", escape(text))
}

/// `draw` is given the height of each value.
fn plot(title: &str, most: f64, draw: impl FnOnce(&dyn Fn(f64) -> f64) -> String) -> String {
    let unit = 10_f64.powf(most.max(1.0).log10().floor());
    let top = (most.max(1.0) / unit).ceil() * unit;
    let y = |value: f64| BOTTOM - value / top * HEIGHT;
    let rule = |value: f64| {
        let line = format!(
            "<line x1=\"{LEFT}\" x2=\"{}\" y1=\"{1:.1}\" y2=\"{1:.1}\"/>",
            LEFT + WIDTH,
            y(value)
        );
        line + &label((LEFT - 6.0, y(value) + 4.0), "end", &value.to_string())
    };
    let rules = [0.0, top / 2.0, top].map(rule).concat();
    format!(
        "{}<svg viewBox=\"0 0 800 260\" role=\"img\">{}{rules}{}</svg>",
        tag("h2", title),
        tag("title", title),
        draw(&y)
    )
}

fn waits(report: &Report) -> String {
    let all = || report.named_epochs().map(|(_, epoch)| &epoch.waits_seconds);
    let (most_ms, steps) = (
        all().flatten().fold(0.0, |most, wait| f64::max(most, wait * 1e3)),
        all().map(Vec::len).max().unwrap_or(0),
    );
    plot("How long each step waited for its batch, in ms", most_ms, |y| {
        let mut drawn = label((LEFT, BOTTOM + 18.0), "start", "step 1")
            + &label((LEFT + WIDTH, BOTTOM + 18.0), "end", &format!("step {steps}"));
        for (((name, epoch), colour), place) in report.named_epochs().zip(COLOURS).zip(0..) {
            let x = |step: u32| LEFT + WIDTH * f64::from(step) / (steps.max(2) - 1) as f64;
            let points = epoch
                .waits_seconds
                .iter()
                .zip(0..)
                .map(|(wait, step)| format!("{:.1},{:.1} ", x(step), y(wait * 1e3)));
            let key = LEFT + f64::from(place) * WIDTH / 4.0;
            drawn += &format!(
                "<polyline stroke=\"{colour}\" points=\"{}\"/>",
                points.collect::<String>()
            );
            drawn += &format!(
                "<rect x=\"{key}\" y=\"4\" width=\"12\" height=\"12\" fill=\"{colour}\"/>"
            );
            drawn += &label((key + 18.0, 14.0), "start", &name);
        }
        drawn
    })
}

fn bars(title: &str, values: &[(String, f64)]) -> String {
    let width = WIDTH / values.len().max(1) as f64;
    plot(title, values.iter().map(|it| it.1).fold(0.0, f64::max), |y| {
        let bar = |((name, value), place): (&(String, f64), u32)| {
            let (middle, top) = (LEFT + width * (f64::from(place) + 0.5), y(*value));
            let shape = format!(
                "<rect x=\"{:.1}\" y=\"{top:.1}\" width=\"{:.1}\" height=\"{:.1}\" fill=\"{}\"/>",
                middle - width * 0.35,
                width * 0.7,
                BOTTOM - top,
                COLOURS[0]
            );
            shape
                + &label((middle, BOTTOM + 18.0), "middle", name)
                + &label((middle, top - 4.0), "middle", &value.to_string())
        };
        values.iter().zip(0..).map(bar).collect()
    })
}

fn table(Table { title, rows }: &Table) -> String {
    let row = |(cells, number): (&Vec<String>, u32)| {
        let cells = cells.iter().map(|cell| tag(if number == 0 { "th" } else { "td" }, cell));
        format!("<tr>{}</tr>", cells.collect::<String>())
    };
    format!(
        "{}<table>{}</table>",
        tag("h2", title),
        rows.iter().zip(0..).map(row).collect::<String>()
    )
}

/// The page.
pub fn page(report: &Report) -> String {
    let class = if report.passed { "pass" } else { "fail" };
    let mut body = format!("<h1 class=\"{class}\">{}</h1>", escape(&report.headline()));
    body.extend(report.setting().iter().map(|line| tag("p", line)));
    for finding in &report.findings {
        let fixes: String = finding.fixes.iter().map(|fix| tag("li", fix)).collect();
        body += &format!(
            "{}{}<ol>{fixes}</ol>",
            tag("h2", &format!("Cause: {}", finding.cause.name())),
            tag("p", &finding.evidence)
        );
    }
    let ratios: Vec<_> =
        report.named_epochs().map(|(name, epoch)| (name, (epoch.ratio * 100.0).floor())).collect();
    let sizes: Vec<_> = report.survey.classes().map(|(name, files)| (name, files as f64)).collect();
    body += &[
        bars("Speed, in % of that on synthetic data", &ratios),
        waits(report),
        bars("Files by size", &sizes),
    ]
    .concat();
    body.extend(report.tables().iter().map(table));
    body += &format!(
        "<ul>{}</ul>",
        report.advice().map(|advice| tag("li", &advice)).collect::<String>()
    );
    let title = tag("title", &format!("SluiceFS doctor: {} on {}", report.path, report.host));
    format!(
        "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\
         {title}<style>{STYLE}</style></head><body>{body}</body></html>\n"
    )
}
