// The four producer warps. Each owns one stage: it walks all of the CTA's tiles, and fills every fourth stage of them.
#pragma once
#include "hopper/medium/storage.cuh"
#include "hopper/token_blocks.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/barrier.cuh"

// Loads a tile's operands. Each method takes the k-tiles from `first` up to `end`.
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const Problem& problem, const Tile& tile, StageLayout layout, u32 stage)
      : problem_(problem), tile_(tile), record_(problem.record(tile.group)), layout_(layout), stage_(stage) {}

  // One thread calls it.
  __device__ __forceinline__ void copy_weights(u32 first, u32 end, u32 full) const {
    const u32 bytes = (end - first) * kRepackedTileBytes, atoms = ceil_div(tile_.end_n - tile_.first_n, kAtomRows);
    // Weights may be read two k-tiles at a time. Past K the tokens are zeros, and the last weights are loaded again for
    // them, as stale bytes might be NaN.
    const u32 padding = (end - first) % kLoadKTiles * kRepackedTileBytes;
    mbarrier_arrive_expect_tx(full, atoms * (bytes + padding));
    if (bytes == 0) return;
    const u64 weights = record_.weights + problem_.expert_strides.weights * problem_.expert(tile_.group);
    const u64 policy = tile_.rereads_weights ? l2_evict_normal() : l2_evict_first();
#pragma unroll
    for (u32 atom = 0; atom < kAtoms; ++atom) {
      const u64 k_tile = u64(tile_.first_n / kAtomRows + atom) * ceil_div(tile_.k, kTileK) + first;
      const u64 source = weights + k_tile * kRepackedTileBytes;
      const u32 destination = stage_ + layout_.weights(atom);
      if (atom < atoms) tma_load_1d(destination, source, bytes, full, policy);
      if (atom < atoms && padding) tma_load_1d(destination + bytes, source + bytes - padding, padding, full, policy);
    }
  }

  // A whole warp calls these two. After the second, the tokens are in place for wgmma.
  __device__ __forceinline__ void begin_tokens(u32 first, u32 end) const {
    if (!NVFP4)
      copy_tokens(first, end);
    else if (end - first > 2)
      dequantize_tokens<2>(first);
    else if (end > first)
      dequantize_tokens<1>(first);
  }

  __device__ __forceinline__ void finish_tokens() const {
    if (!NVFP4) cp_async_wait<0>();
    fence_proxy_async();
  }

 private:
  // cp.async can take each token from any row, which TMA cannot. Eight lanes share a token.
  __device__ __forceinline__ void copy_tokens(u32 first, u32 end) const {
    const u32 word = lane_index() % kWordsPerKTile, first_k = first * kTileK + 8 * kRowKTiles * word;
    const u64 rows = record_.activations + problem_.expert_strides.activations * problem_.matrix(tile_.group) +
                     2 / kRowKTiles * u64(first_k);
    const i64 stride = record_.activation_stride;
    const i32 k_left = tile_.k - first_k;
#pragma unroll 1
    for (u32 window = 0; window < tile_.tokens; window += 32) {
      const u32 tokens = min(tile_.tokens - window, 32);
      u32 own_row = tile_.first_token + window + min(lane_index(), tokens - 1);
      if (problem_.source_rows) own_row = global_pointer<const u32>(problem_.source_rows)[own_row];
#pragma unroll 2
      for (u32 four = 0; four < tokens; four += 4) {
        const u32 token = four + lane_index() / kWordsPerKTile;
        const u64 source = rows + stride * __shfl_sync(kAllLanes, own_row, token);
        const u32 destination = stage_ + (window + token) * kRowBytes + (word ^ token % 8) * 16;
#pragma unroll
        for (u32 i = 0; i < kKTilesPerBlock; i += kRowKTiles)
          if (first + i < end)
            cp_async_16_zfill(destination + i * layout_.token_tile_bytes(), source + i / kRowKTiles * kRowBytes,
                              FP8 || i32(i * kTileK) < k_left);
      }
    }
    cp_async_commit();
  }

  template <u32 kPairs>
  __device__ __forceinline__ void dequantize_tokens(u32 first) const {
    constexpr u32 kEights = 6 / kPairs;  // as many as the registers hold
    const PackedTokens packed(problem_, record_, problem_.matrix(tile_.group));
    const StageTokens tokens{packed, tile_.first_token, tile_.tokens, tile_.k};
#pragma unroll 1
    for (u32 token = 0; token < tile_.tokens; token += kEights * kWarpTokens)
      tokens.dequantize<kEights, kPairs>(token, first, [&](u32 own, u32 k_index, u32 word) {
        return stage_ + own * kRowBytes + k_index * layout_.token_tile_bytes() + (word ^ lane_index() % 8) * 16;
      });
    tokens.prefetch(first + kStages * layout_.k_tiles(), 2 * kPairs);
  }

  const Problem& problem_;
  const Tile& tile_;
  const Group& record_;
  const StageLayout layout_;
  const u32 stage_;
};

__device__ __forceinline__ void produce_stages(const Problem& problem, Storage& storage, u32 stage) {
  const u32 full = shared_address(&storage.full[stage]), empty = shared_address(&storage.empty[stage]);
  u32 turn = stage, parity = 1;  // `turn` counts the stages from the start of the tile
  TileScheduler scheduler(problem, storage.tile_counts);
  if (!problem.is_settled) pdl_wait();
  for (Tile tile; scheduler.next(tile);) {
    const StageLayout layout{round_up(tile.tokens, kPartTokens)};
    const u32 k_tiles = ceil_div(tile.k, kTileK), turns = max(layout.stages(k_tiles), 1);
    const TileLoader loader(problem, tile, layout, shared_address(storage.stages[stage]));
#pragma unroll 1
    for (; turn < turns; turn += kStages, parity ^= 1) {
      const u32 first = turn * layout.k_tiles(), end = min(first + layout.k_tiles(), k_tiles);
      mbarrier_wait(empty, parity);
      if (elect_one()) loader.copy_weights(first, end, full);
      __syncwarp();
      pdl_wait();
      loader.begin_tokens(first, end);
      if (turn + 1 == turns) {
        const Destination destination = load_destination(problem, tile.group, tile.first_token);
        if (lane_index() == 0) storage.destinations[stage] = destination;
#if FP8
#pragma unroll
        for (u32 token = lane_index(); token < MAX_BLOCK_M; token += 32)
          storage.row_scales[stage][token] =
              problem.row_scales(tile.group)[tile.first_token + min(token, tile.tokens - 1)];
#endif
      }
      if (turn == 0 && lane_index() == 0) storage.infos[stage] = {tile.tokens, tile.first_n, tile.end_n, k_tiles};
      loader.finish_tokens();
      mbarrier_arrive(full);
    }
    turn -= turns;
  }
  // The warp whose stage comes next sends the tile of zero tokens that ends the math warps.
  if (turn == 0) {
    mbarrier_wait(empty, parity);
    if (lane_index() == 0) {
      storage.infos[stage].tokens = 0;
      mbarrier_arrive(full);
    }
    __syncwarp();
    mbarrier_arrive(full);
  }
}
