// The widest vectors that this CPU has. They may lie at any address.
#define BYTES __BIGGEST_ALIGNMENT__
typedef float floats __attribute__((vector_size(BYTES), aligned(4), may_alias));
typedef double doubles __attribute__((vector_size(BYTES), aligned(8), may_alias));
enum { FLOATS = BYTES / sizeof(float), DOUBLES = BYTES / sizeof(double) };

// A loop that is unrolled in full, so that the array that it indexes stays in registers.
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
