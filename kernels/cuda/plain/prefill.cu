// Attention for runs of many tokens, on the tensor cores, with an online softmax. Scores never leave the registers.
//
// A *row* is a query head of a token: token × group + member. Each warp has 16 rows, and the block goes through their
// keys a page at a time. Shared memory, in f16, with 8 of padding on each line to spread it over the banks:
//
//   queries [row][key width]    keys [32 tokens][key width]    values [COLUMNS of the value width][32 tokens]
//
// A head wider than COLUMNS takes several blocks, which each compute the scores.
#include "attention.cuh"
#include "../mma.cuh"

constexpr int PAD = 8;

DEVICE u32 pair_at(const f16* line, int element) { return *reinterpret_cast<const u32*>(line + element); }

// Grid: [tile of rows][KV head][part of the value width]. The work list has [first row][end of its run's rows].
template <int COLUMNS>
__device__ void prefill(const AttentionArgs& a) {
    SHARED(memory);
    const int thread = threadIdx.x, threads = blockDim.x, rows = threads / 2, head = blockIdx.y, column = blockIdx.z * COLUMNS;
    const int key_width = a.heads.key_width, depth = (key_width + 15) / 16 * 16, line = depth + PAD;
    f16* queries = reinterpret_cast<f16*>(memory);
    f16* keys = queries + rows * line;
    f16* values = keys + PAGE * line;

    const int first_row = a.step[a.work + 2 * blockIdx.x], end_row = min(first_row + rows, (int)a.step[a.work + 2 * blockIdx.x + 1]);
    const auto query_head = [&](int row) { return a.query_head(row / a.group, head, row % a.group); };
    const Token first = a.token(first_row / a.group);
    const int horizon = a.token((end_row - 1) / a.group).horizon;

    for (int at = thread; at < rows * depth; at += threads) {
        const int row = first_row + at / depth, element = at % depth;
        float query = 0;
        if (WITHIN(row < end_row && element < key_width)) {
            query = a.rope.turned(a.q + query_head(row) * key_width, element, a.rotaries, a.token(row / a.group).rope);
        }
        queries[at / depth * line + element] = narrow(query);
    }

    // This lane's two rows are `own` and `own + 8`, and its columns of each tile are `t` and `t + 1`.
    const int g = thread % WARP / 4, t = thread % 4 * 2, own = thread / WARP * 16 + g;
    int oldest[2], end[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const Token token = a.token(min(first_row + own + 8 * half, end_row - 1) / a.group);
        oldest[half] = a.oldest(token.position), end[half] = token.horizon;
    }
    float most[2] = {HIDDEN, HIDDEN}, total[2] = {}, sums[COLUMNS / 8][4] = {};

    for (int start = a.oldest(first.position) / PAGE * PAGE; start < horizon; start += PAGE) {
        const f16* page = a.pool + a.heads.row(a.step + first.table, start);
        const auto load = [&](int key, int base, int element, int width) {
            const f16* from = page + key * a.heads.row_len() + base + element;
            // The page may hold stale data past the last key that any row sees, so that is read as zeros.
            return WITHIN(start + key < horizon && element < width) ? *reinterpret_cast<const Eight*>(from) : Eight{};
        };
        for (int at = thread; at < PAGE * depth / 8; at += threads) {
            const int key = at / (depth / 8), element = at % (depth / 8) * 8;
            *reinterpret_cast<Eight*>(keys + key * line + element) = load(key, a.heads.key(head), element, key_width);
        }
        for (int at = thread; at < PAGE * COLUMNS / 8; at += threads) {
            const int key = at % PAGE, element = at / PAGE * 8;
            const Eight elements = load(key, a.heads.value(head), column + element, a.heads.value_width);
            UNROLL for (int e = 0; e < 8; e++) values[(element + e) * (PAGE + PAD) + key] = elements.at[e];
        }
        __syncthreads();

        float scores[PAGE / 8][4] = {};
        for (int k = t; k < depth; k += 16) {
            const f16 *upper = queries + own * line, *lower = upper + 8 * line;
            const u32 q[4] = {pair_at(upper, k), pair_at(lower, k), pair_at(upper, k + 8), pair_at(lower, k + 8)};
            UNROLL for (int n = 0; n < PAGE / 8; n++) {
                const u32 key[2] = {pair_at(keys + (8 * n + g) * line, k), pair_at(keys + (8 * n + g) * line, k + 8)};
                mma_f16(scores[n], q, key);
            }
        }
        UNROLL for (int half = 0; half < 2; half++) {
            float greatest = most[half];
            UNROLL for (int at = 0; at < PAGE / 4; at++) {
                float& score = scores[at / 2][2 * half + at % 2];
                const int position = start + at / 2 * 8 + t + at % 2;
                score = position >= oldest[half] && position < end[half] ? a.score(score) : HIDDEN;
                greatest = fmaxf(greatest, score);
            }
            greatest = lanes_max(greatest, 4);
            // Until a row has seen a key, its greatest score is HIDDEN, and each hidden key gets the weight 1. That is
            // harmless, since the first real score makes `fade` 0.
            const float fade = expf(most[half] - greatest);
            most[half] = greatest, total[half] *= fade;
            UNROLL for (int at = 0; at < PAGE / 4; at++) {
                float& score = scores[at / 2][2 * half + at % 2];
                total[half] += score = expf(score - greatest);
            }
            UNROLL for (int n = 0; n < COLUMNS / 8; n++) sums[n][2 * half] *= fade, sums[n][2 * half + 1] *= fade;
        }
        UNROLL for (int k = 0; k < PAGE / 16; k++) {
            const float(&left)[4] = scores[2 * k], (&right)[4] = scores[2 * k + 1];
            const u32 weights[4] = {pair_of(left[0], left[1]), pair_of(left[2], left[3]), pair_of(right[0], right[1]), pair_of(right[2], right[3])};
            UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
                const f16* elements = values + (8 * n + g) * (PAGE + PAD) + 16 * k;
                const u32 value[2] = {pair_at(elements, t), pair_at(elements, t + 8)};
                mma_f16(sums[n], weights, value);
            }
        }
        __syncthreads();
    }

    UNROLL for (int half = 0; half < 2; half++) {
        const int row = first_row + own + 8 * half;
        const float scale = 1 / lanes_sum(total[half], 4);
        float* out = a.out + query_head(row) * a.heads.value_width + column;
        UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
            if (WITHIN(row < end_row && column + 8 * n < a.heads.value_width)) {
                out[8 * n + t] = sums[n][2 * half] * scale, out[8 * n + t + 1] = sums[n][2 * half + 1] * scale;
            }
        }
    }
}

KERNEL(prefill_64, AttentionArgs) { prefill<64>(a); }
KERNEL(prefill_128, AttentionArgs) { prefill<128>(a); }
