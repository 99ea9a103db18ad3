// Paged attention on the tensor cores, with one arithmetic for prefill and decode.
//
// A *row* is a query head of a token: token × group + member. A *tile* is up to 16 rows of one sequence, which a warp
// takes together for one KV head. A *segment* is the 128 keys from a multiple of 128, so it is the same in any batch.
//
// A segment gives each row a *partial*: its greatest score, the sum of its weights, and its weighted values. A row's
// result is its partials, folded from first to last. A segment that a row does not see leaves the fold as it is.
// In a layer with attention sinks, the fold starts from the sink's partial.
//
// - `attention_whole`, for prefill, has a warp compute and fold all of a tile's segments.
// - `attention_split`, for decode, gives each segment to another warp. The block that ends last folds the partials.
//
// Keys and values go from the pages straight into fragments, through the L1 cache. Those of an 8-bit cache become f16 on
// the way, so the arithmetic is the same for both.
#include "mma.cuh"
#include "output.cuh"
#include "records.cuh"

constexpr int SEGMENT = 128;
constexpr int SEGMENT_PAGES = SEGMENT / PAGE;
// The columns of the values that are mixed at once.
constexpr int COLUMNS = 64;
// How many times a warp of `attention_whole` mixes that many with the same weights.
constexpr int WHOLE_PARTS = 2;
// Floats of shared memory for each of its threads. The padding spreads neighbouring threads over the banks.
constexpr int FOLDED_PITCH = WHOLE_PARTS * 32 + 4;
// Floats in a stored partial after its values: its greatest score, the sum of its weights, and padding.
constexpr int PARTIAL_TRAILER = 4;
// `MAX_DISTANCE` in `kernels/src/ops.rs`.
constexpr int MAX_DISTANCE = 128;
constexpr float LOG2_E = 1.442695f;

struct Tile {
    // A tile with no rows only pads the batch.
    int first_row, rows;
    // The index of its first partial. They are in the order [KV head][row][segment].
    int first_partial;
};

struct AttendArgs {
    Output out;
    // [token][KV head][member][key width], with RoPE applied.
    const f16* queries;
    const u8* pool;
    const Token* tokens;
    const u32* tables;
    const Tile* tiles;
    // The two kinds of `ScoreBias` in `kernels/src/ops.rs`. Either may be null.
    const float* sinks;
    const float* distance_biases;
    // Only `attention_split` has these. There is a count of arrivals for each tile and KV head.
    float* partials;
    u32* arrivals;
    Heads heads;
    // Query heads for each KV head.
    int group;
    // The most keys that a token sees up to itself.
    int sliding_window;
    // What multiplies each product, times log₂ e.
    float scale;
    int tile_count;

    DEVICE int oldest(int position) const { return position < sliding_window ? 0 : position - sliding_window + 1; }
    DEVICE int query_head(int row) const { return blockIdx.y * group + row % group; }
};

// One of the two rows that a lane has in a tile. In place of one that the tile lacks, it is the tile's last.
DEVICE int own_row(const Tile& tile, int half) {
    const int own = quad() + 8 * half;
    return tile.first_row + (WITHIN(own < tile.rows) ? own : tile.rows - 1);
}

// What a lane knows of its tile. Its own two rows are `quad()` and `quad() + 8`.
struct TileView {
    const u32* table;
    // The keys that any row of the tile sees.
    int oldest, horizon;
    const f16* queries[2];
    int row_oldest[2], row_horizon[2];

    DEVICE TileView(const AttendArgs& a, const Tile& tile) {
        const int last_row = tile.first_row + tile.rows - 1;
        const Token first = a.tokens[tile.first_row / a.group];
        table = a.tables + first.table;
        oldest = a.oldest(first.position);
        horizon = a.tokens[last_row / a.group].horizon;
        UNROLL for (int half = 0; half < 2; half++) {
            const int row = own_row(tile, half);
            const Token token = a.tokens[row / a.group];
            queries[half] = a.queries + ((long long)(row / a.group) * a.heads.count * a.group + a.query_head(row)) * a.heads.key_width;
            row_oldest[half] = a.oldest(token.position);
            row_horizon[half] = token.horizon;
        }
    }

