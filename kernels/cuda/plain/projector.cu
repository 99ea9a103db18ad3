// The vision projector: a square of patches is shuffled into one row, or pooled and normed, and then projected.
// The merged row exists only in shared memory: [its inputs][a sum for each warp].
#include "../common.cuh"

constexpr int OUTPUTS = 64;

struct ProjectorArgs {
    float* out;
    const float* x;
    // [output][input]
    const float* weight;
    // Read only when pooling.
    const float* norm;
    int side, factor, width, outputs, pools;
    float epsilon;
};

// Grid: [square][set of OUTPUTS].
KERNEL(projector, ProjectorArgs) {
    SHARED(merged);
    const int thread = threadIdx.x, warps = blockDim.x / WARP, patches = a.factor * a.factor, across = a.side / a.factor;
    const int inputs = a.pools ? a.width : patches * a.width;
    const auto patch = [&](int index) {
        const int row = blockIdx.x / across * a.factor + index / a.factor, column = blockIdx.x % across * a.factor + index % a.factor;
        return a.x + (long long)(row * a.side + column) * a.width;
    };
    float squares = 0;
    for (int at = thread; at < inputs; at += blockDim.x) {
        if (a.pools) {
            float mean = 0;
            for (int index = 0; index < patches; index++) mean += patch(index)[at] / patches;
            squares += mean * mean, merged[at] = mean * a.norm[at];
        } else {
            merged[at] = patch(at / a.width)[at % a.width];
        }
    }
    squares = lanes_sum(squares, WARP);
    if (thread % WARP == 0) merged[inputs + thread / WARP] = squares;
    __syncthreads();

    squares = 0;
    for (int warp = 0; warp < warps; warp++) squares += merged[inputs + warp];
    const float scale = a.pools ? 1 / sqrtf(squares / a.width + a.epsilon) : 1;
    const int first = blockIdx.y * OUTPUTS;
    for (int output = first + thread / WARP; output < first + OUTPUTS && WITHIN(output < a.outputs); output += warps) {
        float sum = 0;
        for (int at = thread % WARP; at < inputs; at += WARP) sum += merged[at] * a.weight[(long long)output * inputs + at];
        sum = lanes_sum(sum, WARP);
        if (thread % WARP == 0) a.out[(long long)blockIdx.x * a.outputs + output] = sum * scale;
    }
}
