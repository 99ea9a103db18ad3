// How each format's weights lie on the device, and how a warp multiplies them. `kernels/src/cuda/packing.rs` packs them.
//
// A matrix is *strips* of 32 rows, a strip is *chunks*, and a chunk is *groups* of 32 columns. A lane holds 32 weights
// of a group, as the fragments of two tensor-core tiles. With g = lane / 4 and t = lane % 4, they are the columns from
// 4t and from 16 + 4t of the rows g, g + 8, g + 16 and g + 24. Those four rows are the lane's *slots*.
//
// A coding is a struct with the same members as `Blocks` below. Its `multiply` adds one group to the sums
// of TILES × 8 tokens, and `decode` gives the lane's weights as floats.
#pragma once

#include "mma.cuh"
#include "output.cuh"

constexpr int STRIP = 32;
constexpr int SLOTS = 4;

struct Matrix {
    const u8* weights;
    // The prepared form of what it multiplies, and the bytes in a row of that.
    const u8* inputs;
    int input_pitch;
    // Its index in `with_coding`.
    int coding;
    int strip_bytes, chunk_bytes;
    // Groups in a strip, and in a whole chunk. The last chunk may have fewer.
    int groups, chunk_groups;
    // Bytes in a group of the inputs.
    int input_group_bytes;
    // A power of two that multiplies each block's `d`.
    float unit;
    // What is subtracted from a stored scale to get the true one.
    int scale_zero;
    int chunks;
    // The signed byte that each code stands for, in a format that has such a table.
    u32 levels[4];
};

// A lane's sums, as [tile of 8 tokens][tile of 16 rows][fragment].
template <int TILES>
struct Sums {
    float at[TILES][2][4];
};

// Takes the `set`-th set of WIDTH-bit fields out of `words`, and moves each to bit `to` of its own UNIT bits.
template <int WIDTH, int UNIT>
DEVICE u32 fields_of(const u32* words, int set, int to) {
    constexpr int SETS_IN_WORD = UNIT / WIDTH;
    constexpr u32 MASK = (UNIT == 8 ? 0x01010101u : 0x11111111u) * ((1 << WIDTH) - 1);
    const int from = set % SETS_IN_WORD * WIDTH;
    const u32 word = words[set / SETS_IN_WORD];
    return (to >= from ? word << (to - from) : word >> (from - to)) & MASK << to;
}

// What a code means.
enum class Levels {
    // Itself, in the formats that have a minimum.
    Unsigned,
    // A number in two's complement. It is moved to the top of a byte, and `Matrix::unit` makes up for that.
    Signed,
    // An index into `Matrix::levels`.
    Table,
};

// Which scales a block has.
enum class Factor { Half, Exponent };

// A block format, in which a weight is d × scale × level − dmin × min. `kernels/src/formats/block.rs` names the parts.
//
//   chunk   [head, if a block has 256 weights] 8 × group
//   group   [codes, as planes of 4, 2 and 1 bits, or of 8][head if a block has 32 weights, and else fields]
//   head    [d of each row][dmin of each row]
//   fields  the scale of each row, or of each half of its group, and then the minimums likewise
//
// The sum over a group, or over half of one, is an exact integer. It is scaled and added in floats.
template <int BITS, Levels LEVELS, int FIELD_BITS = 0, int HALVES = 1, Factor FACTOR = Factor::Half>
struct Blocks {
    static constexpr bool HAS_MIN = LEVELS == Levels::Unsigned;
    static constexpr int FIELDS = HALVES * (HAS_MIN ? 2 : 1);
    static constexpr int CODE_BYTES = BITS * 128;
    static constexpr int HEAD_BYTES = FACTOR == Factor::Exponent ? 32 : HAS_MIN ? 128 : 64;
    static constexpr int CHUNK_HEAD_BYTES = FIELD_BITS ? HEAD_BYTES : 0;
    static constexpr int GROUP_BYTES = CODE_BYTES + (FIELD_BITS ? FIELDS * FIELD_BITS * 4 : HEAD_BYTES);
    static constexpr int INPUT_GROUP_BYTES = RECORD_BYTES;

