// What a mixture of experts does before and after its two grouped matmuls.
//
// A *choice* is one of a token's experts: token × used + rank. Each has a row in the matmuls' outputs. Atomics decide
// which job a choice lands in, but its result does not depend on that, and a token's results are added by rank.
#include "output.cuh"

// `Job` in `matmul.cu`.
struct ExpertJob {
    int expert, first, len;
};

struct RouteArgs {
    // The expert and the weight of each choice.
    int* experts;
    float* weights;
    // The choices, sorted by expert, and the jobs that cover them. The jobs that are left over have no tokens.
    int* order;
    ExpertJob* jobs;
    u32* arrivals;
    const float* scores;
    // Either may be null. `Routing::choose` in `kernels/src/ops.rs` explains them, and the four numbers after `used`.
    const float* biases;
    const float* gains;
    // How many tokens there are, without those that pad the batch.
    const int* tokens;
    int count, used, normalize, by_sigmoid;
    float scale;
    // `ExpertGroups` there, or 1 and 1.
    int groups, used_groups;
    int max_jobs, tokens_in_job;
};

// Bits that compare as the float does. They give NaN a place too, so that any scores choose real experts.
DEVICE u32 ordered_bits(float value) {
    const u32 bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A bit for each group of experts that a token keeps. A lane scores one group.
template <typename Biased>
DEVICE u32 best_groups(const RouteArgs& a, Biased biased) {
    if (a.groups == 1) return 1;
    const int group_len = a.count / a.groups;
    float first = -3.4e38f;
    float second = first;
    for (int member = 0; member < group_len && WITHIN(lane() < a.groups); member++) {
        const float score = biased(lane() * group_len + member);
        second = fmaxf(second, fminf(first, score));
        first = fmaxf(first, score);
    }
    const u32 own_bits = ordered_bits(a.by_sigmoid ? first + second : first);
    u32 kept = 0;
    for (int round = 0; round < a.used_groups; round++) {
        const bool is_left = lane() < a.groups && (kept >> lane() & 1) == 0;
        const u32 best_bits = __reduce_max_sync(ALL_LANES, is_left ? own_bits : 0u);
        const u32 reversed_index = __reduce_max_sync(ALL_LANES, is_left && own_bits == best_bits ? u32(WARP - lane()) : 0u);
        kept |= 1u << (WARP - reversed_index);
    }
    return kept;
}

// A warp chooses a token's experts, best first. Of equal scores the first wins.
DEVICE void choose(const RouteArgs& a, int token) {
    const float* scores = a.scores + (long long)token * a.count;
    const auto biased = [&](int expert) { return (a.by_sigmoid ? sigmoid(scores[expert]) : scores[expert]) + (a.biases ? a.biases[expert] : 0); };
    float best_score = 0;
    const auto unnormalized = [&](int expert) { return a.by_sigmoid ? sigmoid(scores[expert]) : expf(scores[expert] - best_score); };

    const u32 kept_groups = best_groups(a, biased);
    const auto is_eligible = [&](int expert) { return a.groups == 1 || (kept_groups >> expert / (a.count / a.groups) & 1); };

    // An expert's key is its score and then its index reversed. Each round finds the greatest key below the last.
    unsigned long long last_key = ~0ull;
    float chosen_total = 0;
    for (int rank = 0; rank < a.used; rank++) {
        unsigned long long own_best = 0;
        for (int expert = lane(); expert < a.count; expert += WARP) {
            const unsigned long long key = (unsigned long long)ordered_bits(biased(expert)) << 32 | (a.count - expert);
            if (is_eligible(expert) && key < last_key && key > own_best) own_best = key;
        }
        const u32 high = __reduce_max_sync(ALL_LANES, (u32)(own_best >> 32));
        const u32 low = __reduce_max_sync(ALL_LANES, own_best >> 32 == high ? (u32)own_best : 0u);
        last_key = (unsigned long long)high << 32 | low;
        const int expert = a.count - low;
        if (rank == 0) best_score = biased(expert);
        chosen_total += unnormalized(expert);
        if (lane() == rank % WARP) a.experts[token * a.used + rank] = expert;
    }

    float total = a.normalize ? fmaxf(chosen_total, 0x1p-126f) : 1;
    if (!a.normalize && !a.by_sigmoid) {
        float own = 0;
        for (int expert = lane(); expert < a.count; expert += WARP) own += unnormalized(expert);
        total = lanes_sum(own, WARP);
    }
    for (int rank = lane(); rank < a.used; rank += WARP) {
        const int expert = a.experts[token * a.used + rank];
        a.weights[token * a.used + rank] = unnormalized(expert) / total * a.scale * (a.gains ? a.gains[expert] : 1);
    }
}

// One block sorts the choices by counting, and cuts each expert's into jobs.
DEVICE void sort_by_expert(const RouteArgs& a, int choices, int* counts, int* next_places) {
    for (int expert = threadIdx.x; expert < a.count; expert += blockDim.x) counts[expert] = 0;
    for (int job = threadIdx.x; job < a.max_jobs; job += blockDim.x) a.jobs[job] = {};
    __syncthreads();
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x) atomicAdd(counts + __ldcg(a.experts + choice), 1);
    __syncthreads();

    for (int expert = threadIdx.x; expert < a.count; expert += blockDim.x) {
        if (counts[expert] == 0) continue;
        int first = 0;
        int job = 0;
        for (int earlier = 0; earlier < expert; earlier++) {
            if (counts[earlier] == 0) continue;
            first += counts[earlier];
            job += divide_up(counts[earlier], a.tokens_in_job);
        }
        next_places[expert] = first;
        for (int done = 0; done < counts[expert]; done += a.tokens_in_job) {
            a.jobs[job++] = {expert, first + done, min(a.tokens_in_job, counts[expert] - done)};
        }
    }
    __syncthreads();
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x) {
        a.order[atomicAdd(next_places + __ldcg(a.experts + choice), 1)] = choice;
    }
}

// Grid: [set of tokens], with a warp for each. Shared memory: a word, and then two for each expert.
KERNEL(experts_route, RouteArgs) {
    SHARED(memory);
    const int token = blockIdx.x * warps() + warp();
    if (WITHIN(token < *a.tokens)) choose(a, token);
    if (!arrives_last(a.arrivals, gridDim.x, memory)) return;
    int* counts = reinterpret_cast<int*>(memory + 1);
    sort_by_expert(a, *a.tokens * a.used, counts, counts + a.count);
}

struct CombineArgs {
    Output out;
    // A row and a weight for each choice.
    const float* results;
    const float* weights;
    int used;
};

KERNEL(experts_combine, CombineArgs) {
    write_each(a.out, [&](long long token, int column) {
        float sum = 0;
        UNROLL_8 for (long long choice = token * a.used; choice < (token + 1) * a.used; choice++) {
            sum = fmaf(a.results[choice * a.out.width + column], a.weights[choice], sum);
        }
        return sum;
    });
}
