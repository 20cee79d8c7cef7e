// A yardstick for benchmarks: the kernels' multiplications, with no memory to read.
#include "kernels.h"
#include "vectors.h"

int64_t multiply_idly(int rounds) {
    Ints sums[12] = {}, operand = LANE_NUMBERS;
    UNROLLED for (int i = 0; i < 12; i++) sums[i] += i;
    for (int round = 0; round < rounds; round++)
        UNROLLED for (int i = 0; i < 12; i++) sums[i] = dot(sums[i], operand, operand, 16);
    UNROLLED for (int i = 0; i < 12; i++) __asm__ volatile("" : : "v"(sums[i]));
    return (int64_t)rounds * 12 * LANES * 2;
}
