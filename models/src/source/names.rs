//! What the names of a model's files tell, without opening them.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

/// The small files of a transformers model that are read if they are there.
pub(super) const COMPANIONS: [&str; 15] = [
    "tekken.json",
    "tiktoken.model",
    "modules.json",
    "1_Pooling/config.json",
    "2_Dense/config.json",
    "3_Dense/config.json",
    "sentence_bert_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

/// The weights of sentence-transformers' `Dense` modules, which a model may have beside its own.
pub(super) const DENSE_WEIGHTS: [&str; 2] = ["2_Dense/model.safetensors", "3_Dense/model.safetensors"];

/// The parts of a name such as `model-00002-of-00003.gguf`.
pub(super) struct Shard<'a> {
    pub stem: &'a str,
    pub count: usize,
}

impl Shard<'_> {
    pub fn parse(name: &str) -> Option<Shard<'_>> {
        let number = |digits: &str| digits.parse::<usize>().ok().filter(|number| format!("{number:05}") == digits);
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, index) = rest.rsplit_once('-')?;
        number(index)?;
        Some(Shard { stem, count: number(count)? })
    }

    /// The name of the shard with this number, from 1.
    pub fn sibling(&self, number: usize) -> String {
        format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count)
    }
}

fn lowercase_file_name(file: &str) -> String {
    file.rsplit(['/', '\\']).next().unwrap_or(file).to_lowercase()
}

/// Whether a file is named as a vision projector is.
fn is_projector(file: &str) -> bool {
    file.ends_with(".gguf") && ["mmproj", "projector"].iter().any(|word| lowercase_file_name(file).contains(word))
}

/// Whether a file is a GGUF model, or the first shard of one.
pub fn begins_model(file: &str) -> bool {
    let is_auxiliary = is_projector(file) || lowercase_file_name(file).starts_with("imatrix");
    file.ends_with(".gguf") && !is_auxiliary && Shard::parse(file).is_none_or(|shard| shard.sibling(1) == *file)
}

/// The words that mark the kinds of drafter which are published beside their models.
#[cfg(feature = "hub")]
const DRAFTER_WORDS: [&str; 4] = ["mtp", "eagle3", "dflash", "dspark"];

/// Whether a file is named as a drafter is: by its folder, its first word or its last. Such a word in the middle of a name
/// marks a whole model that has its head inside.
#[cfg(feature = "hub")]
pub(super) fn is_drafter(file: &str) -> bool {
    let name = model_name(Path::new(file)).to_lowercase();
    let words = Vec::from_iter(name.split(['-', '.', '_']));
    let folder = file.rsplit('/').nth(1).map(str::to_lowercase);
    [words.first().copied(), words.last().copied(), folder.as_deref()].into_iter().flatten().any(is_drafter_word)
}

#[cfg(feature = "hub")]
pub(super) fn is_drafter_word(word: &str) -> bool {
    DRAFTER_WORDS.iter().any(|own| own.eq_ignore_ascii_case(word))
}

/// A file's name without shard number and extension, or a folder's name.
pub fn model_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Shard::parse(&name).map_or(name.trim_end_matches(".gguf"), |shard| shard.stem).to_owned()
}

/// The words of a file's name that identify its model: `mmproj-Eyes-2B-F16.gguf` has `eyes` and `2b`.
fn model_words(file: &str) -> Vec<String> {
    let is_precision = |word: &str| {
        let mut rests = ["f", "bf", "fp", "q", "iq"].into_iter().filter_map(|start| word.strip_prefix(start));
        rests.any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    let identifies_model =
        |word: &&str| !is_precision(word) && !matches!(*word, "mmproj" | "projector" | "model" | "gguf");
    lowercase_file_name(file).split(['-', '.']).filter(identifies_model).map(str::to_owned).collect()
}

/// How many words of a model's name a projector's name repeats. It is 0 unless the projector is named after the model.
fn shared_words(projector: &str, model: &str) -> usize {
    let words = model_words(projector);
    if model_words(model).starts_with(&words) { words.len() } else { 0 }
}

/// Chooses among projectors: one that is named after the model, or else one whose name has no model in it. Among
/// equals it prefers 16 bits, which lose nothing that matters.
pub(super) fn best_projector<'a>(model: &str, files: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    files.filter(|file| is_projector(file)).min_by_key(|file| {
        let is_nameless = model_words(file).is_empty();
        let is_16_bits = lowercase_file_name(file).contains("f16");
        (Reverse((shared_words(file, model), is_nameless, is_16_bits)), file.len(), *file)
    })
}

