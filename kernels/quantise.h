// From rows of floats to the operands of `multiply`. Each row has its own step, so none depends on another.
#pragma once

#include "kernels.h"
#include "multiply.h"

// A row of floats is padded with zeros to a multiple of this, which is a whole chunk in 8 bits.
enum { ROW_PADDING = 64 };
// Smaller values would lose their squares to underflow, and with them their part of a row's length. So they become 0.
static const float SMALLEST_STEP = 1e-18f;

INLINE int padded(int count) { return divided_up(count, ROW_PADDING) * ROW_PADDING; }

// Copies `count` values to `row`, and pads it.
void load_row(float *row, const float *values, int count);
void normalise(float *row, int count, enum Norm norm, float epsilon, const float *gain);
// These two use up `row`. The first writes one row of a tile, and returns its step.
float quantise_row(float *row, int count, int bits, Word *tile_row);
void quantise_column(float *row, int count, int bits, Panel *panel, int column);
