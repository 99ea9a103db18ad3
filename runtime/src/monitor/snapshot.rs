//! What the engine publishes for monitoring. It holds no prompt text.

use std::time::Duration;

/// A model's state between two steps, and its totals since it was loaded.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Every slot, in order.
    pub slots: Vec<Slot>,
    /// Requests that hold a slot.
    pub running: usize,
    /// Requests that wait for one.
    pub queued: usize,
    /// KV pages that running streams hold.
    pub pages_used: usize,
    /// KV pages that only the cache holds.
    pub pages_cached: usize,
    /// The rest of the pool.
    pub pages_free: usize,
    /// Pages and checkpoints that are on their way to the cache on disk.
    pub disk_backlog: usize,
    /// Whether a request has failed with [`Error::DeviceLost`](crate::Error::DeviceLost).
    pub device_lost: bool,
    /// Steps run.
    pub steps: u64,
    /// The streams in each step, summed over all steps.
    pub stream_steps: u64,
    /// Prompt tokens computed, those recomputed after a preemption included.
    pub prompt_tokens: u64,
    /// Time in steps that computed prompt tokens.
    pub prompt_time: Duration,
    /// Tokens generated.
    pub generated_tokens: u64,
    /// Time in steps that generated tokens.
    pub generation_time: Duration,
    /// The most tokens that a stream has held.
    pub longest_stream: usize,
    /// Requests that took part of their prompt from the cache.
    pub cache_hits: u64,
    /// Prompt tokens taken from the cache.
    pub cached_tokens: u64,
    /// Those of them that were shifted to new positions.
    pub shifted_tokens: u64,
    /// Times that a stream got some of its prefix from the cache on disk.
    pub disk_hits: u64,
    /// The tokens that came from there.
    pub disk_tokens: u64,
    /// Bytes read from it.
    pub disk_read_bytes: u64,
    /// Bytes written to it.
    pub disk_written_bytes: u64,
    /// Its files that turned out to be damaged or gone.
    pub disk_failed_reads: u64,
    /// Tiles of images that the vision encoder computed.
    pub encoded_tiles: u64,
    /// Tiles that were taken from its earlier outputs instead.
    pub cached_tiles: u64,
    /// Times that a stream gave up its pages to another.
    pub preemptions: u64,
    /// Drafts that speculative decoding has checked.
    pub drafts: u64,
    /// The tokens in those.
    pub drafted_tokens: u64,
    /// Those of them that were right.
    pub accepted_tokens: u64,
    /// Requests answered to the end.
    pub finished: u64,
    /// Requests whose reader hung up.
    pub cancelled: u64,
    /// Requests that ended in an error, stalled readers included.
    pub failed: u64,
    /// Requests refused as [`Error::Busy`](crate::Error::Busy).
    pub refused: u64,
    /// Models that a [`Catalog`](crate::Catalog) loaded. Only its own snapshot counts them.
    pub loads: u64,
    /// Times that the window changed.
    pub reloads: u64,
    /// Chats in which adjacent messages were merged, because the template refused them.
    pub merged_chats: u64,
    /// Chats in which a system message became part of a user turn, for the same reason.
    pub folded_chats: u64,
    /// Chats in which turns were put in or split, or calls became text.
    pub reshaped_chats: u64,
    /// From a request's arrival to its first token.
    pub time_to_first_token: Histogram,
    /// From each generated token to the next.
    pub inter_token_time: Histogram,
    /// From a request's arrival to its getting a slot.
    pub queue_time: Histogram,
    /// How long each hit on the disk made its stream wait.
    pub disk_load_time: Histogram,
}

macro_rules! add {
    ($sum:ident, $other:ident: $($field:ident)*) => { $($sum.$field += $other.$field;)* };
}

impl Snapshot {
    /// Adds all of another model's figures but its slots.
    pub(crate) fn add(&mut self, other: &Snapshot) {
        add!(self, other: running queued pages_used pages_cached pages_free disk_backlog);
        self.add_totals(other);
    }

    /// Adds the running totals, which a catalog keeps after a model is unloaded.
    pub(crate) fn add_totals(&mut self, other: &Snapshot) {
        add!(self, other: steps stream_steps prompt_tokens prompt_time generated_tokens generation_time);
        add!(self, other: cache_hits cached_tokens shifted_tokens preemptions finished cancelled failed refused);
        add!(self, other: reloads merged_chats folded_chats reshaped_chats encoded_tiles cached_tiles);
        add!(self, other: drafts drafted_tokens accepted_tokens);
        add!(self, other: disk_hits disk_tokens disk_read_bytes disk_written_bytes disk_failed_reads);
        self.disk_load_time.add(&other.disk_load_time);
        self.device_lost |= other.device_lost;
        self.longest_stream = self.longest_stream.max(other.longest_stream);
        self.time_to_first_token.add(&other.time_to_first_token);
        self.inter_token_time.add(&other.inter_token_time);
        self.queue_time.add(&other.queue_time);
    }
}

/// The place of one running stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slot {
    /// Its index.
    pub id: usize,
    /// Whether a stream is in it. If not, the other fields tell of the last one.
    pub busy: bool,
    /// The request's serial number. None if the slot was never used.
    pub request: Option<u64>,
    /// The stream's window.
    pub window: usize,
    /// Tokens in the whole prompt.
    pub prompt_tokens: usize,
    /// Prompt tokens that came from the cache.
    pub cached_tokens: usize,
    /// Tokens whose keys and values are in place.
    pub position: usize,
    /// Tokens generated.
    pub generated_tokens: usize,
    /// The most tokens that it may generate.
    pub max_tokens: usize,
}

/// Upper bounds in seconds, from a small model's step to a large one's long prefill.
const BOUNDS: [f64; 18] = [
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    25.0,
    50.0,
    100.0,
    250.0,
    f64::INFINITY,
];

/// Durations, counted in buckets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    counts: [u64; BOUNDS.len()],
    sum: Duration,
}

impl Histogram {
    /// Each bucket's upper bound in seconds, and how many durations fell in it and in no earlier one. The last bound is
    /// infinite.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> + '_ {
        BOUNDS.into_iter().zip(self.counts)
    }

    /// How many durations there were.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Their total.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    fn add(&mut self, other: &Histogram) {
        for (count, more) in self.counts.iter_mut().zip(other.counts) {
            *count += more;
        }
        self.sum += other.sum;
    }

    pub(crate) fn record(&mut self, duration: Duration) {
        let bucket = BOUNDS.partition_point(|&bound| bound < duration.as_secs_f64());
        self.counts[bucket] += 1;
        self.sum += duration;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_falls_in_the_first_bucket_that_holds_it() {
        let mut histogram = Histogram::default();
        for millis in [0, 1000, 1001, 999_000] {
            histogram.record(Duration::from_millis(millis));
        }
        let filled: Vec<_> = histogram.buckets().filter(|bucket| bucket.1 > 0).collect();
        assert_eq!(filled, [(0.001, 1), (1.0, 1), (2.5, 1), (f64::INFINITY, 1)]);
        assert_eq!((histogram.count(), histogram.sum()), (4, Duration::from_millis(1_001_001)));
    }
}
