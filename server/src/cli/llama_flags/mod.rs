//! Lets a llama-server command line start Tallow unchanged. Each of its flags is rewritten to Tallow's, or dropped because
//! it has no effect here, or refused with a way out.

mod tables;

use std::ffi::OsString;

use anyhow::{Result, bail};
use tables::{IGNORED_SWITCHES, IGNORED_WITH_STATE, IGNORED_WITH_VALUE, REFUSED, RENAMED, STATES};

fn listed(table: &str, word: &str) -> bool {
    table.split(' ').any(|entry| entry == word)
}

fn is_ignored(flag: &str) -> bool {
    [IGNORED_SWITCHES, IGNORED_WITH_VALUE, IGNORED_WITH_STATE].iter().any(|table| listed(table, flag))
}

/// Whether the flag never reaches the parser.
#[cfg(test)]
pub fn is_taken(flag: &str) -> bool {
    is_ignored(flag)
        || RENAMED.iter().any(|(flags, _)| listed(flags, flag))
        || REFUSED.iter().any(|refused| listed(refused.flags, flag))
}

fn is_single_dash_word(flag: &str) -> bool {
    flag.strip_prefix('-').is_some_and(|name| name.len() > 1 && name.bytes().all(|c| c.is_ascii_alphabetic()))
}

/// A command line that clap can parse, and the flags that were taken out of it.
pub struct Line {
    pub args: Vec<OsString>,
    pub ignored: Vec<String>,
}

pub fn translate(args: impl IntoIterator<Item = OsString>) -> Result<Line> {
    let mut line = Line { args: Vec::new(), ignored: Vec::new() };
    let mut args = args.into_iter().peekable();
    while let Some(arg) = args.next_if(|arg| arg != "--") {
        let text = arg.to_str().unwrap_or_default();
        let (name, attached) = text.split_at(text.find('=').unwrap_or(text.len()));
        // As in llama-server, a long flag may have underscores for its hyphens.
        let flag = &if name.starts_with("--") { name.replace('_', "-") } else { name.to_owned() };
        if let Some((_, own)) = RENAMED.iter().find(|(flags, _)| listed(flags, flag)) {
            line.args.push(format!("{own}{attached}").into());
        } else if let Some(refused) = REFUSED.iter().find(|refused| listed(refused.flags, flag)) {
            let value = attached.strip_prefix('=').map(OsString::from).or_else(|| args.next());
            let number = value.and_then(|value| value.to_str()?.parse().ok());
            if !number.is_some_and(|number| refused.harmless.contains(&number)) {
                bail!("Tallow does not support {flag}. {}.", refused.way_out);
            }
            line.ignored.push(flag.to_owned());
        } else if flag == "--lora-scaled"
            && attached.is_empty()
            && let Some(mut path) =
                args.next_if(|next| next.to_str().is_none_or(|next| super::flags::scaled(next).is_err()))
        {
            // Older versions of llama-server took the scale as a separate argument.
            path.extend([":".into(), args.next().unwrap_or_default()]);
            line.args.extend([flag.into(), path]);
        } else if is_ignored(flag) {
            if attached.is_empty() && listed(IGNORED_WITH_VALUE, flag) && args.next().is_none() {
                bail!("{flag} needs a value.");
            }
            if attached.is_empty() && listed(IGNORED_WITH_STATE, flag) {
                args.next_if(|next| next.to_str().is_some_and(|next| listed(STATES, next)));
            }
            line.ignored.push(flag.to_owned());
        } else if is_single_dash_word(flag) {
            // Clap would read `-mx` as `-m x`.
            bail!("Tallow has no flag {flag}. See --help for those it has.");
        } else if flag != name {
            line.args.push(format!("{flag}{attached}").into());
        } else {
            line.args.push(arg);
        }
    }
    line.args.extend(args);
    Ok(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(line: &str) -> Result<(String, String)> {
        let line = translate(line.split(' ').map(OsString::from))?;
        Ok((line.args.join(" ".as_ref()).into_string().unwrap(), line.ignored.join(" ")))
    }

    #[test]
    fn flags_are_respelled_or_taken_out_with_their_values() {
        for (line, kept, ignored) in [
            ("-hf a/b -np -1 -np=2 -c4096 -n -1", "--model a/b --parallel -1 --parallel=2 -c4096 -n -1", ""),
            ("-fa on -m x -fa -t 2 --flash-attn=off on", "-m x -t 2 on", "-fa -fa --flash-attn"),
            ("-ngl -1 -ub -1 --jinja --split-mode=row x", "--gpu-layers -1 x", "-ub --jinja --split-mode"),
            ("-ctk q8_0 -ctv=q8_0", "--cache-type-k q8_0 --cache-type-v=q8_0", ""),
            ("--top_k=1 --lora_scaled a_b 2 --cache_ram 0 x_y", "--top-k=1 --lora-scaled a_b:2 x_y", "--cache-ram"),
            ("--mirostat 0 --dynatemp-range=0.0 -dev none", "--device none", "--mirostat --dynatemp-range"),
            ("run x -- -fa -np", "run x -- -fa -np", ""),
        ] {
            assert_eq!(translated(line).unwrap(), (kept.to_owned(), ignored.to_owned()));
        }
    }

    #[test]
    fn an_unknown_or_incomplete_flag_is_named() {
        assert!(translated("-mx voice.gguf").unwrap_err().to_string().contains("no flag -mx"));
        assert!(translated("--mirostat 2").unwrap_err().to_string().contains("--mirostat. Use another sampler"));
        assert!(translated("-m x -ub").unwrap_err().to_string().contains("-ub needs a value"));
    }
}
