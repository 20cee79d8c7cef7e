// Packs codes into the panels that codes.h describes, and multiplies by them.
#include "codes.h"

#include <math.h>

#include "quantise.h"
#include "threads.h"

// As in quantise.c, a column's length bounds its sums. Decoding errs by less than 2 where rounding errs by 1/2, which
// adds up to 725 to that length, so it starts shorter: (45,000 + 725) * (46,000 + 182) is under 2^31.
static const float CODED_LENGTH = 45000;

typedef struct {
    const uint8_t *codes;
    const float *scales, *zeros;
    int columns, inputs, code_bits;
    char *panels;
} Packing;

typedef uint16_t Halves __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE int coded_chunk_words(int code_bits) { return PANEL * (1 + CHUNK * code_bits / 16); }

size_t coded_panel_bytes(int inputs, int code_bits) {
    return sizeof(Panel) + (size_t)inputs / GROUP * coded_chunk_words(code_bits) * sizeof(Word);
}

INLINE int code_at(const uint8_t *codes, int code_bits, int input) {
    return code_bits == 8 ? codes[input] : codes[input / 2] >> input % 2 * 4 & 15;
}

INLINE void pack_column(const Packing *packing, const int bits, int column, Panel *panel) {
    const int groups = packing->inputs / GROUP, levels = 1 << bits, codes_a_half = 16 / bits;
    const uint8_t *codes = packing->codes + (size_t)column * packing->inputs * bits / 8;
    const float *scales = packing->scales + (size_t)column * groups, *zeros = packing->zeros + (size_t)column * groups;
    float squares = 0, peak = 0;
    for (int group = 0; group < groups; group++) {
        int sum = 0, sum_of_squares = 0;
        for (int i = 0; i < GROUP; i++) {
            int code = code_at(codes + group * GROUP * bits / 8, bits, i);
            sum += code, sum_of_squares += code * code;
        }
        double zero = zeros[group];
        squares += scales[group] * scales[group] * (sum_of_squares - 2 * zero * sum + GROUP * zero * zero);
        peak = fmaxf(peak, scales[group] * fmaxf(fabs(zero), fabs(levels - zero)));
    }
    float step = fmaxf(fmaxf(peak / 32760, sqrtf(fabsf(squares)) / CODED_LENGTH), SMALLEST_STEP);
    panel->steps[column % PANEL] = isfinite(squares) ? step : NAN;
    for (int group = 0; group < groups && isfinite(squares); group++) {
        Word *chunk = panel->words + group * coded_chunk_words(bits) + column % PANEL;
        // The product with the range is rounded down, which the least weight makes up for.
        uint32_t least = (uint16_t)lrintf(0.5f - zeros[group] * scales[group] / step);
        *chunk = least | (uint32_t)lrintf(levels * scales[group] / step) << 16;
        UNROLLED for (int row = 0; row < CHUNK / codes_a_half; row++) {
            uint32_t word = 0;
            UNROLLED for (int i = 0; i < 2 * codes_a_half; i++) {
                uint32_t code = code_at(codes + group * GROUP * bits / 8, bits, row * 2 * codes_a_half + i);
                word |= code << (i % 2 * 16 + 16 - bits - i / 2 * bits);
            }
            chunk[PANEL * (1 + row)] = word;
        }
    }
}

static void pack_panel(const void *job, int index, char *scratch) {
    (void)scratch;
    const Packing *packing = job;
    Panel *panel = (Panel *)(packing->panels + index * coded_panel_bytes(packing->inputs, packing->code_bits));
    for (int column = index * PANEL; column < smaller(packing->columns, (index + 1) * PANEL); column++)
        if (packing->code_bits == 4) pack_column(packing, 4, column, panel);
        else pack_column(packing, 8, column, panel);
}

void pack_codes(const Step *step, const uint8_t *codes, const float *scales, const float *zeros, int columns,
                int inputs, int code_bits, char *panels) {
    Packing packing = {codes, scales, zeros, columns, inputs, code_bits, panels};
    run_tasks(step, pack_panel, &packing, divided_up(columns, PANEL));
}

typedef struct {
    Halves least, range;
} Levels;

INLINE Levels levels_of(const Word *chunk, int vector) {
    Bits both = ((const Bits *)chunk)[vector];
    return (Levels){(Halves)(both << 16 | (both & 0xFFFF)), (Halves)(both >> 16 | (both & 0xFFFF0000))};
}

// One vector of one of the chunk's rows of words. A code that is moved to the top of its half is a share of the range.
INLINE Ints decoded(const Word *chunk, const int code_bits, int row, int vector, Levels levels) {
    const int codes_a_half = 16 / code_bits;
    Halves codes = ((const Halves *)(chunk + PANEL * (1 + row / codes_a_half)))[vector];
    Halves share = codes << row % codes_a_half * code_bits & (uint16_t)(0xFFFF << (16 - code_bits));
    return (Ints)((Halves)INTRINSIC(mulhi_epu16)((Packed)share, (Packed)levels.range) + levels.least);
}

INLINE void decode_panel(const Word *chunk, const int code_bits, int chunks, Word *words) {
    for (; chunks--; chunk += coded_chunk_words(code_bits), words += CHUNK * PANEL)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            Levels levels = levels_of(chunk, v);
            UNROLLED for (int row = 0; row < CHUNK; row++)
                ((Ints *)(words + row * PANEL))[v] = decoded(chunk, code_bits, row, v, levels);
        }
}

INLINE void multiply_codes(const int rows, const int code_bits, const Word *tile, const Word *codes, int chunks,
                           Sums out) {
    enum { FETCHED_AHEAD_BYTES = 4096 };
    for (int first = 0; first < PANEL_VECTORS; first += 2) {
        Ints sums[FEW_ROWS][2] = {};
        const Word *chunk = codes, *left = tile;
        for (int count = chunks; count--; chunk += coded_chunk_words(code_bits), left += TILE_ROWS * CHUNK) {
            for (size_t at = 0; at < coded_chunk_words(code_bits) * sizeof(Word) && !first; at += LINE_BYTES)
                __builtin_prefetch((const char *)chunk + FETCHED_AHEAD_BYTES + at, 0, 2);
            Levels levels[2] = {levels_of(chunk, first), levels_of(chunk, first + 1)};
            UNROLLED for (int word = 0; word < CHUNK; word++)
                UNROLLED for (int v = 0; v < 2; v++) {
                    Ints right = decoded(chunk, code_bits, word, first + v, levels[v]);
                    UNROLLED for (int row = 0; row < rows; row++) {
                        Ints repeated = (Ints)INTRINSIC(set1_epi32)(left[row * CHUNK + word]);
                        sums[row][v] = dot(sums[row][v], repeated, right, 16);
                    }
                }
        }
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < 2; v++) out[row][first + v] = sums[row][v];
    }
}

void decode(const Panel *panel, int code_bits, int chunks, Word *words) {
    if (code_bits == 4) decode_panel(panel->words, 4, chunks, words);
    else decode_panel(panel->words, 8, chunks, words);
}

void multiply_few(int rows, int code_bits, const Word *tile, const Panel *panel, int chunks, Sums sums) {
    if (rows == 1 && code_bits == 4) multiply_codes(1, 4, tile, panel->words, chunks, sums);
    else if (rows == 1) multiply_codes(1, 8, tile, panel->words, chunks, sums);
    else if (code_bits == 4) multiply_codes(FEW_ROWS, 4, tile, panel->words, chunks, sums);
    else multiply_codes(FEW_ROWS, 8, tile, panel->words, chunks, sums);
}
