//! The roofline: multiply-adds a second against multiply-adds per byte, both on log scales.

use serde_json::Value;
use tallow::bench::Ceilings;

use super::{number, text};

const COLOURS: [&str; 6] = ["#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#666666"];
/// The powers of ten that the horizontal axis spans.
const INTENSITIES: (i32, i32) = (-1, 3);
/// The left, top, right and bottom edges of the plot, in the SVG's units.
const PLOT: [f64; 4] = [70.0, 20.0, 620.0, 400.0];

/// Draws the tests' JSON `results` as SVG. Their test and op names hold no markup, so nothing is escaped.
pub fn draw(ceilings: &Ceilings, results: &[Value]) -> String {
    let [left, top, right, bottom] = PLOT;
    let [bytes, integer, float] = [ceilings.bytes, ceilings.integer_macs, ceilings.float_macs].map(|rate| rate / 1e9);
    let highest = (1.2 * integer.max(float)).log10().ceil() as i32;
    let along = |value: f64, (low, high): (i32, i32)| {
        ((value.log10() - f64::from(low)) / f64::from(high - low)).clamp(0.0, 1.0)
    };
    let x = |intensity: f64| left + (right - left) * along(intensity, INTENSITIES);
    let y = |rate: f64| bottom - (bottom - top) * along(rate, (highest - 3, highest));
    let label = |x: f64, y: f64, anchor: &str, words: &str| {
        format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{words}</text>"#)
    };

    let mut parts = vec![r#"<rect width="800" height="450" fill="white"/>"#.to_owned()];
    for value in (INTENSITIES.0..=INTENSITIES.1).map(|power| 10f64.powi(power)) {
        parts.push(format!(r##"<path d="M{:.0} {top}V{bottom}" stroke="#ddd"/>"##, x(value)));
        parts.push(label(x(value), bottom + 16.0, "middle", &value.to_string()));
    }
    for value in (highest - 3..=highest).map(|power| 10f64.powi(power)) {
        parts.push(format!(r##"<path d="M{left} {:.0}H{right}" stroke="#ddd"/>"##, y(value)));
        parts.push(label(left - 6.0, y(value) + 4.0, "end", &value.to_string()));
    }
    parts.push(label(
        (left + right) / 2.0,
        bottom + 38.0,
        "middle",
        &format!("multiply-adds per byte, at {bytes:.0} GB/s"),
    ));
    parts.push(format!(r#"<g transform="rotate(-90)">{}</g>"#, label(-(top + bottom) / 2.0, 20.0, "middle", "GMAC/s")));
    for (name, peak) in [("int8", integer), ("f32", float)] {
        let start = 10f64.powi(INTENSITIES.0).max(10f64.powi(highest - 3) / bytes);
        let line = format!("M{:.0} {:.0}L{:.0} {:.0}H{right}", x(start), y(start * bytes), x(peak / bytes), y(peak));
        parts.push(format!(r#"<path d="{line}" fill="none" stroke="black"/>"#));
        parts.push(label(right - 4.0, y(peak) - 5.0, "end", &format!("{name}: {peak:.0}")));
    }
    let gmacs = |op: &Value| number(&op["rates"]["gmac_per_second"]);
    for ((row, result), colour) in results.iter().enumerate().zip(COLOURS.iter().cycle()) {
        let legend =
            label(right + 14.0, top + 14.0 + 18.0 * row as f64, "start", &format!("● {}", text(&result["test"])));
        parts.push(format!(r#"<g fill="{colour}">{legend}"#));
        for op in result["ops"].as_array().into_iter().flatten().filter(|op| gmacs(op) > 0.0) {
            let rate = gmacs(op);
            let traffic = number(&op["rates"]["gb_per_second"]);
            let x = x(rate / traffic);
            let y = y(rate);
            let radius = 2.5 + 9.0 * number(&op["share"]).sqrt();
            let title = format!("<title>{} {}: {rate:.0} GMAC/s</title>", text(&op["op"]), text(&op["detail"]));
            parts.push(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius:.1}" opacity="0.6">{title}</circle>"#));
            if op["op"] != "matmul" {
                parts.push(label(x + radius + 2.0, y + 12.0, "start", text(&op["op"])));
            }
        }
        parts.push("</g>".into());
    }
    let head =
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 450" font-family="sans-serif" font-size="12">"#;
    format!("{head}\n{}\n</svg>\n", parts.join("\n"))
}
