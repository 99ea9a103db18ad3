// Attention for streams that add one token. One launch serves them all.
//
// A block takes one split of a stream's keys, one KV head, and up to G of the query heads that share it, so that each
// key and value is read once. It leaves a partial for each query head, and `decode_merge` joins those of the splits:
//
//   partial   [greatest score][sum of weights][weighted values]
#include "attention.cuh"

constexpr int THREADS = 128;
constexpr int SPLIT = 256;

// Grid: [split][KV head × set of G query heads][stream]. The work list has each stream's token.
template <int G>
__device__ void decode(const AttentionArgs& a) {
    SHARED(queries);
    const int thread = threadIdx.x, key_width = a.heads.key_width, value_width = a.heads.value_width;
    float* scores = queries + G * key_width;
    float* sums = scores + G * SPLIT;

    const int sets = (a.group + G - 1) / G, head = blockIdx.y / sets, member = blockIdx.y % sets * G;
    const int index = a.step[a.work + blockIdx.z];
    const Token token = a.token(index);
    const u32* table = a.step + token.table;
    const int start = a.oldest(token.position) + blockIdx.x * SPLIT, keys = min(SPLIT, token.horizon - start);
    const auto partial = [&](int g) {
        return a.out + (a.query_head(blockIdx.z, head, member + g) * gridDim.x + blockIdx.x) * (2 + value_width);
    };
    const auto exists = [&](int g) { return WITHIN(member + g < a.group); };

    for (int at = thread; at < G * key_width; at += THREADS) {
        const float* query = a.q + a.query_head(index, head, member + at / key_width) * key_width;
        queries[at] = exists(at / key_width) ? a.rope.turned(query, at % key_width, a.rotaries, token.rope) : 0;
    }
    __syncthreads();

    // The scores. A thread takes one key at a time, against all G queries.
    for (int key = thread; key < SPLIT; key += THREADS) {
        float products[G] = {};
        if (WITHIN(key < keys)) {
            const Eight* row = reinterpret_cast<const Eight*>(a.pool + a.heads.row(table, start + key) + a.heads.key(head));
            for (int part = 0; part < key_width / 8; part++) {
                const Eight elements = row[part];
                UNROLL for (int e = 0; e < 8; e++) {
                    const float element = widen(elements.at[e]);
                    UNROLL for (int g = 0; g < G; g++) products[g] += element * queries[g * key_width + 8 * part + e];
                }
            }
        }
        UNROLL for (int g = 0; g < G; g++) scores[g * SPLIT + key] = key < keys ? a.score(products[g]) : HIDDEN;
    }
    __syncthreads();

    // The softmax, with one warp for each query head.
    for (int g = thread / WARP; g < G; g += THREADS / WARP) {
        float most = HIDDEN, total = 0;
        for (int key = thread % WARP; key < SPLIT; key += WARP) most = fmaxf(most, scores[g * SPLIT + key]);
        most = lanes_max(most, WARP);
        for (int key = thread % WARP; key < keys; key += WARP) total += scores[g * SPLIT + key] = expf(scores[g * SPLIT + key] - most);
        total = lanes_sum(total, WARP);
        if (thread % WARP == 0 && exists(g)) partial(g)[0] = most, partial(g)[1] = total;
    }
    __syncthreads();

    // The weighted sum of the values. The threads form `shares` teams, each of which takes every `shares`-th key. A
    // thread sums eight elements. Threads that are left over after the last whole team are idle.
    const int parts = value_width / 8, shares = THREADS / parts, share = thread / parts, part = thread % parts;
    float values[G][8] = {};
    for (int key = share; share < shares && key < keys; key += shares) {
        const Eight elements = reinterpret_cast<const Eight*>(a.pool + a.heads.row(table, start + key) + a.heads.value(head))[part];
        UNROLL for (int e = 0; e < 8; e++) {
            const float element = widen(elements.at[e]);
            UNROLL for (int g = 0; g < G; g++) values[g][e] += element * scores[g * SPLIT + key];
        }
    }
    UNROLL for (int g = 0; g < G; g++) {
        UNROLL for (int e = 0; e < 8; e++) sums[8 * thread + e] = values[g][e];
        __syncthreads();
        for (int element = thread; element < value_width && exists(g); element += THREADS) {
            float sum = 0;
            for (int from = 0; from < shares; from++) sum += sums[from * value_width + element];
            partial(g)[2 + element] = sum;
        }
        __syncthreads();
    }
}

KERNEL(decode_1, AttentionArgs) { decode<1>(a); }
KERNEL(decode_2, AttentionArgs) { decode<2>(a); }
KERNEL(decode_4, AttentionArgs) { decode<4>(a); }
KERNEL(decode_8, AttentionArgs) { decode<8>(a); }

struct JoinSplitsArgs {
    float* out;
    const float* partials;
    const u32* step;
    int work, splits, value_width;
};

// Grid: [query head][stream].
KERNEL(decode_merge, JoinSplitsArgs) {
    const int len = 2 + a.value_width;
    const float* partials = a.partials + ((long long)blockIdx.y * gridDim.x + blockIdx.x) * a.splits * len;
    float* out = a.out + ((long long)a.step[a.work + blockIdx.y] * gridDim.x + blockIdx.x) * a.value_width;
    float most = HIDDEN;
    for (int split = 0; split < a.splits; split++) most = fmaxf(most, partials[split * len]);
    for (int element = threadIdx.x; element < a.value_width; element += THREADS) {
        float total = 0, sum = 0;
        for (int split = 0; split < a.splits; split++) {
            const float weight = expf(partials[split * len] - most);
            total += weight * partials[split * len + 1];
            sum += weight * partials[split * len + 2 + element];
        }
        out[element] = sum / total;
    }
}
