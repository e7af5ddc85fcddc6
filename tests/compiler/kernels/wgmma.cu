// Changing an accumulator between two wgmmas of one group makes ptxas serialize them.
template <bool kDisturbed>
__device__ inline void multiply(float* sums, unsigned long long a, unsigned long long b) {
  float d[4] = {sums[0], sums[1], sums[2], sums[3]};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int step = 0; step < 2; ++step) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "l"(a), "l"(b));
    if (kDisturbed) d[0] *= 3.0f;
  }
  asm volatile("wgmma.commit_group.sync.aligned;");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  for (int i = 0; i < 4; ++i) sums[i] = d[i];
}

extern "C" __global__ void kernel(float* sums, unsigned long long a, unsigned long long b) {
  multiply<true>(sums, a, b);
}

extern "C" __global__ void neighbour(float* sums, unsigned long long a, unsigned long long b) {
  multiply<false>(sums, a, b);
}
