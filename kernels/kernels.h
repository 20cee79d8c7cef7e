// What Python calls. library.py repeats these structures, field by field.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum Norm { NO_NORM, LAYER_NORM, RMS_NORM };
enum Activation { NO_ACTIVATION, GELU, GATED_SILU };

// A linear layer, with the norm before it and the activation after it.
typedef struct {
    int32_t inputs;
    int32_t outputs;    // after the activation, so half of a gated layer's columns
    int32_t bits;       // of its weights and inputs: 8 or 16
    int32_t code_bits;  // 4 or 8 if its 16-bit weights are kept as codes (codes.h), and else 0
    int32_t norm, activation;
    float epsilon;
    const float *gain;   // [inputs], of the norm. Its shift is part of `bias`.
    const float *bias;   // [columns], padded to whole panels
    const char *panels;  // from `pack_weights`. In a gated layer each holds 16 gates, and then the 16 that they gate.
} Linear;

// Which keys each token of a step sees. All but `blocks` are [tokens].
typedef struct {
    const int32_t *positions;  // where in its sequence its own key and value go
    const int32_t *lengths;    // It attends to so many tokens, from the start of its sequence.
    const int32_t *tables;     // where in `blocks` the blocks of its sequence are listed
    const int32_t *blocks;
    int32_t longest;  // of `lengths`
} Sequences;

typedef struct {
    int32_t heads, kv_heads, head_size;
    int32_t bits;      // of queries and keys. Values always have 16.
    int32_t is_gated;  // A gate for each head follows the values, and its sigmoid scales that head's output.
    float epsilon;
    const float *query_gain, *key_gain;  // [head_size], if the heads have an RMS norm
    char *cache;                         // [blocks, kv_heads, kv_block_bytes]
} Attention;

// A gated delta net with heads of 128 channels, and a convolution over four tokens.
typedef struct {
    int32_t key_heads, value_heads;
    float epsilon;
    size_t state_offset;                     // of this layer's floats within a sequence's state
    const float *taps;                       // [4, channels of queries, keys and values], the oldest token's first
    const float *decay_rates, *time_biases;  // [value_heads]
    const float *gain;                       // [128], of the RMS norm of each head's output
} Delta;

// The tokens of a step from the end of the segment before, which take one sequence from one state to another.
typedef struct {
    int32_t end;
    const float *source;  // or null at a sequence's start. An earlier segment may have written it.
    float *target;        // It may be the source.
} Segment;

// A transformer's layer: attention or else a delta net, and then an MLP, each added to the residual stream.
typedef struct {
    Linear qkv;
    Attention attention;
    Linear out, up, down;
    Delta delta;   // with no heads in a layer that has attention
    Linear gates;  // of the delta net
} Layer;

// What the kernels of one call share.
typedef struct {
    int32_t tokens, threads;
    Sequences sequences;
    const float *cos, *sin;  // [tokens, head_size], or null without rotary positions
    char *scratch;           // [threads, scratch_bytes]
    size_t scratch_bytes;    // at least what the function of this name gives
    const Segment *segments;
    int32_t segment_count;
} Step;

// The bytes of 32 columns of weights.
EXPORT size_t panel_bytes(int inputs, int bits);
EXPORT size_t coded_panel_bytes(int inputs, int code_bits);
// The bytes of the keys and values of 32 tokens, for one head.
EXPORT size_t kv_block_bytes(int head_size, int bits);
// What one thread needs for layers with so many inputs, for attention over so many tokens, and for a step of so many.
EXPORT size_t scratch_bytes(int widest, int longest, int tokens);

// Quantises a [columns, inputs] matrix into zeroed panels.
EXPORT void pack_weights(const Step *step, const float *matrix, int columns, int inputs, int bits, char *panels);
// The same from codes, whose weights are (code - zero) * scale with a zero and a scale for each 32 inputs.
EXPORT void pack_codes(const Step *step, const uint8_t *codes, const float *scales, const float *zeros, int columns,
                       int inputs, int code_bits, char *panels);
// From [tokens, inputs] to [tokens, outputs]. If `adds`, the result is added to what `y` holds.
EXPORT void linear(const Step *step, const Linear *layer, const float *x, float *y, int adds);
// Writes the keys and values of [tokens, heads + 2 * kv_heads, head_size] to the cache, and gives
// [tokens, heads, head_size]. A token sees what other tokens of the same step write.
EXPORT void attend(const Step *step, const Attention *attention, const float *qkv, float *y);
// From each token's queries, keys, values and output gates, which it overwrites, to [tokens, value_heads, 128]. `gates`
// is [tokens, 2, value_heads]: what decides how much is written, and then what decides the decay.
EXPORT void recur(const Step *step, const Delta *delta, float *projected, const float *gates, float *y);
// Runs the layers on `x`, in place. `narrow` has room for attention's output, and `wide` for any layer's. If `kept`
// lists some tokens in rising order, the last layer finishes only those, and leaves them at the start of `x`.
EXPORT void run_layers(const Step *step, const Layer *layers, int count, float *x, float *narrow, float *wide,
                       const int32_t *kept, int kept_count);
// Returns how many 16-bit products it has made, as fast as this CPU can.
EXPORT int64_t multiply_idly(int rounds);

// The parts of `scratch_bytes`.
size_t linear_scratch_bytes(int inputs);
size_t attention_scratch_bytes(int head_size, int longest);
size_t delta_scratch_bytes(int tokens);
