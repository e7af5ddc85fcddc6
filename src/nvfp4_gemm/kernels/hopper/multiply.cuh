// The main loop of a math warpgroup. The two take turns: one decodes while the other has the tensor cores.
#pragma once
#include "hopper/weight_reader.cuh"
#include "ptx/wgmma.cuh"

template <class Decoder>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(Storage& storage, u32 thread)
      : storage_(storage), weights_(storage, thread), warpgroup_(uniform(thread / 128)) {
    read_barriers_ = in_cta(shared_address(storage.activations_read), lane_index() % kCtas);
#if !NO_ORDER
    if (warpgroup_ == 1) named_barrier_arrive(kTurnBarriers, kMathThreads);
#endif
  }

  // Takes the turn that the other warpgroup handed over last, so that no barrier is left half full.
  __device__ __forceinline__ void close() const {
#if !NO_ORDER
    if (warpgroup_ == 0) named_barrier_sync(kTurnBarriers, kMathThreads);
#endif
  }

  // Adds the slabs from `slab` up to `end_slab`. From slab 0 it overwrites the sums.
  __device__ __forceinline__ void multiply(u32 tokens, u32 slab, u32 end_slab, u32 k) {
    const u32 width = round_up(tokens, kWidthStep);
    weights_.start_tile(end_slab, k);
    if (ActivationRing::stage_slabs(width) == 2) {
#pragma unroll 1
      for (; slab + 2 <= end_slab; slab += 2) take_turn<2>(width, slab, end_slab);
    }
#pragma unroll 1
    for (; slab < end_slab; ++slab) take_turn<1>(width, slab, end_slab);
  }

 private:
  template <u32 kSlabs>
  __device__ __forceinline__ void take_turn(u32 width, u32 slab, u32 end_slab) {
    if (slab % kBlockSlabs == 0) weights_.acquire();
    uint4 fragments[kSlabs][4];
    weights_.read(slab, fragments);
    if ((slab + kSlabs) % kBlockSlabs == 0 || slab + kSlabs == end_slab) weights_.release();

    const u32 slot = ring_.slot(ring_.turn);
    const u32 offset = ring_.place(kSlabs * width * kTokenBytes);
    barrier_wait(shared_address(&storage_.activations_loaded[slot]), ring_.parity(ring_.turn++));
    wgmma_turn(width, fragments, descriptor_start(shared_address(storage_.activations) + offset), slab > 0,
               kTurnBarriers + warpgroup_, kTurnBarriers + 1 - warpgroup_);
    // Either CTA may refill the stage in both, so both hear of it.
    if (lane_index() < kCtas) remote_barrier_arrive(read_barriers_ + 8 * slot);
  }

  Storage& storage_;
  WeightReader<Decoder> weights_;
  ActivationRing ring_;
  const u32 warpgroup_;
  u32 read_barriers_;
};