    DEVICE int first_segment() const { return oldest / SEGMENT; }
    DEVICE int segments() const { return divide_up(horizon, SEGMENT) - first_segment(); }
};

// A segment's pages. One that no row sees may not exist, so the nearest that does is read in its place, and hidden.
template <bool INT8>
struct Pages {
    const u8* at[SEGMENT_PAGES];

    DEVICE Pages(const AttendArgs& a, const TileView& view, int segment) {
        UNROLL for (int page = 0; page < SEGMENT_PAGES; page++) {
            int position = segment * SEGMENT + page * PAGE;
            if (!WITHIN(position >= view.oldest)) position = view.oldest;
            if (!WITHIN(position < view.horizon)) position = view.horizon - 1;
            at[page] = a.pool + Records<INT8>{a.heads}.row(view.table, position / PAGE * PAGE);
        }
    }
};

// The softmax of some keys, without its division.
struct Softmax {
    float greatest = HIDDEN;
    float total = 0;
};

// A row's softmax before its first key.
DEVICE Softmax initial_softmax(const AttendArgs& a, int row) { return a.sinks ? Softmax{a.sinks[a.query_head(row)] * LOG2_E, 1} : Softmax{}; }

// Adds the relative position bias to a segment's scores, which are not yet scaled.
DEVICE void add_distance_biases(const AttendArgs& a, const Tile& tile, int segment, float (&scores)[SEGMENT / 8][4]) {
    UNROLL for (int half = 0; half < 2; half++) {
        const int row = own_row(tile, half);
        const float* at_no_distance = a.distance_biases + a.query_head(row) * (2 * MAX_DISTANCE + 1) + MAX_DISTANCE;
        const int first_distance = segment * SEGMENT + 2 * in_quad() - a.tokens[row / a.group].position;
        UNROLL for (int at = 0; at < SEGMENT / 4; at++) {
            const int distance = max(-MAX_DISTANCE, min(MAX_DISTANCE, first_distance + at / 2 * 8 + at % 2));
            scores[at / 2][2 * half + at % 2] += at_no_distance[distance] * (LOG2_E / a.scale);
        }
    }
}

// A segment's weights, as fragments in f16, and the softmax of the lane's two rows.
struct Weights {
    u32 fragments[SEGMENT / 16][4];
    Softmax softmax[2];
};

