// A linear layer, with its norm, bias, activation and residual fused.
#include <string.h>

#include "codes.h"
#include "quantise.h"
#include "threads.h"

// A task quantises a band of rows, which stays in the L2 cache while the weights stream past.
enum { BAND_BYTES = 400 << 10, MAX_BAND_ROWS = 264 };

typedef struct {
    const Linear *layer;
    const float *x;
    float *y;
    int tokens, adds;
    int bands, strips;  // The tiles of rows are divided evenly into bands, and the panels into strips.
} Product;

typedef struct {
    const float *matrix;
    int columns, inputs, bits;
    char *panels;
} Packing;

size_t panel_bytes(int inputs, int bits) {
    return sizeof(Panel) + chunks_of(inputs, bits) * CHUNK * PANEL * sizeof(Word);
}

static void pack_panel(const void *job, int index, char *scratch) {
    const Packing *packing = job;
    Panel *panel = (Panel *)(packing->panels + index * panel_bytes(packing->inputs, packing->bits));
    for (int column = index * PANEL; column < smaller(packing->columns, (index + 1) * PANEL); column++) {
        load_row((float *)scratch, packing->matrix + (size_t)column * packing->inputs, packing->inputs);
        quantise_column((float *)scratch, packing->inputs, packing->bits, panel, column % PANEL);
    }
}

void pack_weights(const Step *step, const float *matrix, int columns, int inputs, int bits, char *panels) {
    run_tasks(step, pack_panel, &(Packing){matrix, columns, inputs, bits, panels}, divided_up(columns, PANEL));
}

INLINE int outputs_a_panel(const Linear *layer) { return layer->activation == GATED_SILU ? PANEL / 2 : PANEL; }

INLINE void store(float *y, Floats x, int width, int adds) {
    if (width >= LANES) {
        if (adds) x += AT(y);
        AT(y) = x;
    }
    for (int lane = 0; lane < width && width < LANES; lane++) y[lane] = adds ? x[lane] + y[lane] : x[lane];
}

// Turns a tile's sums into its outputs in `y`, of which only the first `width` exist.
INLINE void finish(const Product *product, const enum Activation activation, Sums sums, int rows,
                   const float *row_steps, const Panel *panel, const float *bias, float *y, int width) {
    const int vectors = activation == GATED_SILU ? PANEL_VECTORS / 2 : PANEL_VECTORS;
    for (int row = 0; row < rows; row++, y += product->layer->outputs) {
        Floats x[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            x[v] = to_floats(sums[row][v]) * row_steps[row] * AT(panel->steps + v * LANES) + AT(bias + v * LANES);
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (activation == GELU) x[v] = gelu(x[v]);
            if (activation == GATED_SILU) x[v] = silu(x[v]) * x[vectors + v];
            store(y + v * LANES, x[v], width - v * LANES, product->adds);
        }
    }
}

static __attribute__((noinline)) void multiply_tile(int rows, int bits, const Word *tile, Columns columns, int chunks,
                                                    Sums sums) {
    if (bits == 8) multiply(rows, 8, tile, columns, chunks, sums);
    else multiply(rows, 16, tile, columns, chunks, sums);
}

