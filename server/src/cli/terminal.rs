//! The standard streams, which may be closed at any time.

use std::io::{self, Read, Write};

use anyhow::{Context, Result};

/// Writes to standard output at once. Unlike `print!`, it does not panic on a closed pipe.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    let mut out = io::stdout().lock();
    write!(out, "{text}").and_then(|()| out.flush()).context("cannot write to standard output")
}

/// Writes a line to standard error, if that is still open.
pub fn note(line: impl std::fmt::Display) {
    writeln!(io::stderr(), "{line}").ok();
}

pub fn read_stdin() -> Result<String> {
    let mut text = String::new();
    io::stdin().read_to_string(&mut text).context("cannot read standard input as UTF-8 text")?;
    Ok(text)
}

/// Prints rows in columns that are as wide as their widest cells.
pub fn print_table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for row in rows {
        let line = String::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")));
        print(format_args!("{}\n", line.trim_end()))?;
    }
    Ok(())
}
