// Raises `maxima`, which the sort cleared, to the largest finite magnitude that each expert is to get.
// Only the atomics need the sort, so a long one hides the reading. Macros: those of pass.cuh.
#include "moe/token_share.cuh"
#include "quantize/finite_maximum.cuh"

__device__ __forceinline__ u32 largest_bits(const uint4* quads, ElementType type) {
  FiniteMaximum maximum(type);
#pragma unroll
  for (u32 i = 0; i < kLaneQuads; ++i) maximum.add(quads[i]);
  return maximum.float32_bits_of_warp(type);
}

extern "C" __global__ void __launch_bounds__(THREADS) moe_find_maxima(const __grid_constant__ Pass pass) {
  const Span span(pass);
  if (span.token >= pass.routing.tokens) return;

  pass.begin();
  const Share share(pass, span, lane_index(), 32, /*needs_rows=*/false);
  u32 largest = 0;
  if (pass.routing.weights) {
    share.for_each_slot(pass, [&](u32 slot, const uint4* quads) {
      const u32 bits = largest_bits(quads, pass.type);
      if (lane_index() == slot) largest = bits;
    });
  } else {
    largest = largest_bits(share.quads, pass.type);
  }
  if (pass.looks_ahead) pass.await_source();
  if (share.place.expert != kNoExpert) atomicMax(pass.maxima.row<u32>(share.place.expert), largest);
}