static void multiply_band(const void *job, int index, char *scratch) {
    const Product *product = job;
    const Linear *layer = product->layer;
    int band = index / product->strips, strip = index % product->strips, tiles = divided_up(product->tokens, TILE_ROWS);
    int first = tiles * band / product->bands * TILE_ROWS;
    int rows = smaller(product->tokens, tiles * (band + 1) / product->bands * TILE_ROWS) - first;
    if (rows <= 0) return;  // A wide layer's band is one tile, and the bands are rounded up to a multiple of the threads.
    int chunks = chunks_of(layer->inputs, layer->bits), tile_words = chunks * TILE_ROWS * CHUNK;

    float *floats = (float *)scratch, row_steps[MAX_BAND_ROWS];
    Word *words = (Word *)(floats + padded(layer->inputs));
    for (int row = 0; row < rows; row++) {
        const float *x = product->x + (size_t)(first + row) * layer->inputs;
        for (int i = 0; i < layer->inputs; i += CHUNK) __builtin_prefetch(x + 2 * layer->inputs + i, 0, 2);
        load_row(floats, x, layer->inputs);
        if (layer->norm) normalise(floats, layer->inputs, layer->norm, layer->epsilon, layer->gain);
        Word *tile_row = words + row / TILE_ROWS * tile_words + row % TILE_ROWS * CHUNK;
        row_steps[row] = quantise_row(floats, layer->inputs, layer->bits, tile_row);
    }

    int code_bits = layer->code_bits;
    size_t stride = code_bits ? coded_panel_bytes(layer->inputs, code_bits) : panel_bytes(layer->inputs, layer->bits);
    Word *decoded = words + divided_up(rows, TILE_ROWS) * tile_words;
    int width = outputs_a_panel(layer), panels = divided_up(layer->outputs, width);
    // The tiles of a band share the fetching of the next panel among them.
    int lines_a_chunk = (stride - sizeof(Panel)) / chunks / LINE_BYTES;
    int lines = rows > TILE_ROWS || code_bits ? divided_up(lines_a_chunk, divided_up(rows, TILE_ROWS)) : 0;
    for (int p = panels * strip / product->strips; p < panels * (strip + 1) / product->strips; p++) {
        const Panel *panel = (const Panel *)(layer->panels + p * stride);
        const char *upcoming = (const char *)panel + stride;
        if (code_bits && rows > FEW_ROWS) decode(panel, code_bits, chunks, decoded);
        for (int row = 0; row < rows; row += TILE_ROWS, upcoming += lines * chunks * LINE_BYTES) {
            int count = smaller(TILE_ROWS, rows - row), left = layer->outputs - p * width;
            float *y = product->y + (size_t)(first + row) * layer->outputs + p * width;
            for (int i = 0; i < count; i++)
                for (int at = 0; at < width; at += CHUNK) __builtin_prefetch(y + (size_t)i * layer->outputs + at, 1, 2);
            const Word *tile = words + row / TILE_ROWS * tile_words;
            const float *steps = row_steps + row, *bias = layer->bias + p * PANEL;
            Sums sums;
            Columns columns = {code_bits ? decoded : panel->words, panel->offsets, NULL, 0, upcoming, lines};
            if (code_bits && rows <= FEW_ROWS) multiply_few(count, code_bits, tile, panel, chunks, sums);
            else multiply_tile(count, layer->bits, tile, columns, chunks, sums);
            switch (layer->activation) {  // so that each gets a loop of its own
                case GELU: finish(product, GELU, sums, count, steps, panel, bias, y, left); break;
                case GATED_SILU: finish(product, GATED_SILU, sums, count, steps, panel, bias, y, left); break;
                default: finish(product, NO_ACTIVATION, sums, count, steps, panel, bias, y, left);
            }
        }
    }
}

size_t linear_scratch_bytes(int inputs) {
    return padded(inputs) * (sizeof(float) + (TILE_ROWS + PANEL) * sizeof(int16_t)) + BAND_BYTES;
}

void linear(const Step *step, const Linear *layer, const float *x, float *y, int adds) {
    int tile_bytes = chunks_of(layer->inputs, layer->bits) * TILE_ROWS * LINE_BYTES;
    int tiles_a_band = larger(1, smaller(MAX_BAND_ROWS / TILE_ROWS, BAND_BYTES / tile_bytes));
    int tiles = divided_up(step->tokens, TILE_ROWS), bands = divided_up(tiles, tiles_a_band), strips = 1;
    // Threads take whole bands if there are rows enough. Or else each takes all rows, and reads a part of the weights.
    if (step->tokens >= 48 * step->threads) bands = divided_up(bands, step->threads) * step->threads;
    else strips = step->threads;
    run_tasks(step, multiply_band, &(Product){layer, x, y, step->tokens, adds, bands, strips}, bands * strips);
}
