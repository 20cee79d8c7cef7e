// Vectors, and all that differs between instruction sets. The compiler's flags choose one.
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLLED
#define UNROLLED _Pragma("GCC unroll 32")
#endif

// A tile of sums is TILE_ROWS by two vectors, which leaves just enough registers for its operands.
#ifdef __AVX512VNNI__
enum { LANES = 16, TILE_ROWS = 12 };
#define INTRINSIC(name) _mm512_##name
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#define VNNI(name) name " %2, %1, %0"
typedef __m512i Packed;
#else
enum { LANES = 8, TILE_ROWS = 6 };
#define INTRINSIC(name) _mm256_##name
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7}
#ifdef __AVXVNNI__
#define VNNI(name) "%{vex%} " name " %2, %1, %0"
#endif
typedef __m256i Packed;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Word __attribute__((may_alias));  // two 16-bit or four 8-bit integers

#define AT(address) (*(Floats *)(address))

// Adds to each lane the products of the integers in its two words. In 8 bits, those of `a` are unsigned.
// This is assembly because, given intrinsics, compilers copy each sum from register to register.
INLINE Ints dot(Ints sum, Ints a, Ints b, int bits) {
#ifdef VNNI
    if (bits == 8) __asm__(VNNI("vpdpbusd") : "+v"(sum) : "v"(a), "v"(b));
    else __asm__(VNNI("vpdpwssd") : "+v"(sum) : "v"(a), "v"(b));
#else
    if (bits == 8) __builtin_trap();  // AVX2's instruction for bytes saturates, so Python never asks for it.
    __asm__("vpmaddwd %2, %1, %%ymm15; vpaddd %%ymm15, %0, %0" : "+x"(sum) : "x"(a), "x"(b) : "xmm15");
#endif
    return sum;
}

INLINE Floats splat(float value) { return INTRINSIC(set1_ps)(value); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints rounded(Floats x) { return (Ints)INTRINSIC(cvtps_epi32)(x); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
// These two pass on a NaN in `x`, so that a fault reaches the output and is seen there.
INLINE Floats at_least(Floats bound, Floats x) { return INTRINSIC(max_ps)(bound, x); }
INLINE Floats at_most(Floats bound, Floats x) { return INTRINSIC(min_ps)(bound, x); }

// Gives lane i what lane `order[i]` has.
INLINE Ints permuted(Ints x, Ints order) {
#ifdef __AVX512VNNI__
    return (Ints)_mm512_permutexvar_epi32((Packed)order, (Packed)x);
#else
    return (Ints)_mm256_permutevar8x32_epi32((Packed)x, (Packed)order);
#endif
}

INLINE Floats swapped(Floats x, int distance) { return (Floats)permuted((Ints)x, (Ints)LANE_NUMBERS ^ distance); }

INLINE float total(Floats x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x += swapped(x, distance);
    return x[0];
}

INLINE float largest(Floats x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x = at_least(x, swapped(x, distance));
    return x[0];
}

// The instructions that narrow work within groups of four lanes, so the words have to be put in order afterwards.
INLINE Ints as_16_bits(Ints a, Ints b) {
    Ints word = LANE_NUMBERS, in_source = word % (LANES / 2);
    Ints order = in_source / 2 * 4 + word / (LANES / 2) * 2 + word % 2;
    return permuted((Ints)INTRINSIC(packs_epi32)((Packed)a, (Packed)b), order);
}

INLINE Ints as_8_bits(Ints a, Ints b, Ints c, Ints d) {
    Packed first = INTRINSIC(packs_epi32)((Packed)a, (Packed)b), second = INTRINSIC(packs_epi32)((Packed)c, (Packed)d);
    Ints word = LANE_NUMBERS;
    return permuted((Ints)INTRINSIC(packs_epi16)(first, second), word % (LANES / 4) * 4 + word / (LANES / 4));
}

// 2 to the power of x, for x from -126 to 126, with a relative error under 0.00001.
INLINE Floats power_of_two(Floats x) {
    Floats shifted = x + 0x1.8p23f;  // This rounds x, and leaves the result in the low bits.
    Floats rest = x - (shifted - 0x1.8p23f);
    Floats power = 1 + rest * (0.6931242f + rest * (0.2402185f + rest * (0.0559064f + rest * 0.0096821f)));
    return power * (Floats)(((Bits)shifted + 127) << 23);
}

// x / (1 + 2^power). Each activation has this form, and the bounds keep every step within normal floats.
INLINE Floats damped(Floats x, Floats power) {
    return x / (1 + power_of_two(at_most(splat(60), at_least(splat(-60), power))));
}

INLINE Floats silu(Floats x) { return damped(x, x * -1.442695f); }
INLINE Floats gelu(Floats x) { return damped(x, x * (-2.3022082f - 0.1029432f * x * x)); }  // the kind with tanh