template <bool INT8>
DEVICE Weights weigh(const AttendArgs& a, const Tile& tile, const TileView& view, const Pages<INT8>& pages, int segment) {
    // A lane loads eight neighbours of a query and of a key. That is not the order of k that a fragment stands for, but
    // it is the same on both sides.
    const Records<INT8> records{a.heads};
    float scores[SEGMENT / 8][4] = {};
    NO_UNROLL for (int first = 0; first < a.heads.key_width; first += 32) {
        const bool is_inside = WITHIN(first + 8 * in_quad() < a.heads.key_width);
        const int element = is_inside ? first + 8 * in_quad() : 0;
        const Words<4> upper = is_inside ? load<Words<4>>(view.queries[0] + element) : Words<4>{};
        const Words<4> lower = is_inside ? load<Words<4>>(view.queries[1] + element) : Words<4>{};
        const int offset = quad() * records.row_bytes() + records.key(blockIdx.y);
        UNROLL for (int n = 0; n < SEGMENT / 8; n++) {
            const Words<4> key = records.load_as_f16(pages.at[n / 4] + (n % 4 * 8 * records.row_bytes() + offset), a.heads.key_width, element);
            mma_f16(scores[n], {upper.at[0], lower.at[0], upper.at[1], lower.at[1]}, {key.at[0], key.at[1]});
            mma_f16(scores[n], {upper.at[2], lower.at[2], upper.at[3], lower.at[3]}, {key.at[2], key.at[3]});
        }
    }
    if (a.distance_biases) add_distance_biases(a, tile, segment, scores);

    Weights weights;
    UNROLL for (int half = 0; half < 2; half++) {
        float greatest = HIDDEN;
        UNROLL for (int at = 0; at < SEGMENT / 4; at++) {
            const int position = segment * SEGMENT + at / 2 * 8 + 2 * in_quad() + at % 2;
            float& score = scores[at / 2][2 * half + at % 2];
            // Less than HIDDEN, so that the weight is 0 even where the row sees no key at all.
            score = position >= view.row_oldest[half] && position < view.row_horizon[half] ? score * a.scale : 2 * HIDDEN;
            greatest = fmaxf(greatest, score);
        }
        greatest = lanes_max(greatest, 4);
        weights.softmax[half].greatest = greatest;
        UNROLL for (int n = 0; n < SEGMENT / 8; n++) {
            const float* pair = scores[n] + 2 * half;
            weights.fragments[n / 2][n % 2 * 2 + half] = pair_of(exp2f(pair[0] - greatest), exp2f(pair[1] - greatest));
        }
    }
    // The product with ones is the sum of the weights as they were rounded.
    constexpr u32 ONES = 0x3c003c00;
    float totals[4] = {};
    UNROLL for (int k = 0; k < SEGMENT / 16; k++) mma_f16(totals, weights.fragments[k], {ONES, ONES});
    UNROLL for (int half = 0; half < 2; half++) weights.softmax[half].total = totals[2 * half];
    return weights;
}

// Weighted values of COLUMNS columns. `at[j][2 × half + side]` is column 16 × in_quad() + 8 × side + j of a lane's row.
struct alignas(16) Mixed {
    float at[8][4];

    // Writes one of the lane's rows times `factor`. `row` has `width` columns, and these start at `first`.
    DEVICE void store(int half, float factor, float* row, int first, int width) const {
        UNROLL for (int vector = 0; vector < 4; vector++) {
            const int column = first + 16 * in_quad() + 4 * vector;
            Words<4> words;
            UNROLL for (int j = 0; j < 4; j++) words.at[j] = __float_as_uint(at[vector % 2 * 4 + j][2 * half + vector / 2] * factor);
            if (WITHIN(column < width)) *reinterpret_cast<Words<4>*>(row + column) = words;
        }
    }
};

// A fragment pairs one column of two keys. So a lane loads eight columns of four keys, and makes eight fragments.
template <bool INT8>
DEVICE Mixed mix(const AttendArgs& a, const Pages<INT8>& pages, const Weights& weights, int first_column) {
    const int column = WITHIN(first_column + 8 * quad() < a.heads.value_width) ? first_column + 8 * quad() : 0;
    const Records<INT8> records{a.heads};
    const int row_bytes = afresh(records.row_bytes());
    const int offset = 2 * in_quad() * row_bytes + records.value(blockIdx.y);
    Mixed mixed = {};
    UNROLL for (int k = 0; k < SEGMENT / 16; k++) {
        Words<4> values[4];
        UNROLL for (int key = 0; key < 4; key++) {
            const u8* record = pages.at[k / 2] + ((k % 2 * 16 + key / 2 * 8 + key % 2) * row_bytes + offset);
            values[key] = records.load_as_f16(record, a.heads.value_width, column);
        }
        UNROLL for (int j = 0; j < 8; j++) {
            const auto paired = [&](int key) { return __byte_perm(values[key].at[j / 2], values[key + 1].at[j / 2], j % 2 ? 0x7632 : 0x5410); };
            mma_f16(mixed.at[j], weights.fragments[k], {paired(0), paired(2)});
        }
    }
    return mixed;
}