    // An integer sum that starts from these bits is, as a float, 3 × 2²² plus that sum. It needs no conversion.
    static constexpr u32 START_BITS = 0x4b400000;
    static constexpr float START = 12582912;

    struct Head {
        Words<2> d, dmin;
    };

    // A lane's part of a group, as it is stored.
    struct Group {
        u32 codes[BITS];
        u32 fields[2];
        Head head;
    };

    // The same as signed bytes, with each slot's factors. The minimums are negated.
    struct Unpacked {
        u32 levels[2][4];
        float scales[HALVES][SLOTS], mins[HALVES][SLOTS];
    };

    DEVICE static Head load_head(const u8* head, int lane) {
        Head loaded = {};
        if constexpr (FACTOR == Factor::Exponent) {
            loaded.d.at[0] = load<u32>(head + lane / 4 * 4);
        } else {
            loaded.d = load<Words<2>>(head + lane / 4 * 8);
        }
        if constexpr (HAS_MIN) loaded.dmin = load<Words<2>>(head + 64 + lane / 4 * 8);
        return loaded;
    }

    DEVICE static Head load_chunk_head(const u8* chunk, int lane) { return FIELD_BITS ? load_head(chunk, lane) : Head{}; }

    // Loads the plane of COUNT words for each lane that follows `before` others.
    template <int COUNT>
    DEVICE static void load_plane(const u8* group, int lane, int before, u32* codes) {
        const Words<COUNT> words = load<Words<COUNT>>(group + before * 128 + lane * 4 * COUNT);
        UNROLL for (int word = 0; word < COUNT; word++) codes[before + word] = words.at[word];
    }

    DEVICE static Group load_group(const u8* chunk, int index, int lane, const Head& chunk_head) {
        const u8* group = chunk + CHUNK_HEAD_BYTES + index * GROUP_BYTES;
        Group loaded = {};
        if constexpr (BITS >= 4) load_plane<4>(group, lane, 0, loaded.codes);
        if constexpr (BITS == 8) load_plane<4>(group, lane, 4, loaded.codes);
        if constexpr (BITS & 2) load_plane<2>(group, lane, BITS & 4, loaded.codes);
        if constexpr (BITS & 1) load_plane<1>(group, lane, BITS & 6, loaded.codes);

        const u8* after_codes = group + CODE_BYTES;
        loaded.head = FIELD_BITS ? chunk_head : load_head(after_codes, lane);
        if constexpr (FIELD_BITS > 0) loaded.fields[0] = load<u32>(after_codes + lane / 4 * 4);
        if constexpr (FIELDS * FIELD_BITS == 12) loaded.fields[1] = load<unsigned short>(after_codes + 32 + lane / 4 * 2);
        if constexpr (FIELDS * FIELD_BITS == 16) loaded.fields[1] = load<u32>(after_codes + 32 + lane / 4 * 4);
        return loaded;
    }

    // Joins the planes of a set of codes, each of which gets UNIT bits and starts at bit `to` of those.
    template <int UNIT>
    DEVICE static u32 join_planes(const u32* codes, int set, int to) {
        u32 joined = 0;
        if constexpr (BITS == 8) joined = codes[set];
        if constexpr (BITS & 4) joined |= fields_of<4, UNIT>(codes, set, to);
        if constexpr (BITS & 2) joined |= fields_of<2, UNIT>(codes + (BITS & 4), set, to + (BITS & 4));
        if constexpr (BITS & 1) joined |= fields_of<1, UNIT>(codes + (BITS & 6), set, to + (BITS & 6));
        return joined;
    }

    // The four levels of one of the lane's eight registers.
    DEVICE static u32 levels_of(const Matrix& matrix, const Group& group, int index) {
        if constexpr (LEVELS == Levels::Table) {
            // A permutation of bytes looks up four codes at once, if each is in a nibble.
            const u32 codes = join_planes<4>(group.codes, index / 2, 0) >> index % 2 * 16;
            const u32 low = __byte_perm(matrix.levels[0], matrix.levels[1], codes & 0x7777);
            if (BITS == 3) return low;
            const u32 high = __byte_perm(matrix.levels[2], matrix.levels[3], codes & 0x7777);
            return __byte_perm(low, high, 0x3210 | (codes >> 1 & 0x4444));
        } else {
            return join_planes<8>(group.codes, index, LEVELS == Levels::Signed ? 8 - BITS : 0);
        }
    }

