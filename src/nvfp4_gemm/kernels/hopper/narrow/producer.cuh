// The four producer warps. Each owns one stage: it walks all of the CTA's tiles, and loads every fourth k-block.
#pragma once
#include "hopper/narrow/storage.cuh"
#include "hopper/token_blocks.cuh"
#include "ptx/barrier.cuh"

// Loads a tile's operands. NVFP4 tokens are dequantized straight into the stage, and never pass through global scratch.
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const Problem& problem, const Tile& tile)
      : tile_(tile),
        packed_(problem, problem.record(tile.group), problem.matrix(tile.group)),
        first_eight_(packed_, tile.first_token + lane_index() / 4, lane_index() / 4 < tile.tokens, tile.k) {
    const Group& record = problem.record(tile.group);
    const ExpertStrides& strides = problem.expert_strides;
    const u32 expert = problem.expert(tile.group), matrix = problem.matrix(tile.group);
    const u64 first_atom = u64(tile.first_n / kAtomRows) * ceil_div(tile.k, kTileK);
    stream_ =
        PREPARED ? record.weights + strides.weights * expert : record.weight_scales + strides.weight_scales * expert;
    stream_ += first_atom * kStreamedBytes;
    map_ = problem.maps() + record.weight_map;
    expert_ = expert;
    if (!PREPARED && problem.table && tile.k) acquire_tensor_map(map_);
    token_stride_ = record.activation_stride;
    tokens_ = record.activations + strides.activations * matrix + token_stride_ * tile.first_token;
  }

  // One thread calls it. A 1D bulk copy streams prepared weights, or else the scales, whose data has a tensor map.
  __device__ __forceinline__ void copy_weights(u32 first_k, Stage& stage, u32 full) const {
    constexpr u32 kMappedBytes = PREPARED ? 0 : kRawScalesOffset;
    const u32 k = min(tile_.k - first_k, kBlockK), bytes = ceil_div(k, kTileK) * kStreamedBytes;
    mbarrier_arrive_expect_tx(full, k ? kMappedBytes + bytes + (NVFP4 ? 0 : tile_.tokens * 2 * k) : 0);
    if (k == 0) return;
    const u32 buffer = shared_address(stage.weights);
    const u64 policy = tile_.rereads_weights ? l2_evict_normal() : l2_evict_first();
    if (!PREPARED) tma_load(buffer, map_, first_k / 2, tile_.first_n, expert_, full, policy);
    tma_load_1d(buffer + kMappedBytes, stream_ + u64(first_k / kTileK) * kStreamedBytes, bytes, full, policy);
  }

  // A whole warp calls it.
  __device__ __forceinline__ void load_tokens(u32 first_k, Stage& stage, u32 full) const {
    if (first_k >= tile_.k) return;
    if (NVFP4) return dequantize_tokens(first_k / kTileK, stage);
    if (elect_one()) {
      u64 source = tokens_ + 2 * u64(first_k);
#pragma unroll 1
      for (u32 token = 0; token < tile_.tokens; ++token, source += token_stride_)
        tma_load_1d(shared_address(stage.tokens[token]), source, 2 * min(tile_.k - first_k, kBlockK), full,
                    l2_evict_normal());
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ void dequantize_tokens(u32 k_tile, Stage& stage) const {
    const auto address_of = [&](u32 token, u32 k_index, u32 word) {
      return shared_address(stage.tokens[token]) + k_index * kRowBytes + word * 16;
    };
    // Most tiles have no more than eight tokens, whose addresses are then worked out only once.
    if (tile_.tokens <= kWarpTokens) {
      const TokenBlocks loaded[] = {first_eight_.load(k_tile), first_eight_.load(k_tile + 2)};
#pragma unroll
      for (u32 i = 0; i < kKTilesPerBlock; ++i)
        loaded[i / 2].store(i % 2, [&](u32 word) { return address_of(lane_index() % 8, i, word); });
      return;
    }
    const StageTokens tokens{packed_, tile_.first_token, tile_.tokens, tile_.k};
    tokens.prefetch(k_tile + kStages * kKTilesPerBlock, kKTilesPerBlock);
    tokens.dequantize<2, 2>(0, k_tile, address_of);
  }

  static constexpr u32 kStreamedBytes = PREPARED ? kRepackedTileBytes : kAtomBytes;

  const Tile& tile_;
  const PackedTokens packed_;
  const TokenReader first_eight_;
  const TensorMap* map_;
  u64 stream_, tokens_;
  i64 token_stride_;
  u32 expert_;
};

__device__ __forceinline__ void produce_stages(const Problem& problem, Storage& storage, u32 stage_index) {
  Stage& stage = storage.stages[stage_index];
  const u32 full = shared_address(&storage.full[stage_index]), empty = shared_address(&storage.empty[stage_index]);
  u32 k_block = stage_index, parity = 1;  // `k_block` counts from the start of the tile
  TileScheduler scheduler(problem, storage.tile_sums);
  for (u32 k_blocks; scheduler.has_tile(); scheduler.advance(), k_block -= k_blocks) {
    // With a short K, most tiles have no k-block for this warp. If all have as many, those need not be found.
    k_blocks = problem.common_k_blocks;
    if (k_blocks && k_block >= k_blocks) continue;
    const Tile tile = scheduler.find_tile();
    k_blocks = max(ceil_div(tile.k, kBlockK), 1);
    if (k_block >= k_blocks) continue;
    const TileLoader loader(problem, tile);
    if (!problem.is_settled) pdl_wait();
#pragma unroll 1
    for (; k_block < k_blocks; k_block += kStages, parity ^= 1) {
      mbarrier_wait(empty, parity);
      if (elect_one()) loader.copy_weights(k_block * kBlockK, stage, full);
      __syncwarp();
      pdl_wait();
      loader.load_tokens(k_block * kBlockK, stage, full);
      if (k_block + 1 == k_blocks) {
        const Destination destination = load_destination(problem, tile.group, tile.first_token);
        if (lane_index() == 0) stage.destination = destination;
      }
      if (k_block == 0 && lane_index() == 0) {
        const u32 warps_with_rows = (1 << ceil_div(min(tile.n - tile.first_n, kAtomRows), kWarpRows)) - 1;
        stage.info = {tile.tokens, tile.first_n, tile.n, tile.k, warps_with_rows & tile.own_warps};
      }
      mbarrier_arrive(full);
    }
  }
  // The warp whose stage comes next sends the tile of zero tokens that ends the math warps.
  if (k_block == 0) {
    mbarrier_wait(empty, parity);
    if (lane_index() == 0) {
      stage.info.tokens = 0;
      mbarrier_arrive(full);
    }
    __syncwarp();
    mbarrier_arrive(full);
  }
}
