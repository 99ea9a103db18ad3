// How a kernel writes a value of the graph.
//
// A value that a matmul reads is also written in the form that the matmul takes, which saves a kernel for that. This is
// its *prepared* form. For a block format it is a *record* for each group of 32 columns:
//
//   [32 signed bytes, in fragment order][their scale][the scale × their sum]
//
// A record is the counterpart of a block of ggml's Q8_1. A float format reads the floats themselves, unless the width
// is no multiple of 32: then the prepared form is the floats again, padded with zeros.
#pragma once

#include "common.cuh"

constexpr int GROUP = 32;
constexpr int RECORD_BYTES = 40;

struct Output {
    // Either may be null.
    float* floats;
    u8* prepared;
    int width;
    // Bytes in a row of the prepared form.
    int prepared_pitch;

    DEVICE float& at(long long row, int column) const { return floats[row * width + column]; }

    // Writes the group of columns from `first` on. A whole warp calls it, and each lane has the value of one column.
    DEVICE void write(long long row, int first, float value) const {
        const int column = first + lane();
        if (floats && WITHIN(column < width)) at(row, column) = value;
        if (!prepared) return;
        u8* prepared_row = prepared + row * prepared_pitch;
        if (width % GROUP == 0) {
            write_record(prepared_row + first / GROUP * RECORD_BYTES, value);
        } else {
            reinterpret_cast<float*>(prepared_row)[column] = column < width ? value : 0;
        }
    }

    DEVICE static void write_record(u8* record, float value) {
        // Magnitudes compare as their bits do, and a NaN wins. It reaches the product through the scale.
        const float greatest = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(value) & 0x7fffffffu));
        // Below this bound the reciprocal could overflow.
        const int code = __float2int_rn(value * (greatest > 1e-30f ? 127 / greatest : 0));
        const int sum = __reduce_add_sync(ALL_LANES, code);
        // Lane t of a quad multiplies the columns from 4t and from 16 + 4t, and finds those eight side by side.
        record[lane() % 16 / 4 * 8 + lane() / 16 * 4 + lane() % 4] = code;
        // The scale gives up its last two bits, so that three times it is exact. `formats.cuh` relies on that.
        const float scale = __uint_as_float(__float_as_uint(greatest / 127) & ~3u);
        if (lane() < 2) reinterpret_cast<float*>(record + GROUP)[lane()] = lane() == 0 ? scale : scale * sum;
    }
};

// `Activation` in `kernels/src/ops.rs`, or none.
enum class Activation : int { None, Silu, Gelu, Sigmoid, ExactGelu, ClampedSilu };

// A NaN stays one, which `fminf` would not let it.
DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }

DEVICE float activate(Activation activation, float x) {
    switch (activation) {
        case Activation::Silu: return x * sigmoid(x);
        case Activation::Gelu: return x * sigmoid(1.5957692f * x * fmaf(0.044715f * x, x, 1));
        case Activation::Sigmoid: return sigmoid(x);
        case Activation::ExactGelu: return 0.5f * x * (1 + erff(x * 0.70710678f));
        case Activation::ClampedSilu: return at_most(x, 7) * sigmoid(1.702f * at_most(x, 7));
        default: return x;
    }
}

// What the activation is multiplied by in a gated block, given the up projection.
DEVICE float gated(Activation activation, float up) { return activation == Activation::ClampedSilu ? 1 - at_most(-at_most(up, 7), 7) : up; }

// Writes `value_of(row, column)` to every place of `out`. Grid: [row][set of groups], with a warp for each group.
template <typename Function>
DEVICE void write_each(const Output& out, Function value_of) {
    const long long row = blockIdx.x;
    const int first = (blockIdx.y * warps() + warp()) * GROUP;
    if (!WITHIN(first < out.width)) return;
    out.write(row, first, WITHIN(first + lane() < out.width) ? value_of(row, first + lane()) : 0);
}
