// A stack of layers in one call, since Python takes longer over a call than a layer takes over one token.
#include <string.h>

#include "kernels.h"

size_t scratch_bytes(int widest, int longest) {
    size_t linear = linear_scratch_bytes(widest), attention = attention_scratch_bytes(widest, longest);
    return linear > attention ? linear : attention;
}

static void keep_rows(float *x, size_t width, const int32_t *kept, int count) {
    for (int row = 0; row < count; row++) memmove(x + row * width, x + kept[row] * width, width * sizeof(float));
}

void run_layers(const Step *whole, const Layer *layers, int count, float *x, float *narrow, float *wide,
                const int32_t *kept, int kept_count) {
    Step step = *whole;
    for (const Layer *layer = layers; layer < layers + count; layer++) {
        linear(&step, &layer->qkv, x, wide, 0);
        attend(&step, &layer->attention, wide, narrow);
        if (kept && layer == layers + count - 1) {  // All keys and values are written by now.
            keep_rows(x, layer->qkv.inputs, kept, kept_count);
            keep_rows(narrow, layer->out.inputs, kept, kept_count);
            step.tokens = kept_count;
        }
        linear(&step, &layer->out, narrow, x, 1);
        linear(&step, &layer->up, x, wide, 0);
        linear(&step, &layer->down, wide, x, 1);
    }
}