    // One field of all four slots, a byte for each.
    DEVICE static u32 field_of(const Group& group, int field) {
        if (FIELD_BITS == 8) return group.fields[field];
        const u32 low = fields_of<4, 8>(group.fields, field, 0);
        if (FIELD_BITS == 4) return low;
        // The top two bits of both fields share a nibble, and the four nibbles are stored in 16 bits.
        const u32 nibbles = group.fields[1] | group.fields[1] << 12;
        return low | fields_of<2, 8>(&nibbles, field, 4);
    }

    // factor × (the slot's byte − zero). The byte is dropped into the bits of 2¹⁵, which is quicker than converting it.
    // All of it is exact, since a factor has only 11 bits.
    DEVICE static float times_field(float factor, u32 bytes, int slot, int zero) {
        const float raised = __uint_as_float(__byte_perm(bytes, 0x47000000, 0x7404 | slot << 4));
        return fmaf(factor, raised, -factor * (32768 + zero));
    }

    DEVICE static float factor_of(const Words<2>& stored, int slot) {
        if (FACTOR == Factor::Half) return widen((f16)(stored.at[slot / 2] >> slot % 2 * 16));
        // This is 2^(exponent − 128), of which the first two are subnormal.
        const u32 exponent = stored.at[0] >> 8 * slot & 255;
        return __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
    }

    DEVICE static Unpacked unpack(const Matrix& matrix, const Group& group) {
        Unpacked unpacked = {};
        UNROLL for (int index = 0; index < 8; index++) unpacked.levels[index / 4][index % 4] = levels_of(matrix, group, index);
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            const float d = factor_of(group.head.d, slot) * matrix.unit;
            const float dmin = -factor_of(group.head.dmin, slot);
            UNROLL for (int half = 0; half < HALVES; half++) {
                unpacked.scales[half][slot] = FIELD_BITS ? times_field(d, field_of(group, half), slot, matrix.scale_zero) : d;
                if (HAS_MIN) unpacked.mins[half][slot] = FIELD_BITS ? times_field(dmin, field_of(group, HALVES + half), slot, 0) : dmin;
            }
        }
        return unpacked;
    }

    // `rows.multiplied(tile)` is the row of inputs that this lane gives the tensor cores, and `rows.received(tile, 0)`
    // and `(tile, 1)` are those whose sums it gets. The group is `offset` bytes into each.
    template <int TILES, typename Rows>
    DEVICE static void multiply(const Matrix& matrix, const Group& group, const Rows& rows, int offset, Sums<TILES>& sums) {
        const Unpacked weights = unpack(matrix, group);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const Words<2> inputs = load<Words<2>>(rows.multiplied(tile) + offset + 8 * in_quad());
            float scales[2], input_sums[2];
            UNROLL for (int token = 0; token < 2; token++) {
                const Words<2> trailer = load<Words<2>>(rows.received(tile, token) + offset + GROUP);
                scales[token] = __uint_as_float(trailer.at[0]);
                input_sums[token] = __uint_as_float(trailer.at[1]);
            }
            // START × scale is exact, so this rounds only the product of the integer and the scale.
            const auto scaled = [&](u32 sum, int token) { return fmaf(__uint_as_float(sum), scales[token], -START * scales[token]); };

            UNROLL for (int half = 0; half < HALVES; half++) {
                u32 dots[4];
                if constexpr (HAS_MIN && HALVES == 2) {
                    // A record has only the sum of its whole group. That of a half is its product with ones.
                    mma_s8_half(dots, START_BITS, 0x01010101, 0x01010101, inputs.at[half]);
                    UNROLL for (int token = 0; token < 2; token++) input_sums[token] = scaled(dots[token], token);
                }
                UNROLL for (int row_tile = 0; row_tile < 2; row_tile++) {
                    const u32(&levels)[4] = weights.levels[row_tile];
                    if constexpr (HALVES == 2) {
                        mma_s8_half(dots, START_BITS, levels[2 * half], levels[2 * half + 1], inputs.at[half]);
                    } else {
                        mma_s8(dots, START_BITS, levels, inputs.at);
                    }
                    UNROLL for (int at = 0; at < 4; at++) {
                        const int slot = 2 * row_tile + at / 2;
                        float& sum = sums.at[tile][row_tile][at];
                        sum = fmaf(scaled(dots[at], at % 2), weights.scales[half][slot], sum);
                        if (HAS_MIN) sum = fmaf(input_sums[at % 2], weights.mins[half][slot], sum);
                    }
                }
            }
        }
    }

    DEVICE static void decode(const Matrix& matrix, const Group& group, float (&values)[SLOTS][8]) {
        const Unpacked weights = unpack(matrix, group);
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            UNROLL for (int at = 0; at < 8; at++) {
                const int half = at / 4 % HALVES;
                const signed char level = weights.levels[slot / 2][slot % 2 + at / 4 * 2] >> at % 4 * 8;
                values[slot][at] = weights.scales[half][slot] * level + weights.mins[half][slot];
            }
        }
    }
};

