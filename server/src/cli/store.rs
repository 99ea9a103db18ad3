//! `tallow pull`, `create`, `list`, `show`, `cp` and `rm`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::DecimalBytes;
use tallow::ollama::Modelfile;
use tallow::{Catalog, CatalogOptions, Device, Quant};

use super::{note, print, progress};
use crate::api::ollama;

#[derive(clap::Args)]
pub struct Name {
    /// The model's name or digest
    name: String,
}

#[derive(clap::Args)]
pub struct Show {
    /// The model's name or digest
    name: String,
    /// Print its Modelfile
    #[arg(long)]
    modelfile: bool,
}

#[derive(clap::Args)]
pub struct Pull {
    /// name[:tag] in Ollama's registry, owner/name[:quant] on Hugging Face, or host/owner/name[:tag] in another registry
    name: String,
    /// Use plain HTTP for that other registry
    #[arg(long)]
    insecure: bool,
}

#[derive(clap::Args)]
pub struct Create {
    /// The new model's name
    name: String,
    /// The Modelfile
    #[arg(short, long, default_value = "Modelfile")]
    file: PathBuf,
    /// What its weights become on load: f32, f16, bf16, q8_0, q4_0 or q4_k_m
    #[arg(short, long, value_name = "QUANT", value_parser = |name: &str| name.to_lowercase().parse::<Quant>())]
    quantize: Option<Quant>,
}

#[derive(clap::Args)]
pub struct Copy {
    /// The model's name or digest
    source: String,
    /// Its further name
    destination: String,
}

pub fn catalog() -> Result<Catalog> {
    let mut settings = CatalogOptions::default();
    // Nothing is loaded, so no GPU is needed.
    settings.options.device = Device::Cpu;
    Ok(Catalog::open(settings)?)
}

pub fn pull(Pull { name, insecure }: Pull) -> Result<()> {
    let name = if insecure && !name.contains("://") { format!("http://{name}") } else { name };
    let entry = catalog()?.pull(&name, progress::listener())?;
    note(format_args!("pulled {} ({})", entry.name, DecimalBytes(entry.bytes)));
    Ok(())
}

pub fn create(Create { name, file, quantize }: Create) -> Result<()> {
    let modelfile: Modelfile = tallow::read_text(&file)?.parse().with_context(|| file.display().to_string())?;
    let folder = file.parent().filter(|folder| folder != &Path::new("")).unwrap_or(Path::new("."));
    let entry = catalog()?.create_from(&name, modelfile, folder, quantize, &progress::listener())?;
    note(format_args!("created {} ({})", entry.name, DecimalBytes(entry.bytes)));
    Ok(())
}

pub fn copy(Copy { source, destination }: Copy) -> Result<()> {
    let catalog = catalog()?;
    let original = catalog.find(&source)?;
    let copy = catalog.copy(&original, &destination)?;
    note(format_args!("copied {} to {}", original.name, copy.name));
    Ok(())
}

pub fn list() -> Result<()> {
    let mut rows = vec![["NAME", "ID", "SIZE", "MODIFIED"].map(String::from)];
    rows.extend(catalog()?.list().iter().map(|entry| {
        let modified = jiff::Zoned::try_from(entry.modified).map(|time| time.strftime("%F %R").to_string());
        let name = ollama::tagged(&entry.name).escape_debug().to_string();
        [name, entry.digest[..12].to_owned(), DecimalBytes(entry.bytes).to_string(), modified.unwrap_or_default()]
    }));
    let width = rows.iter().map(|row| row[0].chars().count()).max().unwrap_or(0);
    for [name, id, size, time] in &rows {
        print(format_args!("{name:width$}  {id:12}  {size:>10}  {time}\n"))?;
    }
    Ok(())
}

pub fn show(Show { name, modelfile }: Show) -> Result<()> {
    let catalog = catalog()?;
    let entry = catalog.find(&name)?;
    if modelfile {
        return print(entry.modelfile());
    }
    let info = catalog.info(&entry)?;
    let shown = ollama::describe(&catalog, &entry)?;
    let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let settings = text(&shown["parameters"]);
    let settings =
        settings.lines().filter_map(|line| line.split_once(' ')).map(|(key, rest)| (key, rest.trim().into()));
    let facts = [
        ("name", entry.name.clone()),
        ("path", entry.path.display().to_string()),
        ("architecture", info.architecture),
        ("parameters", text(&shown["details"]["parameter_size"])),
        ("quantization", info.precision),
        ("context length", info.trained_window.to_string()),
        ("embedding length", info.width.to_string()),
    ];
    let system = entry.preset.system.as_ref().map(|system| ("system", format!("{system:?}")));
    for (key, value) in facts.into_iter().chain(settings).chain(system) {
        print(format_args!("{key:<19}{value}\n"))?;
    }
    Ok(())
}

pub fn remove(Name { name }: Name) -> Result<()> {
    let catalog = catalog()?;
    let entry = catalog.find(&name)?;
    catalog.remove(&entry)?;
    note(format_args!("removed {}", entry.name));
    Ok(())
}
