//! Lets a llama-server command line start Tallow unchanged. Its single-dash flags are rewritten to long ones, and the
//! flags that have no effect in Tallow are dropped. An unsupported flag that would change answers or protect the server
//! is in none of these tables, and so is refused.

use std::ffi::OsString;

use anyhow::{Result, bail};

const LONG_FORMS: [(&str, &str); 14] = [
    ("-ngl", "--gpu-layers"),
    ("-cmoe", "--cpu-moe"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-md", "--model-draft"),
    ("-hfd", "--model-draft"),
    ("-mm", "--mmproj"),
    ("-ctxcp", "--ctx-checkpoints"),
    ("-np", "--parallel"),
    ("-hf", "--model"),
    ("-hfr", "--model"),
    ("-hff", "--hf-file"),
    ("-to", "--timeout"),
];

const SWITCHES: &str = "--jinja --no-jinja --metrics --slots --no-slots --props --mmap --no-mmap --mlock --warmup \
    --no-warmup -cb --cont-batching -nocb --no-cont-batching -kvu --kv-unified -no-kvu --no-kv-unified -kvo \
    --kv-offload -nkvo --no-kv-offload --repack -nr --no-repack --op-offload --no-op-offload -dio --direct-io -ndio \
    --no-direct-io --no-host --swa-full --context-shift --no-context-shift --cache-idle-slots --no-cache-idle-slots \
    --webui --no-webui --ui --no-ui --no-mmproj --no-mmproj-offload --perf --no-perf --check-tensors \
    --log-disable --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps \
    --embedding --embeddings --rerank --reranking";

const WITH_VALUE: &str = "-ub --ubatch-size \
    -tb --threads-batch --threads-http -sm --split-mode -ts --tensor-split -mg --main-gpu -ot --override-tensor \
    -fitt --fit-target -fitc --fit-ctx -dt --defrag-thold -cram --cache-ram \
    -sps --slot-prompt-similarity --keep --numa --prio --prio-batch --poll --poll-batch -lv \
    --verbosity --log-verbosity --reasoning-format -ngld --gpu-layers-draft --draft-min --draft-p-min";

/// Ignored flags that may be followed by one of [`STATES`]. They took no value in older versions of llama-server.
const WITH_STATE: &str = "-fa --flash-attn -fit --fit --log-colors";
const STATES: &str = "on off auto true false enabled disabled 0 1 -1";

fn listed(table: &str, word: &str) -> bool {
    table.split(' ').any(|entry| entry == word)
}

pub fn is_ignored(flag: &str) -> bool {
    [SWITCHES, WITH_VALUE, WITH_STATE].iter().any(|table| listed(table, flag))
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
        let (flag, attached) = text.split_at(text.find('=').unwrap_or(text.len()));
        if let Some((_, long)) = LONG_FORMS.iter().find(|(short, _)| *short == flag) {
            line.args.push(format!("{long}{attached}").into());
        } else if text == "--lora-scaled"
            && let Some(mut path) =
                args.next_if(|next| next.to_str().is_none_or(|next| super::flags::scaled(next).is_err()))
        {
            // Older versions of llama-server took the scale as a separate argument.
            path.extend([":".into(), args.next().unwrap_or_default()]);
            line.args.extend([arg, path]);
        } else if is_ignored(flag) {
            let value =
                if attached.is_empty() && listed(WITH_VALUE, flag) { args.next() } else { Some(attached.into()) };
            let Some(value) = value else { bail!("{flag} needs a value.") };
            if flag == "--reasoning-format" && (value == "none" || value == "=none") {
                bail!("Tallow always gives reasoning a field of its own. Leave out {flag} none.");
            }
            if attached.is_empty() && listed(WITH_STATE, flag) {
                args.next_if(|next| next.to_str().is_some_and(|next| listed(STATES, next)));
            }
            line.ignored.push(flag.to_owned());
        } else if is_single_dash_word(flag) {
            // Clap would read `-mv` as `-m v`.
            bail!("Tallow has no flag {flag}. See --help for those it has.");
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
            ("run x -- -fa -np", "run x -- -fa -np", ""),
        ] {
            assert_eq!(translated(line).unwrap(), (kept.to_owned(), ignored.to_owned()));
        }
    }

    #[test]
    fn an_unknown_or_incomplete_flag_is_named() {
        assert!(translated("-mv voice.gguf").unwrap_err().to_string().contains("no flag -mv"));
        assert!(translated("--reasoning-format none").is_err() && translated("--reasoning-format auto").is_ok());
        assert!(translated("-m x -ub").unwrap_err().to_string().contains("-ub needs a value"));
    }
}
