//! AMX's tile instructions as a trait, so that one kernel runs on the real ones and on their scalar model.

/// Tile registers in a processor.
pub(crate) const TILE_REGISTERS: usize = 8;

/// The part of a tile register that is in use. It is at most 16 rows of 64 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TileShape {
    pub rows: usize,
    pub row_bytes: usize,
}

/// The operand of `ldtilecfg`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct TileConfig {
    palette: u8,
    start_row: u8,
    reserved: [u8; 14],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl TileConfig {
    pub const fn new(shapes: [TileShape; TILE_REGISTERS]) -> TileConfig {
        let mut config = TileConfig { palette: 1, start_row: 0, reserved: [0; _], row_bytes: [0; _], rows: [0; _] };
        let mut tile = 0;
        while tile < TILE_REGISTERS {
            config.row_bytes[tile] = shapes[tile].row_bytes as u16;
            config.rows[tile] = shapes[tile].rows as u8;
            tile += 1;
        }
        config
    }

    /// How many bytes a load or store of `tile` spans, if its rows are `stride` apart.
    #[inline(always)]
    pub fn span(&self, tile: usize, stride: usize) -> usize {
        (usize::from(self.rows[tile]) - 1) * stride + usize::from(self.row_bytes[tile])
    }
}

/// Something that has tile registers.
pub(crate) trait TileUnit {
    /// `ldtilecfg`. A thread has one set of registers, so it must drop these before it configures again.
    fn configure(self, config: &'static TileConfig) -> impl TileRegisters;
}

/// Configured tile registers. Each constant is a register's number.
pub(crate) trait TileRegisters {
    /// `tilezero`.
    fn zero<const TILE: usize>(&mut self);
    /// `tileloadd`, from rows that are `stride` bytes apart.
    fn load<const TILE: usize>(&mut self, bytes: &[u8], stride: usize);
    /// `tilestored`.
    fn store<const TILE: usize>(&mut self, bytes: &mut [u8], stride: usize);
    /// `tdpbssd`: word `n` of row `m` of `SUMS` gains the products of the signed bytes of row `m` of `A` with those of
    /// word `n` of each row of `B`.
    fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self);
}
