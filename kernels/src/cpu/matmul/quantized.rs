//! The kernel of the block formats.
//!
//! It has two paths, which give the same bits. A small batch, as in decode, unpacks the codes in registers as it
//! multiplies. A large one, as in prefill, unpacks each chunk once, without loss, into scratch that stays in the
//! first-level cache while all the tokens pass. Both do their arithmetic in `tile.rs`, except that a
//! large batch goes to the [matrix unit](super::matrix_unit) where there is one.

use super::super::Isa;
use super::super::isa::{MatrixUnit, Simd, unroll, with_simd};
use super::super::memory::{at_mut, prefetch};
use super::input::{CHUNK, Input, Prepared};
use super::matrix_unit::{TOKEN_BYTES, Unpacked};
use super::packed::{CODE_PIECES, ChunkLocation, GROUP_VECTORS, GROUPS, PANELS, Packed, PanelScales};
use super::planes::VECTOR;
use super::tile::{Panel, Tiles, encoding, forms, unpacked_bytes};
use super::{Kernel, PIECES, STRIP, Strip, StripMut, signs};
use crate::formats::Format;

/// Tokens that pass one panel before the next, where a tile has room for only one panel. They are few, so that the
/// second panel finds their inputs in the cache.
const TOKENS_PER_PASS: usize = 12;

/// Bytes of scratch for a chunk's unpacked codes, in all the forms that they can have. `tile.rs` wants one vector more.
const UNPACKED_ROOM: usize = STRIP * CHUNK * signs::FORMS + VECTOR;

/// The fewest tokens for which unpacking to scratch pays.
///
/// A smaller batch is bound by memory. Unpacking to scratch waits for memory in bursts, and is a tenth to a fifth
/// slower at 8 tokens, whereas a tile that unpacks in registers computes while it waits.
const fn min_tokens_to_unpack<S: Simd>(_: S, matrix_unit: Option<MatrixUnit>) -> usize {
    if S::MANY_REGISTERS || matrix_unit.is_some() { 12 } else { 17 }
}

pub(super) fn bind(isa: Isa, format: Format, cols: usize) -> Option<Box<dyn Kernel>> {
    with_simd!(isa, |simd| bind_with(simd, isa.matrix_unit, format, cols, min_tokens_to_unpack(simd, isa.matrix_unit)))
}

/// The variant that never unpacks to scratch.
pub(super) fn direct(isa: Isa, format: Format, cols: usize) -> Option<Box<dyn Kernel>> {
    with_simd!(isa, |simd| bind_with(simd, None, format, cols, usize::MAX))
}

fn bind_with<S: Simd>(
    simd: S,
    matrix_unit: Option<MatrixUnit>,
    format: Format,
    cols: usize,
    min_tokens_to_unpack: usize,
) -> Option<Box<dyn Kernel>> {
    /// Each line lists formats that are alike once unpacked, and so share the machine code of the one before the colon.
    /// Formats that are joined by `|` are alike when packed too, and share all of their code.
    macro_rules! formats {
        ($($like:ident: $($format:ident $(| $also:ident)*),*;)*) => {
            match format {
                $($(Format::$format $(| Format::$also)* => Some(Box::new(
                    Quantized::<S, { Format::$format as usize }, { Format::$like as usize }> {
                        simd,
                        matrix_unit,
                        format,
                        cols,
                        min_tokens_to_unpack,
                    }
                )),)*)*
                _ => None,
            }
        };
    }
    formats! {
        Q4_0: Q4_0, Q5_0, MXFP4;
        Q4_K: Q4_K, Q4_1;
        Q5_K: Q5_K, Q5_1;
        Q8_0: Q8_0, IQ4_NL, IQ4_XS;
        Q6_K: Q6_K, Q3_K, IQ1_S | IQ1_M, IQ3_XXS, IQ3_S;
        Q2_K: Q2_K;
        IQ2_S: IQ2_S | IQ2_XS | IQ2_XXS;
    }
}