// Calls `multiply(sum, weights, inputs)` with each TF32 fragment of 16 columns, whose inputs are `offset` bytes into the
// rows. `weight(slot, at)` is one of the four weights that the lane has there in each slot.
template <int TILES, typename Weight, typename Rows, typename Multiply>
DEVICE void for_each_fragment(Weight weight, const Rows& rows, int offset, Sums<TILES>& sums, Multiply multiply) {
    UNROLL for (int tile = 0; tile < TILES; tile++) {
        const Words<4> inputs = load<Words<4>>(rows.multiplied(tile) + offset + 16 * in_quad());
        UNROLL for (int at = 0; at < 4; at += 2) {
            const u32 x[2] = {inputs.at[at], inputs.at[at + 1]};
            UNROLL for (int row_tile = 0; row_tile < 2; row_tile++) {
                const int upper = 2 * row_tile;
                const int lower = upper + 1;
                const u32 w[4] = {weight(upper, at), weight(lower, at), weight(upper, at + 1), weight(lower, at + 1)};
                multiply(sums.at[tile][row_tile], w, x);
            }
        }
    }
}

enum class Type { F16, BF16 };

// A float format of 16 bits. A chunk is 2 groups, and a group is vectors of 16 bytes for each lane, with its slots in turn.
//
// It is multiplied in TF32, which holds any F16 or BF16 exactly, and has the range that activations need.
template <Type TYPE>
struct Halves {
    static constexpr int INPUT_GROUP_BYTES = 4 * GROUP;

    struct Head {};

    struct Group {
        Words<4> vectors[SLOTS];
    };

    DEVICE static Head load_chunk_head(const u8*, int) { return {}; }

    DEVICE static Group load_group(const u8* chunk, int index, int lane, const Head&) {
        Group loaded;
        UNROLL for (int slot = 0; slot < SLOTS; slot++) loaded.vectors[slot] = load<Words<4>>(chunk + ((index * SLOTS + slot) * WARP + lane) * 16);
        return loaded;
    }

    // The bits of a weight as a float.
    DEVICE static u32 weight(const Group& group, int slot, int at) {
        const u32 bits = group.vectors[slot].at[at / 2] >> at % 2 * 16;
        return TYPE == Type::BF16 ? bits << 16 : __float_as_uint(widen((f16)bits));
    }

    // Rounds to the nearest TF32. Adding to the bits instead would turn a GPU's NaN into a zero.
    DEVICE static u32 rounded(u32 bits) { return __float_as_uint(fmaf(__uint_as_float(bits & 0xff800000u), 0x1p-11f, __uint_as_float(bits))); }

    template <int TILES, typename Rows>
    DEVICE static void multiply(const Matrix&, const Group& group, const Rows& rows, int offset, Sums<TILES>& sums) {
        UNROLL for (int half = 0; half < 2; half++) {
            const auto weight_of = [&](int slot, int at) { return weight(group, slot, 4 * half + at); };
            for_each_fragment(weight_of, rows, offset + 64 * half, sums, [](float(&sum)[4], const u32(&w)[4], const u32(&x)[2]) {
                mma_tf32(sum, w, {rounded(x[0]), rounded(x[1])});
            });
        }
    }

