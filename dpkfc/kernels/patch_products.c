// A convolution's weight gradient for each example, read straight from its images.
#include "vectors.h"

enum { TAPS = 9 };  // sums that are kept in registers

// One vector of outputs against up to TAPS taps, summed over all positions.
static inline void multiply(const float *d, const float *image, const long *places,
                            const long *taps, float *results, long positions, long outputs,
                            long inputs, long count) {
    const float *pixels[TAPS];
    floats sums[TAPS] = {0}, stored[TAPS];
    UNROLLED(k, TAPS) pixels[k] = image + taps[k < count ? k : 0];
    for (long t = 0; t < positions; t++)
        UNROLLED(k, TAPS) sums[k] += *(floats *)&d[t * outputs] * pixels[k][places[t]];
    UNROLLED(k, TAPS) stored[k] = sums[k];
    for (long k = 0; k < count; k++)
        UNROLLED(o, FLOATS) results[o * inputs + k] = ((float *)&stored[k])[o];
}

// results[i, o, j] = sum_t d[i, t, o] images[i, places[t] + taps[j]], for outputs in sixteens.
int patch_products(const float *d, const float *images, const long *places, const long *taps,
                   float *results, long examples, long positions, long outputs, long inputs,
                   long image_size, long threads) {
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
    for (long i = 0; i < examples; i++)
        for (long o = 0; o < outputs; o += FLOATS)
            for (long j = 0; j < inputs; j += TAPS)
                multiply(d + i * positions * outputs + o, images + i * image_size, places, taps + j,
                         results + (i * outputs + o) * inputs + j, positions, outputs, inputs,
                         inputs - j < TAPS ? inputs - j : TAPS);
    return 0;
}
