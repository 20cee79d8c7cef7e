// Attention over blocks of keys and values, for encoders and decoders alike.
//
// A block holds 32 tokens of one head: a panel of keys, the step of each token's values, and then the values, as one
// chunk of a panel for every 32 channels. A row is one head of one token's query. The heads that share their keys are
// rows of the same tile, and so are neighbouring tokens, so that a tile reads the blocks which they share only once.
#include <math.h>
#include <string.h>

#include "quantise.h"
#include "threads.h"

// Why no sum can overflow: a value is at most LARGEST_VALUE, and a row's weights add up to at most TOTAL_WEIGHT before
// they are rounded. Rounding adds at most 1/2 to each, so with up to 2^19 tokens they stay under 2^20 together.
// Every sum is then under 2,047 * 2^20, which is under 2^31. For queries and keys, see quantise.c.
static const float LARGEST_VALUE = 2047, TOTAL_WEIGHT = 780000;

enum { TOKENS_A_TASK = 64, TILES_A_TASK = 4 };

typedef struct {
    const Step *step;
    const Attention *attention;
    const float *qkv;
    float *y;
    size_t key_bytes, head_bytes;  // of a block's keys, and of all that it holds for one head
    int tasks_a_head, tiles_a_task;
} Job;

typedef struct {
    float steps[PANEL];
    int16_t channels[][PANEL / 2][PANEL][2];  // [panels, pairs of tokens, channels, 2]
} Values;

// Rows of a tile that have the same blocks from `first_block` to `end_block`.
typedef struct {
    int first_row, rows, first_block, end_block;
    const int32_t *blocks;
} Run;

typedef float Scores[TILE_ROWS][PANEL];  // for one block

size_t kv_block_bytes(int head_size, int bits) {
    size_t channel_bytes = divided_up(head_size, PANEL) * PANEL * PANEL * sizeof(int16_t);
    return panel_bytes(head_size, bits) + sizeof(Values) + channel_bytes;
}

size_t attention_scratch_bytes(int head_size, int longest) {
    size_t blocks = divided_up(longest, PANEL);
    size_t tile_chunks = chunks_of(head_size, 16) + blocks + 2;  // A run reads past its last row.
    return 2 * padded(head_size) * sizeof(float) + blocks * sizeof(Scores) + tile_chunks * TILE_ROWS * LINE_BYTES;
}

INLINE char *block_of(const Job *job, int block, int kv_head) {
    return job->attention->cache + ((size_t)block * job->attention->kv_heads + kv_head) * job->head_bytes;
}

INLINE const float *head_of(const Job *job, int token, int head) {
    const Attention *shape = job->attention;
    int heads = shape->heads * (1 + shape->is_gated) + 2 * shape->kv_heads;
    return job->qkv + ((size_t)token * heads + head) * shape->head_size;
}

INLINE float *output_of(const Job *job, int token, int head) {
    return job->y + ((size_t)token * job->attention->heads + head) * job->attention->head_size;
}

// One head's tokens lie pages apart, which the CPU does not foresee. A fetch past the last token does no harm.
INLINE void fetch_head(const Job *job, const float *head) {
    for (int i = 0; i < job->attention->head_size; i += CHUNK) __builtin_prefetch(head + i, 0, 2);
}

// Leaves a query or key in `row`, after its norm and its rotary position. `row` has room for two.
static void load_head(const Job *job, int token, int head, const float *gain, float *row) {
    int size = job->attention->head_size, half = size / 2;
    load_row(row, head_of(job, token, head), size);
    if (gain) normalise(row, size, RMS_NORM, job->attention->epsilon, gain);
    if (!job->step->cos) return;
    const float *cos = job->step->cos + (size_t)token * size, *sin = job->step->sin + (size_t)token * size;
    float *restrict before = memcpy(row + padded(size), row, size * sizeof(float));
    for (int i = 0; i < half; i++) row[i] = before[i] * cos[i] - before[half + i] * sin[i];
    for (int i = half; i < size; i++) row[i] = before[i] * cos[i] + before[i - half] * sin[i];
}

