//! The roofline: multiply-adds a second against multiply-adds per byte, both on log scales.

use serde_json::Value;
use tallow::bench::Ceilings;

use super::{number, text};

const COLOURS: [&str; 6] = ["#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#666666"];
/// The powers of ten that the horizontal axis spans.
const INTENSITIES: (i32, i32) = (-1, 3);
/// The left, top, right and bottom edges of the plot, in the SVG's units.
const PLOT: [f64; 4] = [70.0, 40.0, 620.0, 420.0];
const WIDTH: f64 = 1060.0;
/// The height of a line in the key.
const LINE: f64 = 16.0;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace(char::is_control, " ")
}

/// Draws the tests' JSON `results` as SVG. Each op has a number at its point and a line in the key.
pub fn draw(title: &str, ceilings: &Ceilings, results: &[Value]) -> String {
    let [left, top, right, bottom] = PLOT;
    let [bytes, integer, float] = [ceilings.bytes, ceilings.integer_macs, ceilings.float_macs].map(|rate| rate / 1e9);
    let highest = (1.2 * integer.max(float)).log10().ceil() as i32;
    let along = |value: f64, (low, high): (i32, i32)| {
        ((value.log10() - f64::from(low)) / f64::from(high - low)).clamp(0.0, 1.0)
    };
    let x = |intensity: f64| left + (right - left) * along(intensity, INTENSITIES);
    let y = |rate: f64| bottom - (bottom - top) * along(rate, (highest - 3, highest));
    let label = |x: f64, y: f64, anchor: &str, words: &str| {
        format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{}</text>"#, escape(words))
    };

    let mut parts = vec![r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned()];
    parts.push(format!(r#"<g font-size="15">{}</g>"#, label(left, top - 14.0, "start", title)));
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
    let mut key_y = top;
    let mut op_number = 0;
    for (result, colour) in results.iter().zip(COLOURS.iter().cycle()) {
        key_y += LINE;
        parts.push(format!(
            r#"<g fill="{colour}">{}"#,
            label(right + 14.0, key_y, "start", &format!("● {}", text(&result["test"])))
        ));
        for op in result["ops"].as_array().into_iter().flatten() {
            let rate = number(&op["rates"]["gmac_per_second"]);
            let traffic = number(&op["rates"]["gb_per_second"]);
            let share = number(&op["share"]);
            let name = format!("{} {}", text(&op["op"]), text(&op["detail"]));
            let described = format!("{}: {:.1}% of the time", name.trim_end(), 100.0 * share);
            key_y += LINE;
            // An op with no multiply-adds has no place on the plot.
            if rate == 0.0 {
                parts.push(label(right + 48.0, key_y, "start", &described));
                continue;
            }
            op_number += 1;
            parts.push(label(right + 42.0, key_y, "end", &op_number.to_string()));
            parts.push(label(right + 48.0, key_y, "start", &described));
            let x = x(rate / traffic);
            let y = y(rate);
            let radius = 2.5 + 9.0 * share.sqrt();
            let title = format!("<title>{}: {rate:.0} GMAC/s</title>", escape(&name));
            parts.push(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius:.1}" opacity="0.5">{title}</circle>"#));
            // A test's matmuls lie close together, so their numbers go round the points.
            let (sin, cos) = (2.4 * f64::from(op_number)).sin_cos();
            let distance = radius + 12.0;
            let [end_x, end_y] = [x + cos * (distance - 6.0), y + sin * (distance - 6.0)];
            parts.push(format!(r#"<path d="M{x:.1} {y:.1}L{end_x:.1} {end_y:.1}" stroke="{colour}"/>"#));
            parts.push(label(x + cos * distance, y + sin * distance + 4.0, "middle", &op_number.to_string()));
        }
        parts.push("</g>".into());
    }
    let height = (key_y + LINE).max(bottom + 50.0);
    let head = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
    );
    format!("{head}\n{}\n</svg>\n", parts.join("\n"))
}
