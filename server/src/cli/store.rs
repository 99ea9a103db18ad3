//! `tallow pull`, `list`, `show` and `rm`.

use anyhow::Result;
use indicatif::DecimalBytes;
use tallow::{Catalog, CatalogOptions, Device};

use super::{note, print, progress};
use crate::api::ollama;

#[derive(clap::Args)]
pub struct Name {
    /// The model's name or digest
    name: String,
}

#[derive(clap::Args)]
pub struct Repository {
    /// A Hugging Face repository, as owner/name[:quant]
    name: String,
}

pub fn catalog() -> Result<Catalog> {
    let mut settings = CatalogOptions::default();
    // Nothing is loaded, so no GPU is needed.
    settings.options.device = Device::Cpu;
    Ok(Catalog::open(settings)?)
}

pub fn pull(Repository { name }: Repository) -> Result<()> {
    let name = if name.matches('/').count() == 1 { format!("hf.co/{name}") } else { name };
    let entry = catalog()?.pull(&name, progress::listener())?;
    note(format_args!("pulled {} ({})", entry.name, DecimalBytes(entry.bytes)));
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

pub fn show(Name { name }: Name) -> Result<()> {
    let catalog = catalog()?;
    let entry = catalog.find(&name)?;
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
