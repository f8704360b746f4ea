// Vectors of LANES floats, on which C's operators work lane by lane. Every operation rounds once, and the compiler
// fuses none, so a value's bits never depend on its lane. Finish an array with vec_load_some, never a scalar loop.
#pragma once

#include <math.h>
#include <string.h>

#include "kernel.h"

// A sum across lanes depends on their number. So the AVX-512 build widens only files that have none, and say so by
// defining LANEWISE. That gives it the bits of the AVX2 build.
#if defined(AVX512_BUILD) && defined(LANEWISE)
#define LANES 16
#elif defined(AVX2_BUILD) || defined(AVX512_BUILD)
#define LANES 8
#else
#define LANES 4
#endif

#if LANES > 4
#include <immintrin.h>
#endif

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));  // comparisons give these: -1 for true
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

// Subtracting zero keeps every value, -0 included, so only the broadcast is compiled.
INLINE vec vec_splat(float value) { return value - (vec){0}; }

INLINE ivec vec_lane_numbers(void) {
    ivec numbers;
    UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE vec vec_load(const float *source) {
    vec v;
    memcpy(&v, source, sizeof v);
    return v;
}

INLINE void vec_store(float *target, vec v) { memcpy(target, &v, sizeof v); }

// The first `count` values, which may be more than LANES, and then `fill`.
INLINE vec vec_load_some(const float *source, int64_t count, float fill) {
    if (count >= LANES) return vec_load(source);
    vec v = vec_splat(fill);
    for (int lane = 0; lane < count; lane++) v[lane] = source[lane];
    return v;
}

INLINE void vec_store_some(float *target, vec v, int64_t count) {
    if (count >= LANES) vec_store(target, v);
    else for (int lane = 0; lane < count; lane++) target[lane] = v[lane];
}

// a * b + c, fused except in the portable build for x86.
INLINE vec vec_fma(vec a, vec b, vec c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE vec vec_select(ivec condition, vec yes, vec no) {
    return (vec)((condition & (ivec)yes) | (~condition & (ivec)no));
}

// e^x within 2 units in the last place, and exactly 1 at 0. It is 0 below -87, infinite above 88, and NaN for NaN.
INLINE vec vec_exp(vec x) {
    // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
    const float rounder = 0x1.8p23f + 127;
    vec rounded = vec_fma(x, vec_splat((float)M_LOG2E), vec_splat(rounder));
    vec n = rounded - rounder;
    // ln 2 in two parts, the first so short that its product with n is exact.
    const float ln2_high = 0x1.62ep-1f, ln2_low = (float)(M_LN2 - 0x1.62ep-1);
    vec r = vec_fma(n, vec_splat(-ln2_low), vec_fma(n, vec_splat(-ln2_high), x));
    const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    vec series = vec_splat(1.0f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = vec_fma(series, r, vec_splat(taylor[i]));
    vec result = series * (vec)((uvec)rounded << 23);
    return vec_select(x < -87.0f, vec_splat(0), vec_select(x > 88.0f, vec_splat(INFINITY), result));
}

#ifndef LANEWISE
// Gives b if either is NaN.
INLINE vec vec_max(vec a, vec b) {
#if LANES == 8
    return _mm256_max_ps(a, b);
#else
    return vec_select(a > b, a, b);
#endif
}

INLINE bool vec_any(ivec condition) {
#if LANES == 8
    return _mm256_movemask_ps((vec)condition) != 0;
#else
    return (condition[0] | condition[1] | condition[2] | condition[3]) != 0;
#endif
}

INLINE float vec_sum(vec v) {
    UNROLL for (int half = LANES / 2; half > 0; half /= 2)
        UNROLL for (int lane = 0; lane < half; lane++) v[lane] += v[lane + half];
    return v[0];
}

// For lanes without NaN.
INLINE float vec_largest(vec v) {
    float largest = v[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) largest = v[lane] > largest ? v[lane] : largest;
    return largest;
}
#endif
