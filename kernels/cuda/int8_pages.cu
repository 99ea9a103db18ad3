// Writing and shifting one layer's pages of an 8-bit KV cache, which `records.cuh` draws.
//
// Keys are rounded as on the CPU, after a Hadamard transform that spreads their outliers. Queries take the same
// transform, but stay in f16. A warp has one head, which it holds in shared memory.
#include "projection.cuh"
#include "records.cuh"

// A head whose elements are all smaller than this rounds to zeros, since the reciprocal could overflow.
constexpr float TINY = 1e-30f;

DEVICE int padded(int key_width) { return divide_up(key_width, 16) * 16; }

DEVICE Records<true> records_of(const Heads& heads) { return {{heads.count, padded(heads.key_width), heads.value_width, false}}; }

// How many elements the transform mixes: the largest power of two that divides `width`.
DEVICE int order_of(int width) { return width & -width; }

// Transforms a head in place. Doing so twice multiplies it by its order.
DEVICE void hadamard(float* head, int width) {
    for (int distance = 1;; distance *= 2) {
        __syncwarp();
        if (distance == order_of(width)) return;
        for (int pair = lane(); pair < width / 2; pair += WARP) {
            float* low = head + pair / distance * 2 * distance + pair % distance;
            const float sum = low[0] + low[distance];
            low[distance] = low[0] - low[distance];
            low[0] = sum;
        }
    }
}

// Rounds a head to a record. A lane reads only the elements from its own index on, 32 apart.
DEVICE void write_record(const float* head, int width, u8* record) {
    float magnitude = TINY;
    for (int element = lane(); element < width; element += WARP) magnitude = fmaxf(magnitude, fabsf(head[element]));
    magnitude = lanes_max(magnitude, WARP);
    const float factor = 127 / magnitude;
    for (int element = lane(); element < width; element += WARP) record[element] = __float2int_rn(head[element] * factor);
    if (lane() == 0) *reinterpret_cast<float*>(record + width) = magnitude > TINY ? magnitude / 127 : 0;
}

// Writes a key or a query after RoPE, and then zeros up to its padded width.
template <typename Head>
DEVICE void rotate_into(float* head, Head source, int width, const Rope& rope, const Rotary* rotaries, RopePosition position) {
    for (int element = lane(); element < padded(width); element += WARP) {
        head[element] = element < width ? within_f16(rope.turned(source, element, rotaries, position)) : 0;
    }
}

// The counterpart of `pages_write`, with the same grid. Shared memory: [warp][the widest head].
KERNEL(int8_pages_write, WriteArgs) {
    SHARED(memory);
    const Token token = a.tokens[blockIdx.x];
    const Assignment own(a);
    if (!WITHIN(token.horizon > 0)) return;
    if (!WITHIN(own.exists)) return;
    const Records<true> records = records_of(a.heads);
    const int width = records.heads.key_width;
    float* head = memory + warp() * max(width, a.heads.value_width);
    u8* row = a.pool + records.row(a.tables + token.table, token.position);
    const NormedHead source = own.source(a, token);

    if (own.kind == VALUE) {
        for (int element = lane(); element < a.heads.value_width; element += WARP) head[element] = within_f16(source[element]);
        write_record(head, a.heads.value_width, row + records.value(own.head));
        return;
    }
    rotate_into(head, source, a.heads.key_width, a.rope, a.rotaries_of(token), token.rope);
    hadamard(head, width);
    if (own.kind == KEY) {
        write_record(head, width, row + records.key(own.head));
        return;
    }
    // The two transforms together would multiply each score by the order.
    f16* query = a.queries + own.index * width;
    for (int element = lane(); element < width; element += WARP) query[element] = narrow(head[element] / order_of(width));
}

struct ShiftArgs {
    // The rows of the tokens.
    u8* rows;
    const Rotary* rotaries;
    Heads heads;
    Rope rope;
    int shift;
};

// Rotates keys in place by `shift` positions. Grid: [token][KV head], of one warp. Shared memory: two keys.
KERNEL(int8_pages_shift, ShiftArgs) {
    SHARED(stored);
    const Records<true> records = records_of(a.heads);
    const int width = records.heads.key_width;
    u8* record = a.rows + blockIdx.x * records.row_bytes() + records.key(blockIdx.y);
    const float scale = load<float>(record + width) / order_of(width);
    for (int element = lane(); element < width; element += WARP) stored[element] = (signed char)record[element] * scale;
    hadamard(stored, width);
    float* shifted = stored + width;
    rotate_into(shifted, stored, a.heads.key_width, a.rope, a.rotaries, RopePosition::on_all_axes(a.shift));
    hadamard(shifted, width);
    write_record(shifted, width, record);
}