static void store_values(const float *row, int size, Values *values, int slot) {
    Floats peak = {}, faults = {};
    for (int i = 0; i < size; i += LANES) peak = at_least(peak, magnitude(AT(row + i))), faults += AT(row + i) * 0;
    float step = values->steps[slot] = fmaxf(largest(peak) / LARGEST_VALUE, SMALLEST_STEP) + total(faults);
    for (int i = 0; i < divided_up(size, PANEL) * PANEL; i += LANES) {
        Bits *words = (Bits *)values->channels[i / PANEL][slot / 2][i % PANEL];
        Bits halves = (Bits)rounded(AT(row + i) * (1 / step));
        *words = slot % 2 ? (*words & 0xFFFF) | halves << 16 : halves & 0xFFFF;
    }
}

static void store_tokens(const void *context, int index, char *scratch) {
    const Job *job = context;
    const Attention *shape = job->attention;
    const Sequences *sequences = &job->step->sequences;
    int kv_head = index / job->tasks_a_head, first = index % job->tasks_a_head * TOKENS_A_TASK;
    // Two tokens share each word of values, so a task never begins with the second of a pair.
    int tokens = job->step->tokens, end = smaller(tokens, first + TOKENS_A_TASK);
    first += first && sequences->positions[first] % 2, end += end < tokens && sequences->positions[end] % 2;
    float *row = (float *)scratch;
    for (int token = first; token < end; token++) {
        fetch_head(job, head_of(job, token + 4, shape->heads + kv_head));
        fetch_head(job, head_of(job, token + 4, shape->heads + shape->kv_heads + kv_head));
        int position = sequences->positions[token];
        char *block = block_of(job, sequences->blocks[sequences->tables[token] + position / PANEL], kv_head);
        load_head(job, token, shape->heads + kv_head, shape->key_gain, row);
        quantise_column(row, shape->head_size, shape->bits, (Panel *)block, position % PANEL);
        load_row(row, head_of(job, token, shape->heads + shape->kv_heads + kv_head), shape->head_size);
        store_values(row, shape->head_size, (Values *)(block + job->key_bytes), position % PANEL);
    }
}

// The first run is of all rows, over the blocks that they all have. Each sequence then has one for the rest of its own.
static int find_runs(const Sequences *sequences, const int *tokens, int rows, Run *runs) {
    int count = 2;
    runs[1] = (Run){.blocks = sequences->blocks + sequences->tables[tokens[0]]};
    for (int row = 0; row < rows; row++) {
        const int32_t *blocks = sequences->blocks + sequences->tables[tokens[row]];
        if (blocks != runs[count - 1].blocks) runs[count++] = (Run){.first_row = row, .blocks = blocks};
        Run *run = &runs[count - 1];
        run->rows++, run->end_block = larger(run->end_block, divided_up(sequences->lengths[tokens[row]], PANEL));
    }
    int shared = runs[1].end_block;
    for (int i = 2; i < count; i++) {
        int same = 0;
        while (same < smaller(shared, runs[i].end_block) && runs[i].blocks[same] == runs[1].blocks[same]) same++;
        shared = same;
    }
    runs[0] = (Run){0, rows, 0, shared, runs[1].blocks};
    for (int i = 1; i < count; i++) runs[i].first_block = shared;
    return count;
}

INLINE void score_run(const Job *job, const int bits, Run run, int kv_head, const Word *queries, Scores *scores) {
    int chunks = chunks_of(job->attention->head_size, bits);
    for (int block = run.first_block; block < run.end_block; block++) {
        const Panel *keys = (const Panel *)block_of(job, run.blocks[block], kv_head);
        Columns columns = {.words = keys->words, .offsets = keys->offsets};
        // A step of few tokens waits for memory, where blocks lie scattered. So the next one comes with its values.
        if (job->tiles_a_task == 1 && block + 1 < run.end_block) {
            columns.upcoming = block_of(job, run.blocks[block + 1], kv_head);
            columns.upcoming_lines = divided_up(job->head_bytes, chunks * LINE_BYTES);
        }
        Sums sums;
        multiply(run.rows, bits, queries + run.first_row * CHUNK, columns, chunks, sums);
        for (int row = 0; row < run.rows; row++)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                Floats score = to_floats(sums[row][v]) * AT(keys->steps + v * LANES);
                AT(scores[block][run.first_row + row] + v * LANES) = score;
            }
    }
}

