// out = activation(x · weightᵀ + bias) × (x · upᵀ + up_bias) + residual, for up to three such products of one input.
//
// The order of sums is the same in any batch. A chunk's sum starts at 0 and takes its groups in turn (`formats.cuh`).
// The total starts at 0 and takes the chunks' sums in turn. So it does not matter which warp computes a chunk:
//
// - The *narrow* kernels, for decode, give a block one strip, and its warps share out the chunks.
// - The *wide* kernels, for prefill, give each warp a strip of its own, and the warps share the inputs.
//
// Grid: [job][block of strips, through all products][part of a stack]. A *job* is some tokens that take one matrix.
#include "formats.cuh"

struct Product {
    Output out;
    // Any of the biases, `residual` and `up.weights` may be null. A bias has the values of each part of a stack in turn.
    const float* bias;
    const float* up_bias;
    const float* residual;
    Matrix weight, up;
    Activation activation;
    // Its first `blockIdx.y`.
    int first_block;
};

struct Job {
    // The matrix of a stack that it takes, such as an expert's.
    int part;
    int first, len;
};

struct MatmulArgs {
    Product products[3];
    // In a mixture of experts: the jobs, and the row of the output for each of their tokens. Otherwise both are null,
    // and the jobs are the batch's tokens in order.
    const Job* jobs;
    const int* order;
    int tokens;
    // How many consecutive rows of the output have one row of the input, as a token's experts do.
    int shared_rows;
};

// Floats in a token's row of sums in shared memory. The padding spreads a fragment over the banks.
constexpr int SUMS_PITCH = STRIP + 4;
// The most bytes in a token's chunk of inputs in shared memory, with padding for the same reason.
constexpr int STAGED_PITCH = 352;

// What one block computes.
struct Task {
    const MatmulArgs& a;
    const Product& product;
    Job job;

    DEVICE static Task of(const MatmulArgs& a, int tokens_in_job) {
        const int index = (int)blockIdx.y >= a.products[2].first_block ? 2 : (int)blockIdx.y >= a.products[1].first_block;
        const int first = blockIdx.x * tokens_in_job;
        return {a, a.products[index], a.jobs ? a.jobs[blockIdx.x] : Job{(int)blockIdx.z, first, min(tokens_in_job, a.tokens - first)}};
    }

    DEVICE int block() const { return blockIdx.y - product.first_block; }
    DEVICE int strips() const { return divide_up(product.out.width, STRIP); }
    DEVICE int passes() const { return product.up.weights ? 2 : 1; }
    DEVICE const Matrix& matrix(int pass) const { return pass == 0 ? product.weight : product.up; }

    DEVICE int output_row(int token) const { return a.order ? a.order[job.first + token] : (job.first + token) * gridDim.z + job.part; }

    // A tile that the job does not fill multiplies its last token again.
    DEVICE int input_row(int token) const { return output_row(WITHIN(token < job.len) ? token : job.len - 1) / a.shared_rows; }

    DEVICE const u8* chunk_of(const Matrix& matrix, int strip, int chunk) const {
        return matrix.weights + ((long long)job.part * strips() + strip) * matrix.strip_bytes + chunk * matrix.chunk_bytes;
    }

    // Applies the fused ops to a token's totals, of which each lane has one. The first pass of a gated product leaves
    // its result in the output, where the same thread finds it in the second.
    DEVICE void finish(int pass, int token, int strip, float total) const {
        const long long row = output_row(token);
        const int column = strip * STRIP + lane();
        const bool is_last_pass = pass + 1 == passes();
        if (WITHIN(column < product.out.width)) {
            const float* bias = pass == 0 ? product.bias : product.up_bias;
            if (bias) total += bias[job.part * product.out.width + column];
            total = pass == 0 ? activate(product.activation, total) : gated(product.activation, total) * product.out.at(row, column);
            if (!is_last_pass) product.out.at(row, column) = total;
            if (is_last_pass && product.residual) total += product.residual[row * product.out.width + column];
        }
        if (is_last_pass) product.out.write(row, strip * STRIP, total);
    }
};

DEVICE int groups_in(const Matrix& matrix, int chunk) { return min(matrix.chunk_groups, matrix.groups - chunk * matrix.chunk_groups); }

