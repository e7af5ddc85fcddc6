// The main loop of a math warpgroup. The token width is part of the instruction, so each has its own copy.
#pragma once
#include "hopper/weight_reader.cuh"
#include "ptx/wgmma.cuh"

template <class Decoder>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(Storage& storage, u32 thread) : storage_(storage), weights_(storage, thread) {
    read_barriers_ = in_cta(shared_address(storage.activations_read), lane_index() % kCtas);
  }

  // Adds the slabs from `first_slab` up to `end_slab`, at least one. From slab 0 it overwrites the sums.
  __device__ __forceinline__ void multiply(u32 tokens, u32 first_slab, u32 end_slab, u32 k) {
    weights_.start_tile(end_slab, k);
    weights_.load_even(first_slab);
    uint4 even[4];
    weights_.decode(even);
    switch (uniform(instruction_width(tokens) / 8)) {
#define MULTIPLY_AT(WIDTH)                            \
  case WIDTH / 8:                                     \
    static_assert(instruction_width(WIDTH) == WIDTH); \
    multiply_at<WIDTH>(even, first_slab, end_slab);   \
    break;
      FOR_EACH_WGMMA_WIDTH(MULTIPLY_AT)
      default:
        __builtin_unreachable();
    }
    weights_.release();
  }

 private:
  // Two slabs in each turn: one is decoded while the tensor cores read the other's registers. A turn ends
  // with nothing in flight, or ptxas would give each width its own registers; the other warpgroup fills the gap.
  template <u32 kWidth>
  __device__ __forceinline__ void multiply_at(uint4 (&even)[4], u32 slab, u32 end_slab) {
    constexpr bool kTwoSlabStages = ActivationRing::stage_slabs(kWidth) == 2;
    constexpr u32 kSlabBytes = kWidth * kTokenBytes, kStageBytes = ActivationRing::stage_slabs(kWidth) * kSlabBytes;
    u32 activations = place_activations(kStageBytes);
    await_activations(true);
#pragma unroll 1
    while (slab + 2 <= end_slab) {
      weights_.load_odd(slab + 1);
      issue<kWidth>(even, activations, slab > 0);
      uint4 odd[4];
      weights_.decode(odd);
      if (!kTwoSlabStages) ++ring_.turn, await_activations(true);
      issue<kWidth>(odd, kTwoSlabStages ? activations + kSlabBytes / 16 : place_activations(kStageBytes), true);

      slab += 2;
      const bool has_more = slab < end_slab;
      if (has_more) {
        if (slab % kBlockSlabs == 0) weights_.release();
        weights_.load_even(slab);
        activations = place_activations(kStageBytes);
      }
      wgmma_wait<1>();
      if (!kTwoSlabStages) release_activations(ring_.turn - 1);
      weights_.decode(even);
      ++ring_.turn;
      await_activations(has_more);  // its branch also keeps ptxas from moving the next wait above the decoding
      wgmma_wait<0>();
      release_activations(ring_.turn - 1);
    }
    if (slab < end_slab) {
      issue<kWidth>(even, activations, slab > 0);
      wgmma_wait<0>();
      release_activations(ring_.turn++);
    }
  }

  template <u32 kWidth>
  static __device__ __forceinline__ void issue(const uint4 (&steps)[4], u32 activations, bool adds) {
    wgmma_fence();
#pragma unroll
    for (u32 step = 0; step < 4; ++step)
      wgmma<kWidth, Decoder::kIsBfloat16>(steps[step], activations + 2 * step, adds || step > 0);
    wgmma_commit();
  }

  __device__ __forceinline__ u32 place_activations(u32 stage_bytes) {
    return descriptor_start(shared_address(storage_.activations) + ring_.place(stage_bytes));
  }

  // With no stage coming, it waits again for the last, which this warp still holds.
  __device__ __forceinline__ void await_activations(bool is_coming) const {
    const u32 turn = ring_.turn - !is_coming;
    barrier_wait(shared_address(&storage_.activations_loaded[ring_.slot(turn)]), ring_.parity(turn));
  }

  // Either CTA may refill the stage in both, so both hear of it.
  __device__ __forceinline__ void release_activations(u32 turn) const {
    if (lane_index() < kCtas) remote_barrier_arrive(read_barriers_ + 8 * ring_.slot(turn));
  }

  Storage& storage_;
  WeightReader<Decoder> weights_;
  ActivationRing ring_;
  u32 read_barriers_;
};