// The softmax of one row, times the steps of its values, as a row of a tile. Returns what 1 stands for there.
// `unit` turns scores into powers of two. The row is filled with zeros up to `end_block`.
static float weigh(const Job *job, int token, int kv_head, float unit, Scores *scores, int row, Word *weights,
                   int end_block) {
    const Sequences *sequences = &job->step->sequences;
    const int32_t *blocks = sequences->blocks + sequences->tables[token];
    int length = sequences->lengths[token], last = (length - 1) / PANEL;
    const char *steps = block_of(job, 0, kv_head) + job->key_bytes;
    size_t block_bytes = job->attention->kv_heads * job->head_bytes;

    // The last block may hold later tokens, or what another sequence left there. They must count for exactly nothing.
    float last_steps[PANEL];
    memcpy(last_steps, steps + blocks[last] * block_bytes, sizeof last_steps);
    for (int slot = length - last * PANEL; slot < PANEL; slot++)
        scores[last][row][slot] = -INFINITY, last_steps[slot] = 0;

    Floats peaks[2] = {splat(-INFINITY), splat(-INFINITY)};
    for (int block = 0; block <= last; block++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            peaks[v % 2] = at_least(peaks[v % 2], AT(scores[block][row] + v * LANES));
    float peak = largest(at_least(peaks[0], peaks[1]));

    Floats masses[2] = {}, totals[2] = {}, heaviest[2] = {};
    for (int block = 0; block <= last; block++) {
        const float *value_steps = block < last ? (const float *)(steps + blocks[block] * block_bytes) : last_steps;
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            float *score = scores[block][row] + v * LANES;
            Floats mass = power_of_two(at_least(splat(-60), (AT(score) - peak) * unit));
            Floats weight = AT(score) = mass * AT(value_steps + v * LANES);
            masses[v % 2] += mass, totals[v % 2] += weight, heaviest[v % 2] = at_least(heaviest[v % 2], weight);
        }
    }
    float by_peak = largest(at_least(heaviest[0], heaviest[1])) / 32767;
    float by_total = total(totals[0] + totals[1]) / TOTAL_WEIGHT;
    float step = by_peak > by_total ? by_peak : by_total, scale = 1 / step;

    for (int block = 0; block < end_block; block++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v += 2) {
            const Floats *weight = (const Floats *)scores[block][row] + v;
            Ints *words = (Ints *)(weights + (block * TILE_ROWS + row) * CHUNK) + v / 2;
            if (block <= last) *words = as_16_bits(rounded(weight[0] * scale), rounded(weight[1] * scale));
            else *words = (Ints){};
        }
    return step / total(masses[0] + masses[1]);
}

// Adds the run's weighted values, for one panel of channels, to `mixed`.
static void mix_run(const Job *job, Run run, int kv_head, int panel, const Word *weights, Sums mixed) {
    const Values *values = (const Values *)(block_of(job, 0, kv_head) + job->key_bytes);
    Columns columns = {.words = (const Word *)values->channels[panel], .blocks = run.blocks + run.first_block,
                       .block_words = job->attention->kv_heads * job->head_bytes / sizeof(Word)};
    const Word *tile = weights + (run.first_block * TILE_ROWS + run.first_row) * CHUNK;
    Sums sums;
    multiply(run.rows, 16, tile, columns, run.end_block - run.first_block, sums);
    for (int row = 0; row < run.rows; row++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) mixed[run.first_row + row][v] += sums[row][v];
}

