// Ops that treat each token's row alone. `Op` in `models/src/graph.rs` gives their formulas.
#include "output.cuh"

struct NormArgs {
    Output out;
    const float* x;
    // Either may be null. With a bias it is a layer norm, and without an RMS norm.
    const float* weight;
    const float* bias;
    // The columns that are normed together.
    int len;
    float epsilon;
};

// The sum of a value of each thread. `warp_sums` is a float of shared memory for each warp.
DEVICE float block_sum(float value, float* warp_sums) {
    value = lanes_sum(value, WARP);
    if (lane() == 0) warp_sums[warp()] = value;
    __syncthreads();
    float sum = 0;
    for (int from = 0; from < warps(); from++) sum += warp_sums[from];
    return sum;
}

// Grid: [row][part of `len` columns][share]. Each share computes the same sums, and writes some of the groups. The
// order of those sums follows from the number of threads, which follows from `len` alone.
KERNEL(rows_norm, NormArgs) {
    SHARED(warp_sums);
    const int start = blockIdx.y * a.len;
    const float* x = a.x + (long long)blockIdx.x * a.out.width + start;
    float mean = 0;
    if (a.bias) {
        for (int at = threadIdx.x; at < a.len; at += blockDim.x) mean += x[at];
        mean = block_sum(mean, warp_sums + warps()) / a.len;
    }
    float squares = 0;
    UNROLL_8 for (int at = threadIdx.x; at < a.len; at += blockDim.x) squares = fmaf(x[at] - mean, x[at] - mean, squares);
    const float scale = 1 / sqrtf(block_sum(squares, warp_sums) / a.len + a.epsilon);

    for (int first = (blockIdx.z * warps() + warp()) * GROUP; first < a.len; first += gridDim.z * blockDim.x) {
        const int at = first + lane();
        float value = 0;
        if (WITHIN(at < a.len)) value = (x[at] - mean) * scale * (a.weight ? a.weight[at] : 1) + (a.bias ? a.bias[at] : 0);
        a.out.write(blockIdx.x, start + first, value);
    }
}

// An op of one or two operands that are as wide as its output, unless it says otherwise.
struct MapArgs {
    Output out;
    const float* x;
    const float* y;
    Activation activation;
    float factor;

    DEVICE float x_at(long long row, int column) const { return x[row * out.width + column]; }
    DEVICE float y_at(long long row, int column) const { return y[row * out.width + column]; }
};

KERNEL(rows_add, MapArgs) {
    write_each(a.out, [&](long long row, int column) { return a.x_at(row, column) + a.y_at(row, column); });
}

// With no activation and no `y` it is a copy, which serves to prepare a value.
KERNEL(rows_activate, MapArgs) {
    write_each(a.out, [&](long long row, int column) { return activate(a.activation, a.x_at(row, column)) * (a.y ? gated(a.activation, a.y_at(row, column)) : 1); });
}

// `y` is one float, or null.
KERNEL(rows_scale, MapArgs) {
    write_each(a.out, [&](long long row, int column) { return a.x_at(row, column) * (a.factor * (a.y ? *a.y : 1)); });
}

// `y` is a float for each row.
KERNEL(rows_weigh, MapArgs) {
    write_each(a.out, [&](long long row, int column) { return a.x_at(row, column) * a.y[row]; });
}

KERNEL(rows_cap, MapArgs) {
    write_each(a.out, [&](long long row, int column) { return a.factor * tanhf(a.x_at(row, column) / a.factor); });
}

KERNEL(rows_zeros, Output) {
    write_each(a, [](long long, int) { return 0.0f; });
}

struct ClampArgs {
    Output out;
    const float* x;
    float min, max;
};

// A NaN stays one, which `fminf` would not let it.
KERNEL(rows_clamp, ClampArgs) {
    write_each(a.out, [&](long long row, int column) {
        const float x = a.x[row * a.out.width + column];
        return x < a.min ? a.min : x > a.max ? a.max : x;
    });
}

struct StandardizeArgs {
    Output out;
    const float* x;
    const float* bias;
    const float* scale;
};

KERNEL(rows_standardize, StandardizeArgs) {
    write_each(a.out, [&](long long row, int column) { return (a.x[row * a.out.width + column] - a.bias[column]) * a.scale[column]; });
}

struct SelectArgs {
    Output out;
    const float* x;
    const u32* rows;
};

KERNEL(rows_select, SelectArgs) {
    write_each(a.out, [&](long long row, int column) { return a.x[(long long)a.rows[row] * a.out.width + column]; });
}

struct SliceArgs {
    Output out;
    const float* x;
    int each, first, len;
};

KERNEL(rows_slice, SliceArgs) {
    const int parts = a.out.width / a.len;
    write_each(a.out, [&](long long row, int column) { return a.x[(row * parts + column / a.len) * a.each + a.first + column % a.len]; });
}

struct JoinArgs {
    Output out;
    const float* x;
    const float* y;
    // The columns in a part of each.
    int x_len, y_len;
};

KERNEL(rows_join, JoinArgs) {
    const int len = a.x_len + a.y_len;
    write_each(a.out, [&](long long row, int column) {
        const long long part = row * (a.out.width / len) + column / len;
        const int at = column % len;
        return at < a.x_len ? a.x[part * a.x_len + at] : a.y[part * a.y_len + at - a.x_len];
    });
}

struct MergeArgs {
    Output out;
    const float* x;
    int side, factor, takes_mean;
};

KERNEL(rows_merge, MergeArgs) {
    const int patches = a.factor * a.factor;
    const int across = a.side / a.factor;
    const int width = a.takes_mean ? a.out.width : a.out.width / patches;
    write_each(a.out, [&](long long square, int column) {
        const auto patch = [&](int index) {
            const long long row = square / across * a.factor + index / a.factor;
            return a.x + (row * a.side + square % across * a.factor + index % a.factor) * width;
        };
        if (!a.takes_mean) return patch(column / width)[column % width];
        float sum = 0;
        for (int index = 0; index < patches; index++) sum += patch(index)[column];
        return sum / patches;
    });
}