DEVICE void prefetch_chunk(const Task& task, const Matrix& matrix, int strip, int chunk) {
    const int bytes = min(matrix.chunk_bytes, matrix.strip_bytes - chunk * matrix.chunk_bytes);
    NO_UNROLL for (int at = 128 * lane(); at < bytes; at += 128 * WARP) prefetch(task.chunk_of(matrix, strip, chunk) + at);
}

// The sums of one chunk, whose inputs start `offset` bytes into `rows`. Each group is loaded while the one before it is
// multiplied.
template <typename Coding, int TILES, typename Rows>
DEVICE Sums<TILES> multiply_chunk(const Matrix& matrix, const u8* chunk, int groups, const Rows& rows, int offset) {
    Sums<TILES> sums = {};
    const int own_lane = afresh(lane());
    const auto head = Coding::load_chunk_head(chunk, own_lane);
    auto group = Coding::load_group(chunk, 0, own_lane, head);
    NO_UNROLL for (int index = 0; index < groups; index++) {
        const auto next = Coding::load_group(chunk, WITHIN(index + 1 < groups) ? index + 1 : index, own_lane, head);
        Coding::multiply(matrix, group, rows, offset + index * Coding::INPUT_GROUP_BYTES, sums);
        group = next;
    }
    return sums;
}

// Writes a warp's fragments to shared memory as [token][row].
template <int TILES>
DEVICE void transpose(const Sums<TILES>& sums, float* to) {
    UNROLL for (int tile = 0; tile < TILES; tile++) {
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            UNROLL for (int token = 0; token < 2; token++) {
                to[(8 * tile + 2 * in_quad() + token) * SUMS_PITCH + 8 * slot + quad()] = sums.at[tile][slot / 2][slot % 2 * 2 + token];
            }
        }
    }
}

// Rows of inputs that are read where they are, through the L1 cache.
template <int TILES>
struct GlobalRows {
    const u8* inputs;
    u32 offsets[TILES][3];

    DEVICE GlobalRows(const Task& task, const Matrix& matrix) : inputs(matrix.inputs) {
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            UNROLL for (int which = 0; which < 3; which++) {
                const int token = 8 * tile + (which == 2 ? quad() : 2 * in_quad() + which);
                offsets[tile][which] = (u32)task.input_row(token) * matrix.input_pitch;
            }
        }
    }

    DEVICE const u8* multiplied(int tile) const { return inputs + offsets[tile][2]; }
    DEVICE const u8* received(int tile, int token) const { return inputs + offsets[tile][token]; }
};

// Shared memory: [token][total of each row], and then [warp][token][sum of each row].
template <int TILES>
DEVICE void narrow(const MatmulArgs& a) {
    constexpr int TOKENS = 8 * TILES;
    SHARED(totals);
    float* chunk_sums = totals + TOKENS * STRIP;
    const Task task = Task::of(a, TOKENS);
    if (task.job.len == 0) return;
    const int strip = task.block();
    NO_UNROLL for (int pass = 0; pass < task.passes(); pass++) prefetch_chunk(task, task.matrix(pass), strip, warp());

    NO_UNROLL for (int pass = 0; pass < task.passes(); pass++) {
        const Matrix& matrix = task.matrix(pass);
        const GlobalRows<TILES> rows(task, matrix);
        NO_UNROLL for (int first = 0; first < matrix.chunks; first += warps()) {
            const int chunk = first + warp();
            if (chunk < matrix.chunks) {
                prefetch_chunk(task, matrix, strip, chunk + warps());
                const int offset = chunk * matrix.chunk_groups * matrix.input_group_bytes;
                with_coding(matrix.coding, [&](auto coding) {
                    const u8* weights = task.chunk_of(matrix, strip, chunk);
                    const auto sums = multiply_chunk<decltype(coding), TILES>(matrix, weights, groups_in(matrix, chunk), rows, offset);
                    transpose(sums, chunk_sums + warp() * TOKENS * SUMS_PITCH);
                });
            }
            __syncthreads();

            const int computed = min(warps(), matrix.chunks - first);
            NO_UNROLL for (int token = warp(); token < task.job.len; token += warps()) {
                float total = first == 0 ? 0 : totals[token * STRIP + lane()];
                for (int from = 0; from < computed; from++) total += chunk_sums[(from * TOKENS + token) * SUMS_PITCH + lane()];
                totals[token * STRIP + lane()] = total;
            }
            __syncthreads();
        }
        NO_UNROLL for (int token = warp(); token < task.job.len; token += warps()) task.finish(pass, token, strip, totals[token * STRIP + lane()]);
    }
}

