// |sum_t d_t a_t'|^2 = sum_ts (d_t . d_s)(a_t . a_s), in float64, for each example.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

enum {
    TILE = BYTES == 64 ? 4 : 3,  // TILE^2 sums fit in the registers
    STRIP = 256,                 // columns that are widened at a time
    PITCH = STRIP + 8,           // or all rows would fall into the same sets of the cache
};

// The sums of each two neighbouring lanes, of x and then of y.
static inline doubles pair_sums(doubles x, doubles y) {
    typedef long lanes __attribute__((vector_size(BYTES)));
    lanes even;
    UNROLLED(k, DOUBLES) even[k] = 2 * k;
    return __builtin_shuffle(x, y, even) + __builtin_shuffle(x, y, even + 1);
}

// Add the dot products of `rows` rows with TILE others to a tile, but none above the diagonal.
static inline __attribute__((always_inline)) void add_tile(
    const double *left, const double *right, long width, double *tile, int rows, int is_diagonal) {
    doubles sums[16] = {0};
    for (long k = 0; k < width; k += DOUBLES)
        UNROLLED(i, rows) UNROLLED(j, TILE) if (j <= i || !is_diagonal)
            sums[i * TILE + j] +=
                *(doubles *)&left[i * PITCH + k] * *(doubles *)&right[j * PITCH + k];
    // Each halving leaves half as many vectors, until every lane holds one whole dot product.
    UNROLLED(halving, __builtin_ctz(DOUBLES))
        UNROLLED(i, 8 >> halving) sums[i] = pair_sums(sums[2 * i], sums[2 * i + 1]);
    UNROLLED(i, 16 / DOUBLES) ((doubles *)tile)[i] += sums[i];
}

// The lower triangle of rows rows', as tiles of 16 numbers, one row of tiles after another.
static void gram(const float *rows, long count, long width, double *wide, double *tiles) {
    for (long start = 0; start < width; start += STRIP) {
        long strip = width - start < STRIP ? width - start : STRIP;
        for (long t = 0; t < count; t++) {
#pragma omp simd simdlen(DOUBLES)
            for (long k = 0; k < strip; k++) wide[t * PITCH + k] = rows[t * width + start + k];
            *(doubles *)&wide[t * PITCH + strip] = (doubles){0};
        }
        double *tile = tiles;
        for (long t = 0; t < count; t += TILE)
            for (long s = 0; s <= t; s += TILE, tile += 16) {
                const double *left = &wide[t * PITCH], *right = &wide[s * PITCH];
                if (s == t) add_tile(left, left, strip, tile, TILE, 1);
                else if (t + 1 == count) add_tile(left, right, strip, tile, 1, 0);  // a class token
                else add_tile(left, right, strip, tile, TILE, 0);
            }
    }
}

// The squared norm and sum_t |d_t| |a_t|, from two triangles with `side` tiles on their diagonals.
static void reduce(const double *d, const double *a, long side, double *results) {
    doubles triangle = {0};
    double square = 0, length = 0;
    for (long t = 0; t < side; t++)
        for (long s = 0; s <= t; s++, d += 16, a += 16) {
            UNROLLED(k, 16 / DOUBLES) triangle += ((doubles *)d)[k] * ((doubles *)a)[k];
            if (s == t) UNROLLED(k, TILE) {
                double diagonal = d[k * TILE + k] * a[k * TILE + k];
                square -= diagonal;
                length += sqrt(diagonal);
            }
        }
    UNROLLED(k, DOUBLES) square += 2 * triangle[k];
    results[0] = square;
    results[1] = length;
}

// d is [examples, positions, outputs], a is [examples, positions, inputs], and the results are
// [examples, 2]. It returns the number of threads that found no memory.
int gram_sums(const float *d, const float *a, double *results, long examples, long positions,
              long outputs, long inputs, long threads) {
    long side = (positions + TILE - 1) / TILE, triangle = 16 * side * (side + 1) / 2;
    long size = (side * TILE * PITCH + 2 * triangle) * sizeof(double);
    int failures = 0;
#pragma omp parallel num_threads(threads) reduction(+ : failures)
    {
        double *wide = aligned_alloc(64, size);
        if (wide) memset(wide, 0, size);
#pragma omp for schedule(guided)
        for (long i = 0; i < examples; i++) {
            if ((failures = !wide)) continue;
            double *gram_d = wide + side * TILE * PITCH, *gram_a = gram_d + triangle;
            memset(gram_d, 0, 2 * triangle * sizeof(double));
            gram(d + i * positions * outputs, positions, outputs, wide, gram_d);
            gram(a + i * positions * inputs, positions, inputs, wide, gram_a);
            reduce(gram_d, gram_a, side, results + 2 * i);
        }
        free(wide);
    }
    return failures;
}
