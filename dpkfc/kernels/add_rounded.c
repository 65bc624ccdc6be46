// Add scaled float64 noise to float32 sums, and round once.
int add_rounded(float *sums, const double *noise, double scale, long count, long threads) {
#pragma omp parallel for simd simdlen(8) num_threads(threads)
    for (long i = 0; i < count; i++) sums[i] += scale * noise[i];
    return 0;
}