fn entries_of(folder: Option<&Path>) -> impl Iterator<Item = PathBuf> + use<> {
    let folder = folder.map(|folder| if folder.as_os_str().is_empty() { Path::new(".") } else { folder });
    folder.and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The likeliest projector in the same folder as a GGUF file. Only their headers can tell whether it fits.
pub fn projector_beside(file: &Path) -> Option<PathBuf> {
    let model = file.to_string_lossy();
    let paths = Vec::from_iter(entries_of(file.parent()));
    let files = Vec::from_iter(paths.iter().filter_map(|path| path.to_str()));
    let belongs_to_another_model = |projector: &str| {
        let mut models = files.iter().filter(|file| begins_model(file));
        shared_words(projector, &model) == 0 && models.any(|other| shared_words(projector, other) > 0)
    };
    let candidates = files.iter().copied().filter(|file| is_projector(file) && !belongs_to_another_model(file));
    best_projector(&model, candidates).map(PathBuf::from)
}

/// The files that hold a model's weights: a folder's safetensors, a GGUF file's shards, or the file itself.
pub fn weight_files(model: &Path) -> Vec<PathBuf> {
    let is_shard = |path: &Path| Shard::parse(&path.to_string_lossy()).is_some();
    if model.is_dir() {
        entries_of(Some(model)).filter(|file| file.extension().is_some_and(|kind| kind == "safetensors")).collect()
    } else if is_shard(model) {
        entries_of(model.parent()).filter(|file| is_shard(file) && model_name(file) == model_name(model)).collect()
    } else {
        vec![model.to_owned()]
    }
}

/// Every file that loading a model may read, in a fixed order. Not all of them need exist.
pub fn model_files(model: &Path) -> Vec<PathBuf> {
    let mut files = weight_files(model);
    files.sort();
    if model.is_dir() {
        files.push(model.join("config.json"));
        files.extend(COMPANIONS.iter().chain(&DENSE_WEIGHTS).map(|name| model.join(name)));
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_gets_the_projector_that_is_named_after_it() {
        let projectors = [
            "mmproj-F16.gguf",
            "mmproj-eyes-4b-Q8_0.gguf",
            "mmproj-eyes-4b-f16.gguf",
            "mmproj-eyes-4b-tuned-Q8_0.gguf",
            "Eyes-12B.mmproj-model-BF16.gguf",
        ];
        let models = [
            ("other-Q4_K_M.gguf", 0),
            ("eyes-27b-Q4_K_M.gguf", 0),
            ("eyes-4b-Q8_0.gguf", 2),
            ("eyes-4b-qat-IQ4_XS.gguf", 2),
            ("eyes-4b-tuned.Q4_0.gguf", 3),
            ("Q8_0/eyes-12b-Q8_0-00001-of-00002.gguf", 4),
        ];
        for (model, index) in models {
            assert_eq!(best_projector(model, projectors.into_iter()), Some(projectors[index]), "{model}");
        }
    }

    #[test]
    fn a_projector_that_is_named_after_a_neighbour_is_not_taken() {
        let folder = tempfile::tempdir().unwrap();
        let add = |name: &str| {
            let path = folder.path().join(name);
            std::fs::write(&path, "").unwrap();
            path
        };
        let [eyes, other, named] = ["eyes-4b-Q8_0.gguf", "other-Q4_K_M.gguf", "mmproj-eyes-4b-f16.gguf"].map(add);
        assert_eq!(projector_beside(&eyes), Some(named));
        assert_eq!(projector_beside(&other), None);

        // One whose name tells nothing comes before one of a model that is not here, whatever their precision.
        let stranger = add("mmproj-stranger-f16.gguf");
        assert_eq!(projector_beside(&other), Some(stranger));
        let nameless = add("mmproj-Q8_0.gguf");
        assert_eq!(projector_beside(&other), Some(nameless));
    }
}
