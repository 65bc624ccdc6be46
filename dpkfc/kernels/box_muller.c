// Turn random integers into standard normal values of the same width, in place.
#include <stdint.h>

// glibc has vector forms of these, good to 4 units in the last place. Its header offers them only
// under fast-math, and under their own names gcc would join sin and cos into a scalar sincos.
#define VECTOR_FORM(name) __asm__(#name) __attribute__((const, simd("notinbranch")))
double log64(double) VECTOR_FORM(log);
double sin64(double) VECTOR_FORM(sin);
double cos64(double) VECTOR_FORM(cos);
float log32(float) VECTOR_FORM(logf);
float sin32(float) VECTOR_FORM(sinf);
float cos32(float) VECTOR_FORM(cosf);

// The first half gives the radii, by radius^2 = -ln u^2 for u in [-1, 1], and the second the angles.
#define TRANSFORM(real, BITS, root)                                                       \
    static void transform##BITS(void *values, long pairs, long start, long stop) {        \
        union { int##BITS##_t random; real normal; } *cells = values;                     \
        const real unit = 1 / (real)(1ul << (BITS - 1)), least = unit * unit / 4;         \
        _Pragma("omp simd simdlen(16)") for (long i = start; i < stop; i++) {             \
            real u = cells[i].random * unit;                                              \
            real angle = cells[pairs + i].random * (real)(3.14159265358979323846 * unit); \
            real radius = root(-log##BITS(u * u + least));                                \
            cells[i].normal = radius * cos##BITS(angle);                                  \
            cells[pairs + i].normal = radius * sin##BITS(angle);                          \
        }                                                                                 \
    }
TRANSFORM(double, 64, __builtin_sqrt)
TRANSFORM(float, 32, __builtin_sqrtf)

enum { RUN = 1024 };  // A loop's tail rounds otherwise, so it must not depend on the threads.

int box_muller(void *values, long pairs, long bits, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long start = 0; start < pairs; start += RUN) {
        long stop = start + RUN < pairs ? start + RUN : pairs;
        (bits == 64 ? transform64 : transform32)(values, pairs, start, stop);
    }
    return 0;
}
