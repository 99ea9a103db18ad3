//! Shows progress: a bar on a terminal, and elsewhere a log line for each tenth of a large file.

use std::io::{IsTerminal, stderr};
use std::sync::{Mutex, PoisonError};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tallow::{Download, Options, Progress};

const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
const MIN_BYTES_PER_LINE: u64 = 16 << 20;

/// The default options, with downloads shown.
pub fn options() -> Options {
    let mut options = Options::default();
    options.progress = Progress::new(listener());
    options
}

pub fn listener() -> impl Fn(Download) + Send + Sync {
    let show = bars("downloading");
    move |Download { file, done, total, .. }| show(file, done, total)
}

/// A callback that shows progress on one file after another. It takes a file's name, its bytes done and its total
/// bytes. `doing` is the verb for log lines, such as "downloading".
pub fn bars(doing: &'static str) -> impl Fn(&str, u64, u64) + Send + Sync {
    let shown = Mutex::new(None);
    move |file, done, total| show(&mut shown.lock().unwrap_or_else(PoisonError::into_inner), doing, file, done, total)
}

/// `shown` is the bar of the file that was last reported. Without a terminal the bar is not drawn, but its position
/// still decides when the next log line is due.
fn show(shown: &mut Option<ProgressBar>, doing: &str, file: &str, done: u64, total: u64) {
    let name = file.escape_debug().to_string();
    let is_new = shown.as_ref().is_none_or(|bar| bar.message() != name);
    let bar = match shown {
        Some(bar) if !is_new => bar,
        _ => {
            let style = ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
            shown.insert(ProgressBar::new(total).with_style(style).with_message(name.clone()).with_position(done))
        }
    };
    let step = (total / 10).max(MIN_BYTES_PER_LINE);
    if !stderr().is_terminal() && (is_new || done / step > bar.position() / step) {
        tracing::info!("{doing} {name}: {} of {}", HumanBytes(done), HumanBytes(total));
    }
    bar.set_position(done);
    if done >= total {
        bar.finish_and_clear();
    }
}
