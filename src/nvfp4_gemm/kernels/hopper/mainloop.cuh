// The mainloop of a math warpgroup. Under swap-AB block_m is the N of the wgmma instruction, so the loop is compiled
// once for each block_m.
#pragma once
#include "hopper/weight_reader.cuh"
#include "ptx/wgmma.cuh"

class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(Storage& storage, u32 thread) : storage_(storage), weights_(storage, thread) {
    empty_barriers_ = mapa(shared_address(storage.activations_empty), lane_index() % kCtas);
  }

  // Accumulates the k-tiles from `k_tile` up to `end_k_tile`, of which there is at least one, in whole iterations.
  // Starting at k-tile 0 overwrites the accumulators.
  __device__ __forceinline__ void run(u32 tokens, u32 k_tile, u32 end_k_tile) {
    const u32 block_m = wgmma_block_m(tokens);
    pipeline_.set_block_m(block_m);
    dispatch_block_m(block_m, k_tile, end_k_tile);
    weights_.release();
  }

 private:
  using Fragments = uint4[4];

  __device__ __forceinline__ void dispatch_block_m(u32 block_m, u32 k_tile, u32 end_k_tile) {
    Fragments even;
    weights_.acquire();
    weights_.load(k_tile % kKTilesPerBlock, false);
    weights_.dequantize(even, false);
    weights_.load(k_tile % kKTilesPerBlock + kRowKTiles, true);
    wait_activations();
#define RUN_LOOP_AT(BLOCK_M)  \
  case BLOCK_M / kBlockMStep: \
    return run_loop<BLOCK_M>(even, k_tile, end_k_tile);
    switch (block_m / kBlockMStep) { FOR_EACH_WGMMA_BLOCK_M(RUN_LOOP_AT) }
    __builtin_unreachable();
  }

  // The weight fragments are double-buffered: one k-tile is dequantized while the tensor cores read the one before. An
  // iteration ends with no wgmma in flight, because ptxas would otherwise give each block_m its own accumulator
  // registers. The other warpgroup fills that gap.
  template <u32 kBlockM>
  __device__ __forceinline__ void run_loop(Fragments& even, u32 k_tile, u32 end_k_tile) {
    constexpr u32 kStageKTiles = ActivationPipelineState::stage_k_tiles(kBlockM);
    constexpr u32 kStageBytes = ActivationPipelineState::stage_bytes(kBlockM);
    constexpr u32 kStages = ActivationPipelineState::stages(kBlockM);
    constexpr u32 kUnrolledKTiles = unrolled_k_tiles(kBlockM);
    Fragments odd;
#pragma unroll 1
    do {
      const u32 next_k_index = kUnrolledKTiles == kKTilesPerBlock ? 0 : (k_tile + kUnrolledKTiles) % kKTilesPerBlock;
      u32 held = pipeline_.stage;  // the oldest stage not yet released
      issue<kBlockM>(even, descriptor(kStageBytes, 0), k_tile > 0);
#pragma unroll
      for (u32 k_index = kRowKTiles; k_index < kUnrolledKTiles; k_index += kRowKTiles) {
        const bool is_odd = k_index / kRowKTiles % 2;
        Fragments& fragments = is_odd ? odd : even;
        weights_.dequantize(fragments, is_odd);
        if (k_index + kRowKTiles < kUnrolledKTiles) weights_.load(k_index + kRowKTiles, !is_odd);
        const bool starts_stage = k_index % kStageKTiles == 0;
        if (starts_stage) {
          pipeline_.advance(kStages);
          wait_activations();
        }
        issue<kBlockM>(fragments, descriptor(kStageBytes, k_index % kStageKTiles * pipeline_.k_tile_bytes(kBlockM)),
                       true);
        if (k_index + kRowKTiles == kUnrolledKTiles) break;
        wgmma_wait<1>();
        if (starts_stage) {
          release_activations(held);
          held = pipeline_.stage;
        }
      }

      // This prepares the next iteration. After the last one it dequantizes the same stage again and drops the result,
      // because ptxas makes worse code of a loop with an exit here.
      k_tile += kUnrolledKTiles;
      if (k_tile < end_k_tile && next_k_index == 0) {
        weights_.release();
        weights_.acquire();
      }
      weights_.load(next_k_index, false);
      const u32 last = pipeline_.stage;
      if (k_tile < end_k_tile) pipeline_.advance(kStages);
      wgmma_wait<1>();
      if (kStageKTiles == kRowKTiles) release_activations(held);
      weights_.dequantize(even, false);
      weights_.load(next_k_index + kRowKTiles, true);
      // The branch in this wait also keeps ptxas from moving the wgmma wait above the dequantizing.
      wait_activations();
      wgmma_wait<0>();
      release_activations(last);
    } while (k_tile < end_k_tile);
    pipeline_.advance(kStages);
  }

  template <u32 kBlockM>
  static __device__ __forceinline__ void issue(const Fragments& steps, u32 activations, bool adds) {
    wgmma_fence();
#pragma unroll
    for (u32 step = 0; step < 4; ++step) wgmma<kBlockM>(steps[step], activations + 2 * step, adds || step > 0);
    wgmma_commit();
  }

  __device__ __forceinline__ u32 descriptor(u32 stage_bytes, u32 offset) const {
    return smem_descriptor(shared_address(storage_.activations)) + pipeline_.stage * (stage_bytes / 16) + offset / 16;
  }

  __device__ __forceinline__ void wait_activations() const {
    mbarrier_wait(shared_address(&storage_.activations_full[pipeline_.stage]), pipeline_.parity());
  }

  // A multicast from either CTA refills the stage in both, so this arrives at both CTAs' empty barriers.
  __device__ __forceinline__ void release_activations(u32 stage) const {
    remote_mbarrier_arrive_if(lane_index() < kCtas, empty_barriers_ + 8 * stage);
  }

  Storage& storage_;
  WeightReader weights_;
  ActivationPipelineState pipeline_;
  u32 empty_barriers_;
};
