// How attention finds and reads a key or a value, in either type of KV cache. A *record* is one head's key or value.
//
//   a token's row     [every head's key, then every head's value]
//   an f16 record     [its elements]
//   an 8-bit record   [a signed byte for each element][their scale, a float]
//
// Both are what the CPU exports. So an 8-bit key is padded to a multiple of 16 elements, and has been through the
// Hadamard transform. `heads.key_width` is that padded width here. A latent cache is always f16.
#pragma once

#include "heads.cuh"

template <bool INT8>
struct Records {
    Heads heads;

    static DEVICE int bytes(int width) { return INT8 ? width + 4 : 2 * width; }

    DEVICE int key(int head) const { return head * bytes(heads.key_width); }
    DEVICE int value(int head) const { return INT8 ? key(heads.count) + head * bytes(heads.value_width) : 2 * heads.value(head); }
    DEVICE int row_bytes() const { return INT8 ? value(heads.count) : 2 * heads.row_len(); }

    // Where the row of a stream's position starts in the pool.
    DEVICE long long row(const u32* table, int position) const {
        return ((long long)table[position / PAGE] * PAGE + position % PAGE) * row_bytes();
    }

    // Eight elements of a record of `width`, from `first` on, as f16.
    static DEVICE Words<4> load_as_f16(const u8* record, int width, int first) {
        if constexpr (!INT8) return load<Words<4>>(record + 2 * first);
        // No code times this scale is too large for f16. A record with an element beyond 65,000 shrinks to fit.
        const float scale = fminf(load<float>(record + width), 511.0f);
        Words<4> halves;
        UNROLL for (int word = 0; word < 2; word++) {
            const u32 codes = load<u32>(record + first + 4 * word);
            const auto element = [&](int byte) { return (signed char)(codes >> 8 * byte) * scale; };
            halves.at[2 * word] = pair_of(element(0), element(1));
            halves.at[2 * word + 1] = pair_of(element(2), element(3));
        }
        return halves;
    }
};
