// A gated delta net, which remembers a sequence in a state of fixed size and not in keys and values.
//
// For each value head, the state is a [key, value] matrix. A token lets it decay, moves what it holds for the token's
// key towards the token's value, and reads it with the token's query. Its columns never meet, so a strip of them stays
// in the L1 cache while a whole chunk of tokens goes by. Every token takes the same steps in the same order, so no bit
// depends on where a chunk ends.
#include <math.h>
#include <string.h>

#include "quantise.h"
#include "threads.h"

enum { HEAD = 128, TAPS = 4, STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES };
static const float LENGTH_EPSILON = 1e-6f;
static const float LEAST_LOG_DECAY = -50;  // Less would make subnormal floats, which some CPUs take 100 times as long for.

typedef struct {
    const Step *step;
    const Delta *delta;
    float *projected;
    const float *gates;
    float *y;
    size_t channels, width;  // of the convolution, and of a token in `projected`
} Job;

typedef struct {
    float decay, rate;
} Gate;

size_t delta_scratch_bytes(int tokens) { return HEAD * STRIP * sizeof(float) + tokens * sizeof(Gate); }

INLINE Floats fused(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }

INLINE float squares_of(const float *head) {
    Floats sum = {};
    for (int i = 0; i < HEAD; i += LANES) sum = fused(AT(head + i), AT(head + i), sum);
    return total(sum);
}

// The convolution over time and its SiLU, in place, for one head of queries, keys or values. A state ends with the
// inputs of the last three tokens.
static void convolve(const void *context, int head, char *scratch) {
    const Job *job = context;
    const Delta *delta = job->delta;
    float(*before)[HEAD] = (void *)scratch;
    const float *taps = delta->taps + head * HEAD;
    size_t offset = delta->state_offset + (size_t)delta->value_heads * HEAD * HEAD + head * HEAD;
    for (int index = 0, token = 0; index < job->step->segment_count; index++) {
        const Segment *segment = &job->step->segments[index];
        for (int tap = 0; tap < TAPS - 1; tap++)
            if (segment->source) memcpy(before[tap], segment->source + offset + tap * job->channels, sizeof *before);
            else memset(before[tap], 0, sizeof *before);
        for (; token < segment->end; token++) {
            float *x = job->projected + token * job->width + head * HEAD;
            for (int i = 0; i < HEAD; i += CHUNK) __builtin_prefetch(x + 4 * job->width + i, 1, 2);
            for (int i = 0; i < HEAD; i += LANES) {
                Floats sum = AT(x + i) * AT(taps + (TAPS - 1) * job->channels + i);
                UNROLLED for (int tap = 0; tap < TAPS - 1; tap++) {
                    sum = fused(AT(before[tap] + i), AT(taps + tap * job->channels + i), sum);
                    AT(before[tap] + i) = tap < TAPS - 2 ? AT(before[tap + 1] + i) : AT(x + i);
                }
                AT(x + i) = silu(sum);
            }
            if (head >= 2 * delta->key_heads) continue;
            float scale = (head < delta->key_heads ? 1 / sqrtf(HEAD) : 1) / sqrtf(squares_of(x) + LENGTH_EPSILON);
            for (int i = 0; i < HEAD; i++) x[i] *= scale;
        }
        for (int tap = 0; tap < TAPS - 1; tap++)
            memcpy(segment->target + offset + tap * job->channels, before[tap], sizeof *before);
    }
}

// One segment, for the strip of one head's state that begins at `column`.
static void run_strip(const Job *job, const Segment *segment, int first, int head, int column, const Gate *gates,
                      Floats (*restrict strip)[STRIP_VECTORS]) {
    const Delta *delta = job->delta;
    size_t offset = delta->state_offset + (size_t)head * HEAD * HEAD + column;
    const float *query = job->projected + first * job->width + head / (delta->value_heads / delta->key_heads) * HEAD;
    const float *key = query + delta->key_heads * HEAD;
    const float *value = job->projected + first * job->width + (2 * delta->key_heads + head) * HEAD + column;

    Floats held[STRIP_VECTORS] = {};  // what the state holds for the coming token's key
    for (int row = 0; row < HEAD; row++)
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            strip[row][v] = segment->source ? AT(segment->source + offset + row * HEAD + v * LANES) : (Floats){};
            held[v] = fused(strip[row][v], splat(key[row]), held[v]);
        }
    for (int token = first; token < segment->end; token++, query += job->width, key += job->width, value += job->width) {
        const float *next_key = token + 1 < segment->end ? key + job->width : key;
        for (int i = 0; i < HEAD; i += CHUNK) {
            __builtin_prefetch(key + 2 * job->width + i), __builtin_prefetch(query + job->width + i);
            if (i < STRIP) __builtin_prefetch(value + job->width + i);
        }
        Floats decay = splat(gates[token].decay), change[STRIP_VECTORS], read[STRIP_VECTORS] = {};
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++)
            change[v] = fused(-decay, held[v], AT(value + v * LANES)) * gates[token].rate, held[v] = (Floats){};
        for (int row = 0; row < HEAD; row++)
            UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
                Floats state = strip[row][v] = fused(splat(key[row]), change[v], strip[row][v] * decay);
                read[v] = fused(state, splat(query[row]), read[v]);
                held[v] = fused(state, splat(next_key[row]), held[v]);
            }
        float *y = job->y + ((size_t)token * delta->value_heads + head) * HEAD + column;
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) AT(y + v * LANES) = read[v];
    }
    for (int row = 0; row < HEAD; row++) memcpy(segment->target + offset + row * HEAD, strip[row], sizeof *strip);
}

static void run_head(const void *context, int head, char *scratch) {
    const Job *job = context;
    const Delta *delta = job->delta;
    Gate *gates = (Gate *)(scratch + HEAD * STRIP * sizeof(float));
    for (int token = 0; token < job->step->tokens; token++) {
        const float *own = job->gates + (size_t)token * 2 * delta->value_heads + head;
        float time = own[delta->value_heads] + delta->time_biases[head];
        float log_decay = -delta->decay_rates[head] * (time > 20 ? time : log1pf(expf(time)));
        gates[token] = (Gate){expf(log_decay < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : log_decay), 1 / (1 + expf(-*own))};
    }
    for (int index = 0, first = 0; index < job->step->segment_count; first = job->step->segments[index++].end)
        for (int column = 0; column < HEAD; column += STRIP)
            run_strip(job, &job->step->segments[index], first, head, column, gates, (void *)scratch);
    for (int token = 0; token < job->step->tokens; token++) {
        float *y = job->y + ((size_t)token * delta->value_heads + head) * HEAD;
        const float *gate = job->projected + token * job->width + job->channels + head * HEAD;
        for (int i = 0; i < HEAD; i += CHUNK) __builtin_prefetch(gate + 4 * job->width + i, 0, 2);
        float scale = 1 / sqrtf(squares_of(y) / HEAD + delta->epsilon);
        for (int i = 0; i < HEAD; i += LANES) AT(y + i) *= scale * AT(delta->gain + i) * silu(AT(gate + i));
    }
}

void recur(const Step *step, const Delta *delta, float *projected, const float *gates, float *y) {
    size_t channels = (2 * delta->key_heads + delta->value_heads) * HEAD;
    Job job = {step, delta, projected, gates, y, channels, channels + delta->value_heads * HEAD};
    run_tasks(step, convolve, &job, channels / HEAD);
    run_tasks(step, run_head, &job, delta->value_heads);
}
