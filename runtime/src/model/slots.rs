//! Saving, restoring and erasing slots. Files are read, written and hashed on the caller's thread.

use std::path::Path;
use std::sync::{MutexGuard, PoisonError};

use super::{Inner, Model};
use crate::exec::cache_shape::{Conversion, token_bytes};
use crate::exec::{Placement, Pool, StateLayout};
use crate::kv::saved::{Identity, Opened, Saved, Sizes};
use crate::scheduler::{SlotAction, SlotTask, Submission};
use crate::{Error, Options, Plan, Result, exec};

/// The version of the arithmetic that computes keys, values and states. A slot that was saved under another version is
/// restored as approximate.
///
/// It does not follow the crate's version. Change it only when the same model, device and kernels give other bits,
/// which the test `slots_of_the_present_rounding_are_exact_and_have_this_builds_bits` notices.
const ROUNDING_VERSION: &str = "2";

/// All that decides how a model's keys, values and states are rounded, but for the cache's type.
pub(super) fn arithmetic(options: &Options, plan: &Plan) -> String {
    let arithmetic = format!("{ROUNDING_VERSION} {} {}", options.device, options.kernels.join(" "));
    // A GPU and a CPU round differently.
    match plan.placement {
        Placement::Gpu(split) => format!("{arithmetic} {split}"),
        Placement::Cpu if options.is_for_gpu() => format!("{arithmetic} on the CPU"),
        _ => arithmetic,
    }
}

/// What was written to, or read from, a saved slot's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotFile {
    /// Tokens whose state it holds.
    pub tokens: usize,
    /// Its size.
    pub bytes: u64,
}

impl Model {
    /// Writes what the cache holds of a slot's last stream to `path`, atomically. It waits until the slot is idle.
    pub fn save_slot(&self, slot: usize, path: impl AsRef<Path>) -> Result<SlotFile> {
        let _transfer = self.lock_transfer(slot)?;
        let identity = self.identity()?;
        let saved = self.run_slot_action(slot, SlotAction::Save { token_bytes: identity.sizes().token_bytes })?;
        let bytes = saved.write(path.as_ref(), &identity)?;
        Ok(SlotFile { tokens: saved.history.tokens.len(), bytes })
    }

    /// Reads a saved slot into `slot`, once that is idle. A file that is damaged or from another model is
    /// [`Error::Corrupt`], and changes nothing.
    pub fn restore_slot(&self, slot: usize, path: impl AsRef<Path>) -> Result<SlotFile> {
        let _transfer = self.lock_transfer(slot)?;
        let identity = self.identity()?;
        let former_fingerprints = || Ok(self.inner.definition.former_fingerprints()?);
        let window = self.default_window();
        let check_len = |tokens| {
            if tokens > window {
                return Err(Error::Invalid(format!(
                    "the saved slot has {tokens} tokens, but the window holds {window}. Use a larger window."
                )));
            }
            Ok(())
        };
        let Opened { mut saved, cache_type, file_bytes } =
            Saved::read(path.as_ref(), &identity, former_fingerprints, check_len)?;
        let Inner { definition, options, .. } = &*self.inner;
        if cache_type != options.cache_type {
            let conversion =
                Conversion { cache: &definition.text.graph.cache, from: cache_type, to: options.cache_type };
            saved.convert(conversion, identity.sizes().layout.recurrent_bytes)?;
        }
        let restored = self.run_slot_action(slot, SlotAction::Restore(saved))?;
        Ok(SlotFile { tokens: restored.history.tokens.len(), bytes: file_bytes })
    }

    /// Forgets a slot's last stream, once it is idle, and returns how many tokens that was. Pages that other slots
    /// share stay.
    pub fn erase_slot(&self, slot: usize) -> Result<usize> {
        self.check_slot(slot)?;
        Ok(self.run_slot_action(slot, SlotAction::Erase)?.history.tokens.len())
    }

    pub(super) fn check_slot(&self, slot: usize) -> Result<()> {
        let last = self.plan().parallel - 1;
        if slot > last {
            return Err(Error::Invalid(format!("there is no slot {slot}. Choose from 0 to {last}.")));
        }
        Ok(())
    }

    fn lock_transfer(&self, slot: usize) -> Result<MutexGuard<'_, ()>> {
        self.check_slot(slot)?;
        Ok(self.inner.transfer_locks[slot].lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Sends an action to the scheduler, and waits for its result.
    fn run_slot_action(&self, slot: usize, action: SlotAction) -> Result<Saved> {
        let (reply, result) = flume::bounded(1);
        self.inner.engine.submit(Submission::Slot(SlotTask { slot, action, reply }));
        result.recv().map_err(|_| Error::engine_gone())?
    }

    /// What a saved slot's file is checked against: the model, its arithmetic and the layout of its cache.
    fn identity(&self) -> Result<Identity> {
        let Inner { definition, options, plan, .. } = &*self.inner;
        let arithmetic = arithmetic(options, plan);
        let cache = &definition.text.graph.cache;
        let layout = exec::state_layout(definition, options);
        let sizes = |cache_type| Sizes {
            token_bytes: token_bytes(cache, Pool::Full, cache_type),
            layout: StateLayout { ring_token_bytes: token_bytes(cache, Pool::Sliding, cache_type), ..layout },
        };
        Ok(Identity::new(definition.fingerprint()?, &arithmetic, options.cache_type, sizes))
    }
}