/// The kernel of `FORMAT`. Once they are unpacked, its codes are multiplied as those of the format `LIKE` are.
struct Quantized<S, const FORMAT: usize, const LIKE: usize> {
    simd: S,
    matrix_unit: Option<MatrixUnit>,
    format: Format,
    cols: usize,
    min_tokens_to_unpack: usize,
}

impl<S: Simd, const FORMAT: usize, const LIKE: usize> Kernel for Quantized<S, FORMAT, LIKE> {
    fn pieces(&self) -> [usize; PIECES] {
        Packed::<FORMAT>::pieces(self.cols)
    }

    fn pack(&self, rows: &[u8], strip: &mut StripMut) {
        self.simd.vectorize(
            #[inline(always)]
            || Packed::<FORMAT>::pack(self.format, self.cols, rows, strip),
        );
    }

    fn row(&self, strip: &Strip, row: usize, out: &mut [f32]) {
        Packed::<FORMAT>::row(strip, row, out);
    }

    fn input(&self, tokens: usize) -> Input {
        Input::Bytes {
            halves: Packed::<FORMAT>::HALVES == 2,
            offset: Packed::<FORMAT>::unpacked_offset::<S>(),
            encoding: encoding::<S, FORMAT>(tokens >= self.min_tokens_to_unpack),
        }
    }

    fn multiply(&self, strip: &Strip, x: Prepared, out: &mut [[f32; STRIP]], scratch: &mut [f32]) {
        let (scales, codes) = scratch.split_at_mut(size_of::<[PanelScales; PANELS]>() / 4);
        let scales: &mut [PanelScales; PANELS] = bytemuck::from_bytes_mut(bytemuck::cast_slice_mut(scales));
        if x.batch_len() < self.min_tokens_to_unpack {
            return self.simd.vectorize(
                #[inline(always)]
                || self.multiply_packed(strip, x, out, &mut scales[0]),
            );
        }
        let (codes, scratch) = bytemuck::cast_slice_mut(codes).split_at_mut(UNPACKED_ROOM);
        let whole_tiles = |unit: MatrixUnit| out.len() - out.len() % unit.tile_tokens();
        let (unit_out, vector_out) = out.split_at_mut(self.matrix_unit.map_or(0, whole_tiles));
        for chunk in 0..self.cols.div_ceil(CHUNK) {
            let groups = self.simd.vectorize(
                #[inline(always)]
                || self.unpack(strip, chunk, codes, scales),
            );
            let (unit_x, vector_x) = x.chunk(chunk).split_at(unit_out.len() * TOKEN_BYTES);
            if let Some(unit) = self.matrix_unit.filter(|_| !unit_out.is_empty()) {
                let offset = Packed::<FORMAT>::unpacked_offset::<S>();
                unit.multiply::<LIKE>(Unpacked { codes, offset, scales, groups, scratch }, unit_x, unit_out);
            }
            if !vector_out.is_empty() {
                multiply_unpacked::<S, LIKE>(self.simd, codes, scales, groups, vector_x, vector_out);
            }
        }
    }
}

impl<S: Simd, const FORMAT: usize, const LIKE: usize> Quantized<S, FORMAT, LIKE> {
    /// The path of a small batch: one panel at a time, straight from the packed strip.
    #[inline(always)]
    fn multiply_packed(&self, strip: &Strip, x: Prepared, out: &mut [[f32; STRIP]], scales: &mut PanelScales) {
        let simd = self.simd;
        for chunk in 0..self.cols.div_ceil(CHUNK) {
            for panel in 0..PANELS {
                let ChunkLocation { groups, first_group, head } = Packed::<FORMAT>::locate(self.cols, chunk, panel);
                Packed::<FORMAT>::decode_scales(simd, &strip[0][head..], groups, scales);
                let mut codes = [&[][..]; GROUPS];
                unroll!(group < GROUPS => {
                    if group < groups {
                        codes[group] = Packed::<FORMAT>::group(strip, first_group + group);
                    }
                });
                let panels = [Panel { codes: &codes, scales }];
                let x = x.chunk(chunk);
                Tiles::<S, FORMAT, false, 1> { simd, panels, first_panel: panel, groups: 0..groups, x }.run(out);
            }
        }
    }

