// The layers that carry a state: `kernels/src/cpu/recurrent` gives their formulas and layouts.
//
// Each writes its output and its states. A thread keeps to its own part of a state, so there is no barrier.
#include "common.cuh"

constexpr int THREADS = 128;

constexpr int MAX_SNAPSHOTS = 3;

// Where a state starts among all of them, in floats.
struct StateStart {
    u32 low, high;

    __device__ long long get() const { return (long long)high << 32 | low; }
};

// One sequence of the batch: `RecurrentSequence` in `kernels/src/ops.rs`. One of no tokens only pads the batch.
struct Run {
    StateStart state, snapshots[MAX_SNAPSHOTS];
    int token, len, fresh, snapshot_count;
};

struct DelayArgs {
    float* out;
    float* states;
    const Run* runs;
    const float* x;
    int offset, width;
};

// Grid: [columns][run].
KERNEL(recurrent_delay, DelayArgs) {
    const int column = blockIdx.x * THREADS + threadIdx.x;
    const Run run = a.runs[blockIdx.y];
    if (run.len == 0) return;
    const auto in = [&](StateStart state) -> float& { return a.states[state.get() + a.offset + column]; };
    if (WITHIN(column < a.width)) {
        float last = run.fresh ? 0 : in(run.state);
        for (int token = 0; token < run.len; token++) {
            const long long place = (long long)(run.token + token) * a.width + column;
            a.out[place] = last;
            last = a.x[place];
            if (token < run.snapshot_count) in(a.runs[blockIdx.y].snapshots[token]) = last;
        }
        in(run.state) = last;
    }
}

struct ConvolveArgs {
    float* out;
    float* states;
    const Run* runs;
    const float* x;
    const float* weights;
    int offset, channels, taps;
};

// Grid: [channels][run].
KERNEL(recurrent_convolve, ConvolveArgs) {
    const int channel = blockIdx.x * THREADS + threadIdx.x, kept = a.taps - 1;
    const Run run = a.runs[blockIdx.y];
    if (run.len == 0) return;
    float* state = a.states + run.state.get() + a.offset + channel;
    const auto place = [&](int token) { return (long long)(run.token + token) * a.channels + channel; };
    const auto input = [&](int token) { return token >= 0 ? a.x[place(token)] : run.fresh ? 0 : state[(kept + token) * a.channels]; };
    if (WITHIN(channel < a.channels)) {
        for (int token = 0; token < run.len; token++) {
            float sum = 0;
            for (int tap = 0; tap < a.taps; tap++) sum += a.weights[channel * a.taps + tap] * input(token - kept + tap);
            a.out[place(token)] = sum * sigmoid(sum);
            if (token < run.snapshot_count) {
                float* snapshot = a.states + a.runs[blockIdx.y].snapshots[token].get() + a.offset + channel;
                for (int tap = 0; tap < kept; tap++) snapshot[tap * a.channels] = input(token + 1 - kept + tap);
            }
        }
        for (int tap = 0; tap < kept; tap++) state[tap * a.channels] = input(run.len - kept + tap);
    }
}

struct DeltaArgs {
    float* out;
    float* states;
    const Run* runs;
    const float* x;
    const float* forget;
    const float* strength;
    const float* rate;
    const float* bias;
    int offset, key_heads, key_width, tiled, decays;
};

constexpr int COLUMNS = 32;
constexpr int PARTS = THREADS / COLUMNS;

// Grid: [block of the state][head][run]. Four neighbouring threads share a column, which they hold in shared memory.
KERNEL(recurrent_delta, DeltaArgs) {
    SHARED(held);
    const int heads = gridDim.y;
    const int head = blockIdx.y;
    const int width = a.key_width;
    const int value_width = gridDim.x * COLUMNS;
    const int part = threadIdx.x % PARTS;
    const int column = threadIdx.x / PARTS;
    const int element = blockIdx.x * COLUMNS + column;
    const int key_head = a.tiled ? head % a.key_heads : head / (heads / a.key_heads);
    const Run run = a.runs[blockIdx.z];
    if (run.len == 0) return;
    const int own_start = a.offset + (head * gridDim.x + blockIdx.x) * width * COLUMNS + column;
    float* state = a.states + run.state.get() + own_start;
    const auto own = [&](int row) -> float& { return held[row / PARTS * THREADS + threadIdx.x]; };

    for (int row = part; row < width; row += PARTS) own(row) = run.fresh ? 0 : state[row * COLUMNS];
    for (long long token = run.token; token < run.token + run.len; token++) {
        const float* x = a.x + token * (2 * a.key_heads * width + heads * value_width);
        const float *query = x + key_head * width, *key = query + a.key_heads * width;
        const auto decay_of = [&](int row) {
            const float sum = a.forget[(token * heads + head) * a.decays + row] + a.bias[head * a.decays + row];
            return expf(a.rate[head] * (sum > 20 ? sum : log1pf(expf(sum))));
        };
        const float shared_decay = decay_of(0);
        // These are q · q, k · k and q · k, and then k and q times this column of the decayed state.
        float queries = 0, keys = 0, both = 0, known = 0, found = 0;
        for (int row = part; row < width; row += PARTS) {
            const float q = query[row];
            const float k = key[row];
            own(row) *= a.decays > 1 ? decay_of(row) : shared_decay;
            queries += q * q;
            keys += k * k;
            both += q * k;
            known += own(row) * k;
            found += own(row) * q;
        }
        const float query_scale = 1 / sqrtf((lanes_sum(queries, PARTS) + 1e-6f) * width);
        const float key_scale = 1 / sqrtf(lanes_sum(keys, PARTS) + 1e-6f);
        const float error = x[2 * a.key_heads * width + head * value_width + element] - lanes_sum(known, PARTS) * key_scale;
        const float change = error * sigmoid(a.strength[token * heads + head]) * key_scale;
        const float result = (lanes_sum(found, PARTS) + lanes_sum(both, PARTS) * change) * query_scale;
        if (part == 0) a.out[(token * heads + head) * value_width + element] = result;
        for (int row = part; row < width; row += PARTS) own(row) += key[row] * change;
        if (token - run.token < run.snapshot_count) {
            float* snapshot = a.states + a.runs[blockIdx.z].snapshots[token - run.token].get() + own_start;
            for (int row = part; row < width; row += PARTS) snapshot[row * COLUMNS] = own(row);
        }
    }
    for (int row = part; row < width; row += PARTS) state[row * COLUMNS] = own(row);
}
