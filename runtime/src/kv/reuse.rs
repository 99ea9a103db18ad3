//! Starts a stream's table from what is cached: a shared prefix, then runs shifted from its slot's history.

use super::shift::{self, Chunk};
use super::states::State;
use super::{Kv, Prefix, Table, common_len, pages_for};
use crate::Result;
use crate::exec::{PAGE_TOKENS, PageId, Place, Pool};

/// What a stream can take from the cache. It is good only until the pages next change.
#[derive(Default)]
pub(crate) struct Reuse {
    prefix: Prefix,
    /// Where the prefix turns approximate.
    shifted_at: Option<usize>,
    chunks: Vec<Chunk>,
    /// The pages that the chunks come from.
    source: Vec<PageId>,
    /// The checkpoint to go on from.
    checkpoint: Option<State>,
    /// Where to leave others.
    marks: Vec<usize>,
}

impl Reuse {
    /// Leading tokens that need no computing.
    pub fn prefix_len(&self) -> usize {
        self.prefix.len
    }

    /// Gives up what lies past the prefix's first `len` tokens.
    pub fn cut(&mut self, len: usize) {
        self.prefix.pages.truncate(pages_for(len));
        (self.prefix.len, self.shifted_at) = (len, self.shifted_at.filter(|&at| at < len));
    }

    /// Takes an exact prefix, if it is longer than the one so far.
    pub fn offer(&mut self, prefix: Prefix) {
        if prefix.len > self.prefix.len {
            self.prefix = prefix;
        }
    }
}

/// The held pages that chunks are copied from, with gaps where some were given up.
type Source = Vec<Option<PageId>>;

impl Kv {
    /// The longest exact prefix of `tokens` in the tree.
    pub fn find(&self, tokens: &[u32]) -> Reuse {
        Reuse { prefix: self.pages.find(tokens, |_| None), ..Reuse::default() }
    }

    /// Adds what only `slot` may use of the first `limit` of `tokens`: its history's approximate prefix, and runs of
    /// `shortest` or more tokens that have moved.
    pub fn find_own(&self, reuse: &mut Reuse, slot: usize, tokens: &[u32], limit: usize, shortest: usize) {
        let remains = self.remains(slot);
        let old = &self.history(slot)[..remains.len];
        let len = common_len(old, &tokens[..limit]);
        if len > reuse.prefix.len {
            reuse.prefix = Prefix { pages: remains.pages[..pages_for(len)].to_vec(), len };
            reuse.shifted_at = self.histories[slot].shifted_at.filter(|&at| at < len);
        }
        reuse.chunks = shift::chunks(old, tokens, reuse.prefix.len, shortest);
        reuse.chunks.retain_mut(|chunk| {
            chunk.len = chunk.len.min(limit.saturating_sub(chunk.to));
            chunk.len > 0
        });
        if !reuse.chunks.is_empty() {
            reuse.source = remains.pages;
        }
    }

    /// In a model with states, cuts `reuse` back to its last checkpoint, and has the stream leave others at `marks` and
    /// where it parts from the cache. `whole` cuts a prefix back to where it may end.
    pub fn find_checkpoint(
        &self,
        reuse: &mut Reuse,
        slot: usize,
        tokens: &[u32],
        marks: impl Iterator<Item = usize>,
        whole: impl Fn(usize) -> usize,
    ) {
        let (parting, owner) = (reuse.prefix.len, reuse.shifted_at.map(|_| slot));
        let (len, checkpoint) = self.states.along(&tokens[..parting], owner, whole).first().copied().unzip();
        reuse.cut(len.unwrap_or(0));
        reuse.checkpoint = checkpoint;
        let worthwhile = parting >= reuse.prefix.len + PAGE_TOKENS;
        reuse.marks = marks.chain(worthwhile.then_some(parting)).filter(|&mark| mark > reuse.prefix.len).collect();
        reuse.marks.sort_unstable();
        reuse.marks.dedup();
    }

    /// Whether there is a state for one more stream.
    pub fn has_room(&self) -> bool {
        self.states.has_room()
    }

    /// How many of the [`available`](Kv::available) pages a stream of `tokens` tokens would take.
    pub fn demand(&self, reuse: &Reuse, tokens: usize) -> usize {
        let shared = &reuse.prefix.pages[..reuse.prefix.len / PAGE_TOKENS];
        pages_for(tokens) - shared.iter().filter(|&&page| self.pages.users(page) > 0).count()
    }

