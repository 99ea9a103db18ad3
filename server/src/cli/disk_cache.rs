//! The flags of the prefix cache on disk, and `tallow cache`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use tallow::{Options, disk_cache};

use super::flags::size;
use super::{note, print};

#[derive(clap::Args)]
#[command(next_help_heading = "Cache on disk")]
pub struct DiskCacheFlags {
    /// Keep the prefix cache in this folder too, so that it outlasts restarts. Servers may share one
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that the cache may take there, for all models together [default: 16G]
    #[arg(long, value_name = "SIZE", value_parser = size, requires = "cache_dir")]
    cache_disk: Option<u64>,
}

impl DiskCacheFlags {
    pub fn apply(&self, options: &mut Options) {
        options.cache_dir.clone_from(&self.cache_dir);
        options.cache_disk = self.cache_disk.unwrap_or(options.cache_disk);
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// The folder that the server was given
    #[arg(long, value_name = "DIR", env = "TALLOW_CACHE_DIR", global = true)]
    cache_dir: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Delete all that it holds. Servers that use it may go on running
    Clear,
}

pub fn run(Args { action, cache_dir }: Args) -> Result<()> {
    let folder = cache_dir.context("name the cache's folder with --cache-dir or TALLOW_CACHE_DIR.")?;
    if let Some(Action::Clear) = action {
        note(format_args!("cleared {}", HumanBytes(disk_cache::clear(&folder)?)));
        return Ok(());
    }
    let mut rows = vec![["MODEL", "PAGES", "CHECKPOINTS", "SIZE", "LAST USED"].map(String::from)];
    for model in disk_cache::list(&folder)? {
        let last_used = jiff::Zoned::try_from(model.last_used).map(|time| time.strftime("%F %R").to_string());
        rows.push([
            model.name.escape_debug().to_string(),
            model.pages.to_string(),
            model.checkpoints.to_string(),
            HumanBytes(model.bytes).to_string(),
            last_used.unwrap_or_default(),
        ]);
    }
    let width = rows.iter().map(|row| row[0].chars().count()).max().unwrap_or(0);
    for [name, pages, checkpoints, size, last_used] in &rows {
        print(format_args!("{name:width$}  {pages:>7}  {checkpoints:>11}  {size:>11}  {last_used}\n"))?;
    }
    Ok(())
}
