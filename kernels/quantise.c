#include "quantise.h"

#include <math.h>
#include <string.h>

// Why no sum can overflow.
//
// In 16 bits, a row is scaled to a Euclidean length of at most LENGTH, and rounding n values adds at most sqrt(n) / 2.
// By Cauchy-Schwarz, the product of two rows, and every part of it, is then at most (46,000 + 182)^2 for n up to 2^17.
// That is under 2^31. In 8 bits, a product is at most 127^2 * 2^17, which is under 2^31 too. The 128 that is added to
// one side can make a partial sum wrap around, but the offset takes out just as much, modulo 2^32.
static const float LENGTH = 46000;

void load_row(float *row, const float *values, int count) {
    memcpy(row, values, count * sizeof(float));
    if (padded(count) > count) memset(row + count, 0, (padded(count) - count) * sizeof(float));
}

// Four sums side by side, since each addition has to wait for the one before it.
INLINE float sum_of(const float *row, int count, const int squared) {
    Floats sums[4] = {};
    for (int i = 0; i < count; i += 4 * LANES)
        UNROLLED for (int v = 0; v < 4; v++) {
            Floats x = AT(row + i + v * LANES);
            if (squared) sums[v] += x * x;
            else sums[v] += x;
        }
    return total((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

void normalise(float *row, int count, enum Norm norm, float epsilon, const float *gain) {
    if (norm == LAYER_NORM) {
        float mean = sum_of(row, count, 0) / count;
        for (int i = 0; i < count; i++) row[i] -= mean;
    }
    float squares = sum_of(row, count, 1);
    float scale = isinf(squares) ? NAN : 1 / sqrtf(squares / count + epsilon);
    for (int i = 0; i < count; i++) row[i] *= scale * gain[i];
}

// A few huge channels would ruin 8 bits. So both operands are turned by the same rotation, which leaves their product
// as it is, and spreads each channel over `size` others: fixed random signs, and then a Hadamard transform.
INLINE void spread(float *row, int count, const int size) {
    const Ints lanes = LANE_NUMBERS;
    for (int start = 0; start < count; start += size) {
        Floats x[256 / LANES];
        UNROLLED for (int v = 0; v < size / LANES; v++) {
            Bits hash = (Bits)(lanes + v * LANES + 1) * 0x9E3779B1;
            Floats signs = to_floats(1 - 2 * (Ints)((hash ^ hash >> 15) * 0x85EBCA6B >> 31));
            x[v] = AT(row + start + v * LANES) * (signs / sqrtf(size));
            UNROLLED for (int distance = 1; distance < LANES; distance *= 2)
                x[v] = x[v] * to_floats(1 - 2 * (lanes / distance % 2)) + swapped(x[v], distance);
        }
        UNROLLED for (int distance = 1; distance < size / LANES; distance *= 2)
            UNROLLED for (int v = 0; v < size / LANES; v++)
                if (!(v & distance)) {
                    Floats sum = x[v] + x[v + distance];
                    x[v + distance] = x[v] - x[v + distance], x[v] = sum;
                }
        UNROLLED for (int v = 0; v < size / LANES; v++) AT(row + start + v * LANES) = x[v];
    }
}

// Makes the row ready, and returns its step. That is not finite if a value is not, or if the row's length is not.
static float prepare(float *row, int count, int bits) {
    if (bits == 8 && padded(count) % 256) spread(row, padded(count), 64);
    else if (bits == 8) spread(row, padded(count), 256);
    Floats peaks[2] = {};
    for (int i = 0; i < padded(count); i += 2 * LANES)
        UNROLLED for (int v = 0; v < 2; v++) peaks[v] = at_least(peaks[v], magnitude(AT(row + i + v * LANES)));
    float peak = largest(at_least(peaks[0], peaks[1])), length = sqrtf(sum_of(row, padded(count), 1));
    float step = bits == 8 ? peak / 127 : peak / 32767 > length / LENGTH ? peak / 32767 : length / LENGTH;
    return !isfinite(length) ? NAN : step > SMALLEST_STEP ? step : SMALLEST_STEP;
}

// The `index`th vector of words of the row.
INLINE Ints words_of(const float *row, int index, int bits, float scale) {
    const Floats *x = (const Floats *)row + index * 32 / bits;
    if (bits == 16) return as_16_bits(rounded(x[0] * scale), rounded(x[1] * scale));
    return as_8_bits(rounded(x[0] * scale), rounded(x[1] * scale), rounded(x[2] * scale), rounded(x[3] * scale));
}

float quantise_row(float *row, int count, int bits, Word *tile_row) {
    float step = prepare(row, count, bits), scale = 1 / step;
    int32_t to_unsigned = bits == 8 ? (int32_t)0x80808080 : 0;
    for (int chunk = 0; chunk < chunks_of(count, bits); chunk++, tile_row += TILE_ROWS * CHUNK)
        UNROLLED for (int v = 0; v < CHUNK / LANES; v++)
            ((Ints *)tile_row)[v] = words_of(row, chunk * CHUNK / LANES + v, bits, scale) ^ to_unsigned;
    return step;
}

void quantise_column(float *row, int count, int bits, Panel *panel, int column) {
    float step = prepare(row, count, bits), scale = 1 / step;
    Ints sums = {};
    for (int v = 0; v < chunks_of(count, bits) * CHUNK / LANES; v++) {
        Ints words = words_of(row, v, bits, scale);
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            panel->words[(v * LANES + lane) * PANEL + column] = words[lane];
        if (bits == 8) sums = dot(sums, (Ints){} + 0x01010101, words, 8);
    }
    panel->steps[column] = step;
    panel->offsets[column] = bits == 8 ? -128 * (int32_t)total(to_floats(sums)) : 0;  // exact, as it is under 2^24
}