    /// A table for `slot` that starts with what `reuse` found, and replaces the slot's history. With `apart`, it shares
    /// nothing while it runs.
    pub fn open(&mut self, slot: usize, reuse: &Reuse, tokens: &[u32], apart: bool) -> Result<Table> {
        let shared = reuse.prefix.len / PAGE_TOKENS;
        let mut table = Table {
            pages: reuse.prefix.pages[..shared].to_vec(),
            len: shared * PAGE_TOKENS,
            listed: shared,
            inherited: shared,
            shifted_at: reuse.shifted_at,
            apart,
            marks: reuse.marks.iter().copied().collect(),
            stops_at_marks: self.states.layout.is_recurrent(),
            ..Table::new(slot)
        };
        table.pages.iter().chain(&reuse.source).for_each(|&page| self.pages.hold(page));
        let mut source: Source = reuse.source.iter().copied().map(Some).collect();
        let filled = self.fill(&mut table, reuse, &mut source).and_then(|()| self.resume(&mut table, reuse));
        source.into_iter().rev().flatten().for_each(|page| self.pages.release(page));
        self.forget(slot);
        self.states.forget(slot);
        if let Err(error) = filled {
            self.abandon(table);
            return Err(error);
        }
        self.commit(&mut table, tokens, 0);
        Ok(table)
    }

    /// Gives the table its state, if the model has them. There must be [room](Kv::has_room).
    fn resume(&mut self, table: &mut Table, reuse: &Reuse) -> Result<()> {
        let mut checkpoint = reuse.checkpoint;
        if checkpoint.is_some() && table.len < reuse.prefix.len {
            // Another model has just taken the memory for the prefix's last page. A checkpoint cannot go back to where
            // the pages end, so the stream starts from nothing.
            self.release(table);
            table.pages.clear();
            table.len = 0;
            table.listed = 0;
            table.inherited = 0;
            table.shifted_at = None;
            checkpoint = None;
        }
        table.state = match checkpoint {
            Some(checkpoint) => self.states.copy(&mut *self.executor, checkpoint, table.len)?,
            None => self.states.take(&mut *self.executor)?,
        };
        Ok(())
    }

    /// Copies the prefix's partial page and the chunks, for as long as there are pages.
    fn fill(&mut self, table: &mut Table, reuse: &Reuse, source: &mut Source) -> Result<()> {
        let partial = reuse.prefix.len - table.len;
        if partial > 0 {
            let cursor = reuse.chunks.first().map_or(0, |chunk| chunk.from);
            let Some(to) = self.place(table, table.len, source, cursor)? else { return Ok(()) };
            // The page to copy is not held, so it may be the very one that was evicted to make room.
            let from = Place { page: reuse.prefix.pages[table.listed], offset: 0 };
            if from != to {
                self.executor.copy_tokens(Pool::Full, from, to, partial, 0)?;
            }
            table.advance(partial);
        }
        for &Chunk { mut from, mut to, len } in &reuse.chunks {
            let end = to + len;
            while to < end {
                let Some(target) = self.place(table, to, source, from)? else { return Ok(()) };
                let Some(page) = source[from / PAGE_TOKENS] else { return Ok(()) };
                let origin = Place { page, offset: from % PAGE_TOKENS };
                let len = (end - to).min(PAGE_TOKENS - origin.offset.max(target.offset));
                self.executor.copy_tokens(Pool::Full, origin, target, len, to as isize - from as isize)?;
                table.shifted_at.get_or_insert(to);
                table.ahead.push_back(to..to + len);
                table.advance(0);
                (from, to) = (from + len, to + len);
            }
        }
        Ok(())
    }

    /// The seat of `position`, which is at most one page past the table's end. Source tokens before `cursor` are spent.
    fn place(
        &mut self,
        table: &mut Table,
        position: usize,
        source: &mut Source,
        cursor: usize,
    ) -> Result<Option<Place>> {
        while !self.reserve(table, position + 1)? {
            if !self.give_up_page(source, cursor / PAGE_TOKENS) {
                return Ok(None);
            }
        }
        Ok(Some(Place { page: table.pages[position / PAGE_TOKENS], offset: position % PAGE_TOKENS }))
    }

    /// Frees a source page: a spent one, or else the last. A chat that has filled the pool is just the one that drops
    /// its oldest turns, so reuse has to work without room for both sequences.
    fn give_up_page(&mut self, source: &mut Source, spent: usize) -> bool {
        let ours: Vec<(usize, PageId)> = (source.iter().enumerate())
            .filter_map(|(index, page)| Some((index, page.filter(|&page| self.pages.users(page) == 1)?)))
            .collect();
        // Nothing is cached any more, so these form a bare chain, which can leave the tree from its end.
        ours.iter().rev().for_each(|&(_, page)| self.pages.unlist(page));
        let Some(&(index, page)) = ours.first().filter(|first| first.0 < spent).or(ours.last()) else { return false };
        source[index] = None;
        self.pages.release(page);
        true
    }
}
