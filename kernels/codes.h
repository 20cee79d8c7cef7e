// Weights that are kept as codes of 4 or 8 bits, and become a panel's 16-bit words only as they are used. A step of few
// tokens waits for memory, and so gains most of what the codes save. The arithmetic is that of any 16-bit layer.
//
// A chunk of a coded panel holds 32 inputs of 32 columns. It begins with a word for each column, whose halves are the
// least weight of those 32 and their range. Rows of codes follow. Each half of a word there holds several codes, which
// belong to the same half of successive rows of the chunk, from the top bits down.
#pragma once

#include "multiply.h"

enum { GROUP = 2 * CHUNK };  // inputs that share a least weight and a range

enum { FEW_ROWS = TILE_ROWS / 3 };

// For many rows: all of the panel's words, which then serve each of them.
void decode(const Panel *panel, int code_bits, int chunks, Word *words);
// For FEW_ROWS at most: as `multiply`, but each word goes from its code straight into the product.
void multiply_few(int rows, int code_bits, const Word *tile, const Panel *panel, int chunks, Sums sums);
