// The layout of a KV page, and RoPE.
#pragma once

#include "common.cuh"

constexpr int PAGE = 32;
// The score of a key that is not seen. It is finite, so that the difference of two is 0.
constexpr float HIDDEN = -1e30f;

// Pages hold finite numbers only, so that a weight of 0 always hides a key.
DEVICE float within_f16(float value) { return fminf(fmaxf(value, -65504.0f), 65504.0f); }
DEVICE f16 narrow(float value) { return nearest(within_f16(value)); }

DEVICE u32 pair_of(float low, float high) { return nearest(low) | (u32)nearest(high) << 16; }

// One layer's f16 pool is [page][32 tokens][every head's key, then every head's value].
struct Heads {
    int count, key_width, value_width;
    // Whether a value is the last elements of its key. A row then has only the keys.
    int latent;

    __device__ int row_len() const { return count * (key_width + (latent ? 0 : value_width)); }
    __device__ int key(int head) const { return head * key_width; }
    __device__ int value(int head) const { return latent ? key(head + 1) - value_width : key(count) + head * value_width; }
    // Where the row of a stream's position starts.
    __device__ long long row(const u32* table, int position) const {
        return ((long long)table[position / PAGE] * PAGE + position % PAGE) * row_len();
    }
};

// `RopePosition` in `kernels/src/grid.rs`.
struct RopePosition {
    int time, row, column;

    DEVICE static RopePosition on_all_axes(int position) { return {position, position, position}; }
    DEVICE int on(int axis) const { return axis == 0 ? time : axis == 1 ? row : column; }
};

// What RoPE does to one pair of a head.
struct Rotary {
    // Radians per position.
    float frequency;
    int axis;
};

// A step's description has one of these for each token of the batch.
struct Token {
    int position;
    // The position after the last key that it sees. It is 0 in a token that only pads the batch.
    int horizon;
    // Where its stream's page table starts.
    int table;
    RopePosition rope;
    // 1 if it takes LongRoPE's frequencies for long windows, which follow the usual ones in the table of `Rotary`.
    int long_rope;
    float query_gain;
};

struct Rope {
    int pairs;
    // Whether element 2i is paired with 2i + 1, rather than i with i + pairs.
    int adjacent;

    __device__ int first(int pair) const { return adjacent ? 2 * pair : pair; }
    __device__ int second(int pair) const { return adjacent ? 2 * pair + 1 : pair + pairs; }

    // One element of a head, after RoPE for `position`.
    template <typename Head>
    __device__ float turned(Head head, int element, const Rotary* rotaries, RopePosition position) const {
        if (element >= 2 * pairs) return widen(head[element]);
        const int pair = adjacent ? element / 2 : element % pairs;
        const float x = widen(head[first(pair)]), y = widen(head[second(pair)]);
        float sine, cosine;
        sincosf(rotaries[pair].frequency * position.on(rotaries[pair].axis), &sine, &cosine);
        return element == first(pair) ? x * cosine - y * sine : y * cosine + x * sine;
    }
};
