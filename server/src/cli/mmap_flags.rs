//! `--mmap` and `--no-mmap`.

#[derive(clap::Args)]
#[command(next_help_heading = "Loading")]
pub struct MmapFlags {
    /// Run from a packed copy of the weights that is mapped, and kept for the next start [default: if they do not fit in memory]
    #[arg(long, overrides_with = "no_mmap")]
    mmap: bool,
    /// Refuse a model that does not fit in memory, and write no such copy
    #[arg(long, overrides_with = "mmap")]
    no_mmap: bool,
}

impl MmapFlags {
    /// None leaves the choice to Tallow.
    pub fn mmap(&self) -> Option<bool> {
        (self.mmap || self.no_mmap).then_some(self.mmap)
    }
}