// One step of a row's online softmax: what multiplies a sum so far, and what multiplies the new segment's.
struct Fold {
    float fade, gain;

    DEVICE void add(float& so_far, float segment) const { so_far = fmaf(so_far, fade, segment * gain); }
};

// Takes a segment into a row's softmax. The result does the same for each weighted value.
DEVICE Fold fold_in(Softmax& so_far, const Softmax& segment) {
    const float greatest = fmaxf(so_far.greatest, segment.greatest);
    const Fold fold = {exp2f(so_far.greatest - greatest), exp2f(segment.greatest - greatest)};
    so_far.greatest = greatest;
    fold.add(so_far.total, segment.total);
    return fold;
}

// Grid: [set of tiles][KV head][WHOLE_PARTS × COLUMNS columns]. It writes only the floats of its output.
// Shared memory: [thread][part][its folded values], since the registers are taken by a segment's scores.
template <bool INT8>
DEVICE void attend_whole(const AttendArgs& a) {
    SHARED(memory);
    const int index = blockIdx.x * warps() + warp();
    if (!WITHIN(index < a.tile_count)) return;
    const Tile tile = a.tiles[index];
    const TileView view(a, tile);
    const int first_column = blockIdx.z * WHOLE_PARTS * COLUMNS;
    const int parts = min(WHOLE_PARTS, divide_up(a.heads.value_width - first_column, COLUMNS));
    Mixed* sums = reinterpret_cast<Mixed*>(memory + threadIdx.x * FOLDED_PITCH);
    NO_UNROLL for (int part = 0; part < parts; part++) sums[part] = {};
    Softmax softmax[2] = {initial_softmax(a, own_row(tile, 0)), initial_softmax(a, own_row(tile, 1))};
    NO_UNROLL for (int segment = view.first_segment(); segment * SEGMENT < view.horizon; segment++) {
        const Pages<INT8> pages(a, view, segment);
        const Weights weights = weigh(a, tile, view, pages, segment);
        const Fold folds[2] = {fold_in(softmax[0], weights.softmax[0]), fold_in(softmax[1], weights.softmax[1])};
        NO_UNROLL for (int part = 0; part < parts; part++) {
            const Mixed mixed = mix(a, pages, weights, first_column + part * COLUMNS);
            UNROLL for (int at = 0; at < 32; at++) folds[at % 4 / 2].add(sums[part].at[at / 4][at % 4], mixed.at[at / 4][at % 4]);
        }
    }
    UNROLL for (int half = 0; half < 2; half++) {
        if (!WITHIN(quad() + 8 * half < tile.rows)) continue;
        const int row = tile.first_row + quad() + 8 * half;
        float* out = &a.out.at(row / a.group, a.query_head(row) * a.heads.value_width);
        NO_UNROLL for (int part = 0; part < parts; part++) {
            sums[part].store(half, 1 / softmax[half].total, out, first_column + part * COLUMNS, a.heads.value_width);
        }
    }
}

// The first partial of one of a tile's rows.
DEVICE float* partials_of(const AttendArgs& a, const Tile& tile, int row, int segments) {
    const long long index = tile.first_partial + (long long)(blockIdx.y * tile.rows + row) * segments;
    return a.partials + index * (a.heads.value_width + PARTIAL_TRAILER);
}

// Asks for all of a segment at once, so that its loads wait for memory together and not in turn.
template <bool INT8>
DEVICE void prefetch_segment(const AttendArgs& a, const Pages<INT8>& pages) {
    const Records<INT8> records{a.heads};
    UNROLL for (int page = 0; page < SEGMENT_PAGES; page++) {
        const u8* row = pages.at[page] + lane() * records.row_bytes();
        NO_UNROLL for (int at = records.key(blockIdx.y); at < records.key(blockIdx.y + 1); at += 128) prefetch(row + at);
        if (a.heads.latent) continue;
        NO_UNROLL for (int at = records.value(blockIdx.y); at < records.value(blockIdx.y + 1); at += 128) prefetch(row + at);
    }
}

