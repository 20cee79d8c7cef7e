// A stack of layers in one call, since Python takes longer over a call than a layer takes over one token.
#include <string.h>

#include "kernels.h"

size_t scratch_bytes(int widest, int longest, int tokens) {
    size_t linear = linear_scratch_bytes(widest), attention = attention_scratch_bytes(widest, longest);
    size_t delta = delta_scratch_bytes(tokens), most = linear > attention ? linear : attention;
    return delta > most ? (delta + 63) / 64 * 64 : most;
}

static void keep_rows(float *x, size_t width, const int32_t *kept, int count) {
    for (int row = 0; row < count; row++) memmove(x + row * width, x + kept[row] * width, width * sizeof(float));
}

void run_layers(const Step *whole, const Layer *layers, int count, float *x, float *narrow, float *wide,
                const int32_t *kept, int kept_count) {
    Step step = *whole;
    for (const Layer *layer = layers; layer < layers + count; layer++) {
        linear(&step, &layer->qkv, x, wide, 0);
        if (layer->delta.value_heads) {
            float *gates = wide + (size_t)step.tokens * layer->qkv.outputs;
            linear(&step, &layer->gates, x, gates, 0);
            recur(&step, &layer->delta, wide, gates, narrow);
        } else {
            attend(&step, &layer->attention, wide, narrow);
        }
        if (kept && layer == layers + count - 1) {  // All keys, values and states are written by now.
            keep_rows(x, layer->qkv.inputs, kept, kept_count);
            keep_rows(narrow, layer->out.inputs, kept, kept_count);
            step.tokens = kept_count;
        }
        linear(&step, &layer->out, narrow, x, 1);
        linear(&step, &layer->up, x, wide, 0);
        linear(&step, &layer->down, wide, x, 1);
    }
}
