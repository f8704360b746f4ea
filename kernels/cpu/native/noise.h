// The keyed noise: Philox4x32-10 words, and the values made from them.
#pragma once

#include "vector.h"

typedef struct {
    uint64_t key, offset;
    uint32_t stream;
} Noise;

// A 32-bit word in the low half of each lane, where a multiply leaves room for the whole product. The high halves of
// counters and results are junk.
typedef uint64_t wvec __attribute__((vector_size(4 * LANES)));

INLINE wvec wide_product(wvec words, uint32_t factor) {
#if LANES == 8
    return (wvec)_mm256_mul_epu32((__m256i)words, _mm256_set1_epi64x(factor));
#else
    return (wvec){(uint64_t)(uint32_t)words[0] * factor, (uint64_t)(uint32_t)words[1] * factor};
#endif
}

// Enough counters at a time to hide a multiply's latency.
enum { WIDE_LANES = LANES / 2, STRANDS = 4, COUNTERS = STRANDS * WIDE_LANES };

// The four words of each of COUNTERS counters.
INLINE void philox(Noise noise, const uint64_t *groups, uint32_t *words) {
    wvec c0[STRANDS], c1[STRANDS], c2[STRANDS], c3[STRANDS], zero = {0};
    memcpy(c0, groups, sizeof c0);
    UNROLL for (int i = 0; i < STRANDS; i++)
        c1[i] = zero + noise.offset, c2[i] = zero + (noise.offset >> 32), c3[i] = zero + noise.stream;
    uint32_t key0 = noise.key, key1 = noise.key >> 32;
    UNROLL for (int round = 0; round < 10; round++, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u)
        UNROLL for (int i = 0; i < STRANDS; i++) {
            wvec product0 = wide_product(c0[i], 0xD2511F53u), product1 = wide_product(c2[i], 0xCD9E8D57u);
            c0[i] = product1 >> 32 ^ c1[i] ^ key0, c2[i] = product0 >> 32 ^ c3[i] ^ key1;
            c1[i] = product1, c3[i] = product0;
        }
    UNROLL for (int i = 0; i < STRANDS; i++) {
        wvec first = (c0[i] & UINT32_MAX) | c1[i] << 32, second = (c2[i] & UINT32_MAX) | c3[i] << 32;
        UNROLL for (int lane = 0; lane < WIDE_LANES; lane++)
            memcpy(words + 4 * (i * WIDE_LANES + lane), (uint64_t[]){first[lane], second[lane]}, 4 * sizeof *words);
    }
}

static inline uint32_t token_word(Noise noise, uint32_t id) {
    uint32_t words[4 * COUNTERS];
    philox(noise, (uint64_t[COUNTERS]){id / 4}, words);
    return words[id % 4];
}

INLINE double uniform(uint32_t word) {
    double u = (word + 0.5) * 0x1p-32;
    return u < 1 - 0x1p-24 ? u : 1 - 0x1p-24;
}

// The logarithm of a positive number, good to 1e-13 of itself. The C library's has other bits on other machines.
INLINE double own_log(double x) {
    int exponent;
    double fraction = frexp(x, &exponent);
    if (fraction < M_SQRT1_2) fraction *= 2, exponent--;
    double z = (fraction - 1) / (fraction + 1), series = 0;
    UNROLL for (int power = 15; power > 0; power -= 2) series = series * (z * z) + 2.0 / power;
    return exponent * M_LN2 + z * series;
}

// e^-g for the word's Gumbel value g. It is above uniform(word).
INLINE double exponential(uint32_t word) { return -own_log(1 - uniform(word)); }
