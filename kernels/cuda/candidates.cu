// The greatest logits of each row, so that the row itself can stay on the device.
//
// Tokens fall into 256 classes by their id modulo 256. The *floor* is the 128th greatest of the classes' peaks, so at
// least 128 logits reach it, and about 180 do. Those are the candidates. Classes are interleaved because a vocabulary
// keeps its common tokens together.
#include "common.cuh"

constexpr int CLASSES = 256;
constexpr int FLOOR_RANK = 127;
constexpr int CAPACITY = 256;
// The logits of one class in a part of a row.
constexpr int PART_DEPTH = 32;

// `Candidates` in `kernels/src/ops.rs`.
struct Candidates {
    double mass;
    float floor;
    u32 count;
    u32 tokens[CAPACITY];
    float logits[CAPACITY];
};

struct CandidatesArgs {
    Candidates* out;
    // [row][part][class]
    float* peaks;
    const float* logits;
    // For each row, whether its mass is wanted.
    const u32* wants_mass;
    int width, parts;
};

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// Grid: [row][part], with a thread for each class. A logit that is not finite makes its peak infinite.
KERNEL(candidates_peaks, CandidatesArgs) {
    const float* logits = a.logits + (long long)blockIdx.x * a.width;
    float peak = -infinity();
    UNROLL for (int depth = 0; depth < PART_DEPTH; depth++) {
        const int token = (blockIdx.y * PART_DEPTH + depth) * CLASSES + threadIdx.x;
        if (WITHIN(token < a.width)) peak = fmaxf(peak, fabsf(logits[token]) < infinity() ? logits[token] : infinity());
    }
    a.peaks[(blockIdx.x * a.parts + blockIdx.y) * CLASSES + threadIdx.x] = peak;
}

// The next two functions repeat the host's `runtime/src/sample/scan.rs` step for step, so that a logprob has the same
// bits whether or not its row came down.
constexpr int MASS_LANES = 16;
constexpr int MASS_BLOCK = 128;

DEVICE float weight_of(float logit, float greatest) {
    constexpr float ROUND = 12582912.0f + 127;
    const float x = fmaxf(-120, (logit - greatest) * 1.442695f);
    const float rounded = x + ROUND;
    const float fraction = x - (rounded - ROUND);
    const float square = fraction * fraction;
    const float low = (1 + 0.6931472f * fraction) + (0.2402265f + 5.550411e-2f * fraction) * square;
    const float high = (9.618129e-3f + 1.3333558e-3f * fraction) + 1.540353e-4f * square;
    return (low + high * (square * square)) * __uint_as_float(__float_as_uint(rounded) << 23);
}

DEVICE float block_mass(const float* logits, int len, float greatest) {
    const int in_whole_vectors = len / MASS_LANES * MASS_LANES;
    float lanes[MASS_LANES] = {};
    for (int first = 0; first < in_whole_vectors; first += MASS_LANES) {
        UNROLL for (int at = 0; at < MASS_LANES; at++) lanes[at] += weight_of(logits[first + at], greatest);
    }
    float mass = 0;
    UNROLL for (int at = 0; at < MASS_LANES; at++) mass += lanes[at];
    for (int at = in_whole_vectors; at < len; at++) mass += weight_of(logits[at], greatest);
    return mass;
}

// Grid: [row], with a thread for each class. Shared memory: [each class's peak][floor][count][each block's mass].
KERNEL(candidates_gather, CandidatesArgs) {
    SHARED(class_peaks);
    float* floor = class_peaks + CLASSES;
    u32* count = reinterpret_cast<u32*>(floor + 1);
    float* masses = floor + 2;
    const int own_class = threadIdx.x;
    const float* logits = a.logits + (long long)blockIdx.x * a.width;
    const float* peaks = a.peaks + blockIdx.x * a.parts * CLASSES + own_class;
    Candidates& out = a.out[blockIdx.x];

    float peak = -infinity();
    UNROLL_8 for (int part = 0; part < a.parts; part++) peak = fmaxf(peak, peaks[part * CLASSES]);
    class_peaks[own_class] = peak;
    __syncthreads();

    int rank = 0;
    float greatest = peak;
    UNROLL_8 for (int other = 0; other < CLASSES; other++) {
        rank += class_peaks[other] > peak || (class_peaks[other] == peak && other < own_class);
        greatest = fmaxf(greatest, class_peaks[other]);
    }
    if (rank == FLOOR_RANK) {
        *floor = peak;
        // A row that is not finite counts as having too many candidates, so the host takes it whole, and refuses it.
        *count = greatest < infinity() ? 0 : CAPACITY + 1;
    }
    __syncthreads();

    for (int part = 0; part < a.parts; part++) {
        if (peaks[part * CLASSES] < *floor) continue;
        const int first = part * PART_DEPTH * CLASSES + own_class;
        float values[PART_DEPTH];
        UNROLL for (int depth = 0; depth < PART_DEPTH; depth++) values[depth] = logits[WITHIN(first + depth * CLASSES < a.width) ? first + depth * CLASSES : 0];
        UNROLL for (int depth = 0; depth < PART_DEPTH; depth++) {
            if (first + depth * CLASSES >= a.width || values[depth] < *floor) continue;
            const u32 place = atomicAdd(count, 1u);
            if (!WITHIN(place < CAPACITY)) continue;
            out.tokens[place] = first + depth * CLASSES;
            out.logits[place] = values[depth];
        }
    }
    const int blocks = a.wants_mass[blockIdx.x] ? divide_up(a.width, MASS_BLOCK) : 0;
    for (int block = threadIdx.x; block < blocks; block += CLASSES) {
        masses[block] = block_mass(logits + block * MASS_BLOCK, min(MASS_BLOCK, a.width - block * MASS_BLOCK), greatest);
    }
    __syncthreads();

    if (threadIdx.x > 0) return;
    double mass = 0;
    for (int block = 0; block < blocks; block++) mass += masses[block];
    out.mass = mass;
    out.floor = *floor;
    out.count = *count;
}