template <bool INT8>
DEVICE void write_partials(const AttendArgs& a, const Tile& tile, const TileView& view, int index) {
    const int width = a.heads.value_width;
    const int segment = view.first_segment() + index;
    const Pages<INT8> pages(a, view, segment);
    prefetch_segment(a, pages);
    const Weights weights = weigh(a, tile, view, pages, segment);
    NO_UNROLL for (int column = 0; column < width; column += COLUMNS) {
        const Mixed mixed = mix(a, pages, weights, column);
        UNROLL for (int half = 0; half < 2; half++) {
            if (!WITHIN(quad() + 8 * half < tile.rows)) continue;
            float* partial = partials_of(a, tile, quad() + 8 * half, view.segments()) + index * (width + PARTIAL_TRAILER);
            mixed.store(half, 1, partial, column, width);
            if (column > 0 || in_quad() > 0) continue;
            partial[width] = weights.softmax[half].greatest;
            partial[width + 1] = weights.softmax[half].total;
        }
    }
}

// A warp folds four groups of a row's columns, from `first` on.
DEVICE void fold_partials(const AttendArgs& a, const Tile& tile, int row_in_tile, int segments, int first) {
    const int width = a.heads.value_width;
    const float* partial = partials_of(a, tile, row_in_tile, segments);
    const int row = tile.first_row + row_in_tile;
    Softmax softmax = initial_softmax(a, row);
    float sums[4] = {};
    UNROLL_8 for (int segment = 0; segment < segments; segment++, partial += width + PARTIAL_TRAILER) {
        const Fold fold = fold_in(softmax, {__ldcg(partial + width), __ldcg(partial + width + 1)});
        UNROLL for (int group = 0; group < 4; group++) {
            const int column = first + group * GROUP + lane();
            fold.add(sums[group], __ldcg(partial + min(column, width - 1)));
        }
    }
    const int head_start = a.query_head(row) * width;
    UNROLL for (int group = 0; group < 4; group++) {
        const int column = first + group * GROUP;
        const float value = sums[group] * (1 / softmax.total);
        if (column + GROUP <= width && a.out.prepared) {
            a.out.write(row / a.group, head_start + column, value);
        } else if (WITHIN(column + lane() < width)) {
            a.out.at(row / a.group, head_start + column + lane()) = value;
        }
    }
}

// Grid: [share of the segments][KV head][tile]. The number of shares is fixed, so one launch serves any depth.
// Its output has a prepared form only if a head is whole groups. Shared memory: a word.
template <bool INT8>
DEVICE void attend_split(const AttendArgs& a) {
    SHARED(memory);
    const Tile tile = a.tiles[blockIdx.z];
    if (tile.rows == 0) return;
    const TileView view(a, tile);
    const int segments = view.segments();
    const int busy_blocks = min((int)gridDim.x, divide_up(segments, warps()));
    if ((int)blockIdx.x >= busy_blocks) return;
    NO_UNROLL for (int index = blockIdx.x * warps() + warp(); index < segments; index += gridDim.x * warps()) {
        write_partials<INT8>(a, tile, view, index);
    }
    if (!arrives_last(a.arrivals + blockIdx.z * gridDim.y + blockIdx.y, busy_blocks, memory)) return;

    const int spans = divide_up(a.heads.value_width, 4 * GROUP);
    NO_UNROLL for (int at = warp(); at < tile.rows * spans; at += warps()) fold_partials(a, tile, at / spans, segments, at % spans * 4 * GROUP);
}

KERNEL(attention_whole, AttendArgs) { attend_whole<false>(a); }
KERNEL(attention_split, AttendArgs) { attend_split<false>(a); }
KERNEL(attention_whole_int8, AttendArgs) { attend_whole<true>(a); }
KERNEL(attention_split_int8, AttendArgs) { attend_split<true>(a); }