// Rows of inputs that have been copied to shared memory.
struct StagedRows {
    const u8* inputs;

    DEVICE const u8* multiplied(int tile) const { return inputs + (8 * tile + quad()) * STAGED_PITCH; }
    DEVICE const u8* received(int tile, int token) const { return inputs + (8 * tile + 2 * in_quad() + token) * STAGED_PITCH; }
};

// Starts to copy one chunk of the job's inputs. Four threads share a token.
DEVICE void stage(const Matrix& matrix, const int* input_rows, int tokens, int chunk, u8* to) {
    const int bytes = groups_in(matrix, chunk) * matrix.input_group_bytes;
    const u8* inputs = matrix.inputs + chunk * matrix.chunk_groups * matrix.input_group_bytes;
    NO_UNROLL for (int token = threadIdx.x / 4; token < tokens; token += blockDim.x / 4) {
        const u8* from = inputs + (long long)input_rows[token] * matrix.input_pitch;
        NO_UNROLL for (int at = 16 * in_quad(); at < bytes; at += 64) start_copy(to + token * STAGED_PITCH + at, from + at);
    }
}

// Shared memory: [token][its row of the input], and then two chunks of inputs, of which one is filled while the other
// is read. At the end of a pass, [warp][token][total of each row] takes the place of those.
template <int TILES>
DEVICE void wide(const MatmulArgs& a) {
    constexpr int TOKENS = 8 * TILES;
    SHARED(memory);
    int* input_rows = reinterpret_cast<int*>(memory);
    const auto staged = [&](int chunk) { return reinterpret_cast<u8*>(memory + TOKENS) + chunk % 2 * TOKENS * STAGED_PITCH; };
    const Task task = Task::of(a, TOKENS);
    if (task.job.len == 0) return;
    const int strip = task.block() * warps() + warp();
    const bool has_strip = WITHIN(strip < task.strips());
    for (int token = threadIdx.x; token < TOKENS; token += blockDim.x) input_rows[token] = task.input_row(token);

    NO_UNROLL for (int pass = 0; pass < task.passes(); pass++) {
        const Matrix& matrix = task.matrix(pass);
        if (has_strip) prefetch_chunk(task, matrix, strip, 0);
        __syncthreads();
        stage(matrix, input_rows, TOKENS, 0, staged(0));
        float* transposed = memory + TOKENS + warp() * TOKENS * SUMS_PITCH;
        // Each coding has its own copy of this loop. With the choice inside it, the totals spill.
        with_coding(matrix.coding, [&](auto coding) {
            Sums<TILES> totals = {};
            NO_UNROLL for (int chunk = 0; chunk < matrix.chunks; chunk++) {
                await_copies();
                __syncthreads();
                if (chunk + 1 < matrix.chunks) stage(matrix, input_rows, TOKENS, chunk + 1, staged(chunk + 1));
                if (!has_strip) continue;
                prefetch_chunk(task, matrix, strip, chunk + 1);
                const u8* weights = task.chunk_of(matrix, strip, chunk);
                const auto sums = multiply_chunk<decltype(coding), TILES>(matrix, weights, groups_in(matrix, chunk), StagedRows{staged(chunk)}, 0);
                UNROLL for (int at = 0; at < TILES * 8; at++) totals.at[at / 8][at / 4 % 2][at % 4] += sums.at[at / 8][at / 4 % 2][at % 4];
            }
            __syncthreads();
            transpose(totals, transposed);
        });
        if (!has_strip) continue;
        __syncwarp();
        NO_UNROLL for (int token = 0; token < task.job.len; token++) task.finish(pass, token, strip, transposed[token * SUMS_PITCH + lane()]);
    }
}

BOUNDED_KERNEL(matmul_narrow_8, MatmulArgs, 2) { narrow<1>(a); }
BOUNDED_KERNEL(matmul_narrow_16, MatmulArgs, 2) { narrow<2>(a); }
KERNEL(matmul_wide_32, MatmulArgs) { wide<4>(a); }
KERNEL(matmul_wide_64, MatmulArgs) { wide<8>(a); }