    DEVICE static void decode(const Matrix&, const Group& group, float (&values)[SLOTS][8]) {
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            UNROLL for (int at = 0; at < 8; at++) values[slot][at] = __uint_as_float(weight(group, slot, at));
        }
    }
};

// F32 has the same layout, with two vectors for each slot. Routers are stored in it and must not be rounded, so each
// weight and each input is split into two TF32.
struct Singles {
    static constexpr int INPUT_GROUP_BYTES = 4 * GROUP;

    struct Head {};

    // There are too few registers to load a group ahead, so this only points at the lane's first vector.
    struct Group {
        const u8* vectors;

        DEVICE Words<4> load_half(int slot, int half) const { return load<Words<4>>(vectors + (2 * slot + half) * WARP * 16); }
    };

    DEVICE static Head load_chunk_head(const u8*, int) { return {}; }

    DEVICE static Group load_group(const u8* chunk, int index, int lane, const Head&) { return {chunk + (index * 2 * SLOTS * WARP + lane) * 16}; }

    // What a TF32 leaves out of a float.
    DEVICE static u32 remainder_of(u32 bits) { return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & ~0x1fffu)); }

    template <int TILES, typename Rows>
    DEVICE static void multiply(const Matrix&, const Group& group, const Rows& rows, int offset, Sums<TILES>& sums) {
        NO_UNROLL for (int half = 0; half < 2; half++) {
            Words<4> vectors[SLOTS];
            UNROLL for (int slot = 0; slot < SLOTS; slot++) vectors[slot] = group.load_half(slot, half);
            const auto weight_of = [&](int slot, int at) { return vectors[slot].at[at]; };
            for_each_fragment(weight_of, rows, offset + 64 * half, sums, [](float(&sum)[4], const u32(&w)[4], const u32(&x)[2]) {
                mma_tf32(sum, {remainder_of(w[0]), remainder_of(w[1]), remainder_of(w[2]), remainder_of(w[3])}, x);
                mma_tf32(sum, w, {remainder_of(x[0]), remainder_of(x[1])});
                mma_tf32(sum, w, x);
            });
        }
    }

    DEVICE static void decode(const Matrix&, const Group& group, float (&values)[SLOTS][8]) {
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            UNROLL for (int at = 0; at < 8; at++) values[slot][at] = __uint_as_float(group.load_half(slot, at / 4).at[at % 4]);
        }
    }
};

// Calls `work` with the coding of this index. One launch can thus multiply matrices of several formats, as the query,
// key and value of a Q4_K_M file are. `coding_index` in `packing.rs` has the same order.
template <typename Work>
DEVICE void with_coding(int coding, Work work) {
    switch (coding) {
        case 0: return work(Singles{});
        case 1: return work(Halves<Type::F16>{});
        case 2: return work(Halves<Type::BF16>{});
        case 3: return work(Blocks<4, Levels::Signed>{});                          // Q4_0
        case 4: return work(Blocks<4, Levels::Unsigned>{});                        // Q4_1
        case 5: return work(Blocks<5, Levels::Signed>{});                          // Q5_0
        case 6: return work(Blocks<5, Levels::Unsigned>{});                        // Q5_1
        case 7: return work(Blocks<8, Levels::Signed>{});                          // Q8_0
        case 8: return work(Blocks<2, Levels::Unsigned, 4, 2>{});                  // Q2_K
        case 9: return work(Blocks<3, Levels::Signed, 6, 2>{});                    // Q3_K
        case 10: return work(Blocks<4, Levels::Unsigned, 6>{});                    // Q4_K
        case 11: return work(Blocks<5, Levels::Unsigned, 6>{});                    // Q5_K
        case 12: return work(Blocks<6, Levels::Signed, 8, 2>{});                   // Q6_K
        case 13: return work(Blocks<4, Levels::Table>{});                          // IQ4_NL
        case 14: return work(Blocks<4, Levels::Table, 8>{});                       // IQ4_XS
        case 15: return work(Blocks<4, Levels::Table, 0, 1, Factor::Exponent>{});  // MXFP4
        case 16: return work(Blocks<3, Levels::Table, 6, 2>{});                    // IQ1 and IQ2
        default: return work(Blocks<4, Levels::Table, 6, 2>{});                    // IQ3
    }
}
