//! Which names are those of models in an Ollama registry.

use std::fmt;

use super::after_hub;

const OLLAMAS_HOSTS: [&str; 2] = ["registry.ollama.ai", "ollama.com"];

/// `name[:tag]` or `host/owner/name[:tag]`, whose parts are safe in a URL. `owner/name` alone is on Hugging Face.
#[derive(Debug, PartialEq, Eq)]
pub struct RegistryName {
    /// None for Ollama's own registry.
    pub(super) host: Option<String>,
    /// `owner/name`.
    pub(super) repository: String,
    pub(super) tag: String,
}

impl RegistryName {
    /// None for a name on Hugging Face, and for one that looks like a path.
    pub fn parse(text: &str) -> Option<RegistryName> {
        if after_hub(text).is_some() {
            return None;
        }
        let (host, owner, last) = match Vec::from_iter(text.split('/'))[..] {
            [last] => (None, "library", last),
            [host, last] if OLLAMAS_HOSTS.contains(&host) => (None, "library", last),
            [host, owner, last] if OLLAMAS_HOSTS.contains(&host) => (None, owner, last),
            [host, owner, last] if host.contains(['.', ':']) => (Some(host), owner, last),
            _ => return None,
        };
        let (name, tag) = last.split_once(':').unwrap_or((last, "latest"));
        let is_safe = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let parts_are_safe =
            [owner, name, tag].into_iter().chain(host.iter().flat_map(|host| host.split(':'))).all(is_safe);
        // A dot in a model's name is part of a version, as in `llama3.2`. One letter and a colon is a drive.
        let has_extension = last.split('.').skip(1).any(|rest| rest.starts_with(char::is_alphabetic));
        let is_path = has_extension || name.len() == 1;
        (parts_are_safe && !is_path).then(|| RegistryName {
            host: host.map(str::to_owned),
            repository: format!("{owner}/{name}"),
            tag: tag.to_owned(),
        })
    }

    /// Whether it is in Ollama's own registry.
    pub fn is_ollamas(&self) -> bool {
        self.host.is_none()
    }
}

impl fmt::Display for RegistryName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.repository.trim_start_matches("library/"), self.tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registry_names_are_told_from_hub_names_and_paths() {
        for (text, expected) in [
            ("qwen3:8b", " library/qwen3 8b"),
            ("llama3.2", " library/llama3.2 latest"),
            ("qwen2.5-coder:1.5b-base-q4_K_M", " library/qwen2.5-coder 1.5b-base-q4_K_M"),
            ("ollama.com/owner/name:v0.3", " owner/name v0.3"),
            ("localhost:5000/owner/name", "localhost:5000 owner/name latest"),
        ] {
            let RegistryName { host, repository, tag } = RegistryName::parse(text).unwrap();
            assert_eq!(format!("{} {repository} {tag}", host.unwrap_or_default()), expected);
        }
        let others =
            ["owner/name:tag", "hf.co/owner/name", "model.guff", "m.Q4_0.gguf", "./model", "../a/model", "/a/model"];
        let more = ["models/qwen/small", "C:model", r"models\qwen", "~model", "", "name:", "a b", "ab:c:d", "ab?x"];
        for text in others.into_iter().chain(more) {
            assert_eq!(RegistryName::parse(text), None, "{text}");
        }
    }
}
