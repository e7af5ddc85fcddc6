// Sorts the pairs by expert, and clears what the later kernels of the layer need to be zero.
//
// A CTA owns up to 32 experts and reads every id. It ranks its own pairs with atomics in shared memory and
// counts those of lower experts, so no CTA waits for another. The ranks depend on the order of the atomics,
// but no result does: a row's bits are the same wherever it lies.
//
// Macros: THREADS, the most in a CTA.
#include "moe/routing.cuh"
#include "warp_scan.cuh"

constexpr u32 kLoads = 8;

struct Sort {
  Routing routing;
  u64 cleared;
  u64 source_rows;  // if set, it receives the token of each row, for a GEMM that gathers them itself
  u32 cleared_vecs;
  u32 cta_experts;
  u32 launches_early;  // the next kernel may start before the previous one has ended, so it must not look ahead
};

// Calls `visit(pair, expert)` for this thread's share of the pairs, and for a few past the end that have no expert.
template <class Visit>
__device__ __forceinline__ void for_each_pair(const Routing& routing, Visit visit) {
  const u32 pairs = routing.tokens * routing.top_k;
#pragma unroll 1
  for (u32 start = threadIdx.x; start < pairs; start += kLoads * blockDim.x) {
    u32 experts[kLoads];
#pragma unroll
    for (u32 i = 0; i < kLoads; ++i) experts[i] = routing.expert_of(min(start + i * blockDim.x, pairs - 1));
#pragma unroll
    for (u32 i = 0; i < kLoads; ++i) {
      const u32 pair = start + i * blockDim.x;
      visit(pair, pair < pairs ? experts[i] : kNoExpert);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) moe_sort(const __grid_constant__ Sort sort) {
  __shared__ u32 counts[32], first_rows[32], lower_pairs;
  const Routing& routing = sort.routing;
  const u32 first = blockIdx.x * sort.cta_experts, owned = min(sort.cta_experts, routing.experts - first);
  if (sort.launches_early) pdl_launch_dependents();
  if (threadIdx.x < 32) counts[threadIdx.x] = 0;
  if (threadIdx.x == 0) lower_pairs = 0;
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();

  u32 lower = 0;
  for_each_pair(routing, [&](u32 pair, u32 expert) {
    lower += expert < first;
    if (expert - first < owned) global_pointer<u32>(routing.ranks)[pair] = atomicAdd(&counts[expert - first], 1);
  });
  lower = __reduce_add_sync(kAllLanes, lower);
  if (lane_index() == 0 && lower) atomicAdd(&lower_pairs, lower);
#pragma unroll 1
  for (u32 vec = blockIdx.x * blockDim.x + threadIdx.x; vec < sort.cleared_vecs; vec += gridDim.x * blockDim.x)
    global_pointer<uint4>(sort.cleared)[vec] = {};
  __syncthreads();

  if (threadIdx.x < 32) {
    const u32 end = lower_pairs + warp_inclusive_sum(counts[threadIdx.x]);
    u32* offsets = global_pointer<u32>(routing.offsets);
    if (threadIdx.x < owned) offsets[first + threadIdx.x + 1] = end;
    if (first + threadIdx.x == 0) offsets[0] = 0;
    first_rows[threadIdx.x] = end - counts[threadIdx.x];
  }
  if (!sort.source_rows) return;
  __syncthreads();
  // A thread meets the same pairs again, so the ranks that it reads are its own.
  for_each_pair(routing, [&](u32 pair, u32 expert) {
    if (expert - first >= owned) return;
    const u32 row = first_rows[expert - first] + global_pointer<u32>(routing.ranks)[pair];
    global_pointer<u32>(sort.source_rows)[row] = pair / routing.top_k;
  });
}