    /// Unpacks a chunk into `codes`, as `[panel][group][vector][form]`, and decodes its scales. It prefetches the next
    /// chunk, and returns how many groups this one has.
    #[inline(always)]
    fn unpack(&self, strip: &Strip, chunk: usize, codes: &mut [u8], scales: &mut [PanelScales; PANELS]) -> usize {
        let simd = self.simd;
        let len = unpacked_bytes::<S, FORMAT>();
        for (panel, (scales, codes)) in scales.iter_mut().zip(codes.chunks_exact_mut(GROUPS * len)).enumerate() {
            let ChunkLocation { groups, first_group, head } = Packed::<FORMAT>::locate(self.cols, chunk, panel);
            Packed::<FORMAT>::decode_scales(simd, &strip[0][head..], groups, scales);
            for (group, codes) in (first_group..first_group + groups).zip(codes.chunks_exact_mut(len)) {
                let group = Packed::<FORMAT>::group(strip, group);
                let next_chunk = PANELS * GROUPS / CODE_PIECES * group.len();
                (0..group.len()).step_by(64).for_each(|line| prefetch(group.as_ptr(), next_chunk + line));
                unroll!(index < GROUP_VECTORS => {
                    let levels = Packed::<FORMAT>::unpack_vector(simd, group, index);
                    unroll!(form < forms::<S, FORMAT>() => {
                        let vector = if forms::<S, FORMAT>() > 1 { signs::form(simd, levels, form) } else { levels };
                        simd.store_words(vector, at_mut(codes, (index * forms::<S, FORMAT>() + form) * VECTOR));
                    });
                });
            }
        }
        Packed::<FORMAT>::locate(self.cols, chunk, 0).groups
    }
}

/// Multiplies an unpacked chunk. It is never inlined, so that formats that are alike share one copy of it.
#[inline(never)]
fn multiply_unpacked<S: Simd, const FORMAT: usize>(
    simd: S,
    codes: &[u8],
    scales: &[PanelScales; PANELS],
    groups: usize,
    x: &[u8],
    out: &mut [[f32; STRIP]],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let len = GROUPS * unpacked_bytes::<S, FORMAT>();
            let codes = [0, 1].map(|panel| [&codes[panel * len..][..len + VECTOR]]);
            let panels = [0, 1].map(|panel| Panel { codes: &codes[panel], scales: &scales[panel] });
            if const { forms::<S, FORMAT>() > 1 } {
                // With signs, the forms of a whole chunk would fill the first-level cache, so it takes two passes.
                for start in (0..groups).step_by(signs::GROUPS_PER_PASS) {
                    let groups = start..groups.min(start + signs::GROUPS_PER_PASS);
                    Tiles::<S, FORMAT, true, PANELS> { simd, panels, first_panel: 0, groups, x }.run(out);
                }
            } else if const { S::MANY_REGISTERS } {
                Tiles::<S, FORMAT, true, PANELS> { simd, panels, first_panel: 0, groups: 0..groups, x }.run(out);
            } else {
                let token_bytes = x.len() / out.len();
                for (x, out) in x.chunks(TOKENS_PER_PASS * token_bytes).zip(out.chunks_mut(TOKENS_PER_PASS)) {
                    for (first_panel, panel) in panels.into_iter().enumerate() {
                        let panels = [panel];
                        Tiles::<S, FORMAT, true, 1> { simd, panels, first_panel, groups: 0..groups, x }.run(out);
                    }
                }
            }
        },
    );
}
