// The one micro-kernel, and the two layouts that it reads.
//
// A tile holds up to TILE_ROWS rows of the left operand: [chunks, TILE_ROWS, CHUNK] words.
// A panel holds PANEL columns of the right operand: [words, PANEL] words.
// Integer sums are exact, so a result depends neither on the rows beside it nor on how the work is divided.
#pragma once

#include <stddef.h>

#include "vectors.h"

enum {
    PANEL = 32,  // also the tokens of a KV block
    CHUNK = 16,  // words, which fill a cache line
    PANEL_VECTORS = PANEL / LANES,
    LINE_BYTES = 64,
};

typedef struct {
    float steps[PANEL];      // what 1 stands for, in each column
    int32_t offsets[PANEL];  // Sums start from these. In 8 bits, they make up for the 128 that is added to rows.
    Word words[];
} Panel;

typedef Ints Sums[TILE_ROWS][PANEL_VECTORS];

// The right operand, as the kernel walks it.
typedef struct {
    const Word *words;
    const int32_t *offsets;  // or null for zeros
    const int32_t *blocks;   // Chunk i lies at `words + blocks[i] * block_words`. If null, chunks lie end to end.
    size_t block_words;
    const char *upcoming;  // memory to fetch on the way: so many lines with each chunk
    int upcoming_lines;
} Columns;

INLINE int divided_up(int count, int size) { return (count + size - 1) / size; }
INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int chunks_of(int values, int bits) { return divided_up(values, CHUNK * 32 / bits); }

INLINE void multiply_rows(const int rows, const int bits, const Word *tile, Columns columns, int chunks, Sums out) {
    for (int first = 0; first < PANEL_VECTORS; first += 2) {
        Ints sums[TILE_ROWS][2];
        UNROLLED for (int v = 0; v < 2; v++) {
            Ints offsets = bits == 8 ? ((const Ints *)columns.offsets)[first + v] : (Ints){};
            UNROLLED for (int row = 0; row < rows; row++) sums[row][v] = offsets;
        }
        for (int chunk = 0; chunk < chunks; chunk++) {
            size_t start = columns.blocks ? columns.blocks[chunk] * columns.block_words : (size_t)chunk * CHUNK * PANEL;
            const Ints *right = (const Ints *)(columns.words + start) + first;
            const Word *left = tile + chunk * TILE_ROWS * CHUNK;
            for (int line = 0; line < columns.upcoming_lines && !first; line++, columns.upcoming += LINE_BYTES)
                __builtin_prefetch(columns.upcoming, 0, 2);
            _Pragma("GCC unroll 1") for (int word = 0; word < CHUNK; word++, right += PANEL_VECTORS) {
                Ints pair[2] = {right[0], right[1]};
                UNROLLED for (int row = 0; row < rows; row++) {
                    Ints repeated = (Ints)INTRINSIC(set1_epi32)(left[row * CHUNK + word]);
                    UNROLLED for (int v = 0; v < 2; v++) sums[row][v] = dot(sums[row][v], repeated, pair[v], bits);
                }
            }
        }
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < 2; v++) out[row][first + v] = sums[row][v];
    }
}

// The compiler makes a kernel for each third of a tile, so that a step of few tokens does not pay for a whole one.
// Rows up to that third's end are read, and their sums mean nothing.
INLINE void multiply(int rows, const int bits, const Word *tile, Columns columns, int chunks, Sums out) {
    if (rows > 2 * TILE_ROWS / 3) multiply_rows(TILE_ROWS, bits, tile, columns, chunks, out);
    else if (rows > TILE_ROWS / 3) multiply_rows(2 * TILE_ROWS / 3, bits, tile, columns, chunks, out);
    else multiply_rows(TILE_ROWS / 3, bits, tile, columns, chunks, out);
}
