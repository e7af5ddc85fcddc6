// NVFP4 activations take microseconds to pass through scratch memory (dequant_phase.cuh). So the math warps also
// dequantize the start of their first tile straight into the activation pipeline, and multiply that in the meantime.
//
// An item is eight tokens by one k-block, of which a lane takes one k-tile.
#pragma once
#include "hopper/storage.cuh"
#include "packed_tokens.cuh"

class HeadStart {
 public:
  // Returns the k-tiles that the math warps write, if this is a worker's first tile. They fill whole stages.
  static __device__ __forceinline__ u32 k_tiles(const Problem& problem, const WorkTile& tile) {
    if (!kTakesNvfp4 || !problem.has_aligned_k_tiles || tile.first_k_tile > 0) return 0;
    const u32 k_blocks = min(tile.k / kBlockK, tile.end_k_tile / kKTilesPerBlock);
    return min(k_blocks, tile.tokens <= HEAD_TOKENS ? 2 : 1) * kKTilesPerBlock;
  }

  // Every math warp calls these three, in this order, and after the PDL wait.
  __device__ __forceinline__ void load(const Problem& problem, const WorkTile& tile, u32 k_tiles, u32 math_warp) {
    const u32 has_two = k_tiles > kKTilesPerBlock;
    const u32 k_tile = (math_warp & has_two) * kKTilesPerBlock + lane_index() / 8;
    const u32 token = (math_warp >> has_two) * 8 + lane_index() % 8;
    token_step_ = 8 * kMathWarps >> has_two;
    tokens_left_ = k_tiles ? tile.tokens - token : 0;
    offset_ = k_tile * ActivationPipelineState::k_tile_bytes(wgmma_block_m(tile.tokens)) + token * kRowBytes +
              token % 8 * 16;
    const PackedTokens source(problem, problem.record(tile.group), problem.matrix(tile.group));
#pragma unroll
    for (u32 i = 0; i < kItems; ++i)
      if (i32(i * token_step_) < tokens_left_)
        items_[i] = source.load_aligned(tile.first_token + token + i * token_step_, k_tile);
  }

  // The loop is rolled, because fetching instructions for the first time takes longer than running them.
  __device__ __forceinline__ void store(Storage& storage) {
#pragma unroll 1
    for (; tokens_left_ > 0; tokens_left_ -= token_step_, offset_ += token_step_ * kRowBytes) {
      items_[0].dequantize_to_swizzled(shared_address(storage.activations) + offset_);
#pragma unroll
      for (u32 i = 1; i < kItems; ++i) items_[i - 1] = items_[i];
    }
    __syncwarp();
    fence_proxy_async();
  }

  static __device__ __forceinline__ void finish() { named_barrier_sync(kMathBarrier, kMathThreads); }

 private:
  static constexpr u32 kItems = HopperPolicy::kMaxBlockM / 8 / kMathWarps;

  PackedKTile items_[kItems] = {};
  u32 offset_, token_step_;
  i32 tokens_left_;
};