static void attend_tile(const Job *job, int kv_head, int first_row, int rows, char *scratch) {
    const Attention *shape = job->attention;
    int size = shape->head_size, group = shape->heads / shape->kv_heads, tokens[TILE_ROWS] = {}, heads[TILE_ROWS];
    float *floats = (float *)scratch, units[TILE_ROWS];
    Scores *scores = (Scores *)(floats + 2 * padded(size));
    Word *queries = (Word *)(scores + divided_up(job->step->sequences.longest, PANEL));
    Word *weights = queries + (chunks_of(size, 16) + 1) * TILE_ROWS * CHUNK;
    for (int row = 0; row < rows; row++) {
        tokens[row] = (first_row + row) / group, heads[row] = kv_head * group + (first_row + row) % group;
        fetch_head(job, head_of(job, tokens[row] + divided_up(TILE_ROWS, group), heads[row]));
        fetch_head(job, output_of(job, tokens[row], heads[row]));
        load_head(job, tokens[row], heads[row], shape->query_gain, floats);
        units[row] = quantise_row(floats, size, shape->bits, queries + row * CHUNK) * (1.442695f / sqrtf(size));
    }

    Run runs[TILE_ROWS + 1];
    int run_count = find_runs(&job->step->sequences, tokens, rows, runs);
    for (int i = 0; i < run_count; i++)
        if (shape->bits == 8) score_run(job, 8, runs[i], kv_head, queries, scores);
        else score_run(job, 16, runs[i], kv_head, queries, scores);
    for (int i = 1; i < run_count; i++)
        for (int row = runs[i].first_row; row < runs[i].first_row + runs[i].rows; row++)
            units[row] = weigh(job, tokens[row], kv_head, units[row], scores, row, weights, runs[i].end_block);

    for (int panel = 0; panel * PANEL < size; panel++) {
        Sums mixed = {};
        for (int i = 0; i < run_count; i++)
            if (runs[i].first_block < runs[i].end_block) mix_run(job, runs[i], kv_head, panel, weights, mixed);
        for (int row = 0; row < rows; row++) {
            float *y = output_of(job, tokens[row], heads[row]) + panel * PANEL;
            const Word *sums = (const Word *)mixed[row];
            for (int i = 0; i < smaller(PANEL, size - panel * PANEL); i++) y[i] = sums[i] * units[row];
        }
    }
    for (int row = 0; row < rows && shape->is_gated; row++) {
        float *y = output_of(job, tokens[row], heads[row]);
        const float *gate = head_of(job, tokens[row], shape->heads + 2 * shape->kv_heads + heads[row]);
        for (int i = 0; i < size; i += LANES) AT(y + i) = damped(AT(y + i), AT(gate + i) * -1.442695f);
    }
}

// Tasks go head by head, so that the next tile finds this one's keys and values in the L2 cache.
static void attend_tiles(const void *context, int index, char *scratch) {
    const Job *job = context;
    int rows = job->step->tokens * (job->attention->heads / job->attention->kv_heads);
    int first = index % job->tasks_a_head * job->tiles_a_task * TILE_ROWS;
    for (int row = first; row < smaller(rows, first + job->tiles_a_task * TILE_ROWS); row += TILE_ROWS)
        attend_tile(job, index / job->tasks_a_head, row, smaller(TILE_ROWS, rows - row), scratch);
}

void attend(const Step *step, const Attention *attention, const float *qkv, float *y) {
    int size = attention->head_size;
    int tiles = divided_up(step->tokens * (attention->heads / attention->kv_heads), TILE_ROWS);
    Job job = {step, attention, qkv, y, panel_bytes(size, attention->bits), kv_block_bytes(size, attention->bits),
               divided_up(step->tokens, TOKENS_A_TASK), tiles > TILES_A_TASK * step->threads ? TILES_A_TASK : 1};
    run_tasks(step, store_tokens, &job, attention->kv_heads * job.tasks_a_head);
    job.tasks_a_head = divided_up(tiles, job.tiles_a_task);
    run_tasks(step, attend_tiles, &job, attention->kv_heads * job.tasks_a_head);
}
