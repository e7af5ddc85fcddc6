// The MMA warp. In a CTA pair only the leader runs it, and its instructions act on both CTAs.
#pragma once
#include "blackwell/storage.cuh"

// One thread calls this. For each k-tile it copies SFA and SFB into TMEM and issues an MMA, or two for a split tile.
// Only the last k-block can be partial, and there it skips the k-tiles past k. `kIsPlain` rules out both cases.
template <bool kIsPlain>
__device__ __forceinline__ void issue_k_block(const Tile& tile, u32 k_block, u32 stage, u32 acc, u32 scale_set) {
  const SwizzledRows weights = SwizzledRows::at(stage), tokens = weights.plus(Tile::kTokensOffset);
  const ScaleAtom atoms = ScaleAtom::at(stage);
  const bool is_split = !kIsPlain && tile.is_split();

  const auto issue_k_tile = [&](u32 k_tile, ScaleAtom weight_atom, ScaleAtom token_atom, u32 sf_block_bytes) {
    const u32 weight_scales = scale_set + k_tile * kAtomColumns;
    const u32 token_scales = scale_set + kScaleColumns + k_tile * tile.token_sf_blocks() * kAtomColumns;
    tcgen05_cp<kCtas>(weight_scales, weight_atom);
    tcgen05_cp<kCtas>(token_scales, token_atom);
    if (tile.is_wide()) tcgen05_cp<kCtas>(token_scales + kAtomColumns, token_atom.plus(sf_block_bytes));
    const auto mma = [&](u32 first, u32 count) {
      tcgen05_mma_nvfp4<kCtas>(acc + first, weights.plus(k_tile * (kTileK / 2)),
                               tokens.plus(first / kCtas * kRowBytes + k_tile * (kTileK / 2)),
                               nvfp4_instruction_descriptor(kBlockN, count), weight_scales,
                               token_scales + (tile.token_in_sf_block() + first) / 32, k_block > 0 || k_tile > 0);
    };
    mma(0, is_split ? kHeadTokens : tile.block_m);
    if (is_split) mma(kHeadTokens, tile.block_m - kHeadTokens);
  };

  const u32 whole_k_tiles =
      kIsPlain ? kKTilesPerBlock : min(tile.k / kTileK - k_block * kKTilesPerBlock, kKTilesPerBlock);
#pragma unroll
  for (u32 k_tile = 0; k_tile < kKTilesPerBlock; ++k_tile) {
    if (k_tile >= whole_k_tiles) break;
    issue_k_tile(k_tile, atoms.plus(Tile::kWeightScalesOffset + k_tile * kAtomBytes),
                 atoms.plus(tile.token_scales_offset()).plus(k_tile * kAtomBytes), kSfBlockBytes);
  }
  if (!kIsPlain && tile.has_cleared_atoms(k_block)) {
    const ScaleAtom cleared = atoms.plus(tile.cleared_atoms_offset());
    issue_k_tile(whole_k_tiles, cleared, cleared.plus(kAtomBytes), kAtomBytes);
  }
}

__device__ __forceinline__ void wait_until_consumed(const Storage& storage, PipelineState stage) {
  wait(storage.empty[stage.index], stage.parity);
}

// The stages as the MMA warp sees them.
struct StageConsumer {
  StageCursor cursor;
  PipelineState state;

  template <bool kIsPlain>
  __device__ __forceinline__ void multiply(const Storage& storage, const Tile& tile, u32 k_block, u32 tmem, u32 acc,
                                           const ScaleSets& sets) {
    const u32 bytes = kIsPlain ? tile.copied_bytes() : tile.stage_bytes(k_block);
    const u32 stage = shared_address(storage.stages) + cursor.place(bytes);
    wait_until_consumed(storage, state.earlier(sets.count));
    wait(storage.full[state.index], state.parity);
    tcgen05_fence_after_sync();
    if (elect_one()) {
      issue_k_block<kIsPlain>(tile, k_block, stage, acc, tmem + sets.first_column(state));
      tcgen05_commit<kCtas>(shared_address(&storage.empty[state.index]));
    }
    state.advance();
  }
};

// Waits until the epilogue has read the tile that last used this accumulator. The first two tiles do not wait.
__device__ __forceinline__ void wait_side(const Storage& storage, Accumulator accumulator) {
  wait(storage.tmem_overlap_empty[accumulator.side()], accumulator.parity() ^ 1);
  wait(storage.tmem_empty[accumulator.side()], accumulator.parity() ^ 1);
}

__device__ __forceinline__ void mma_tiles(Storage& storage, Tiles& tiles, u32 tmem) {
  StageConsumer stages;
  Accumulator accumulator;
  u32 previous_block_m = 0;
  bool was_wide = false;
  for (Tile tile; tiles.next(tile) && tile.k > 0;) {
    wait_side(storage, accumulator);
    if (previous_block_m + tile.block_m > kAccumulatorColumns) {
      const Accumulator previous{accumulator.number - 1};
      wait(storage.tmem_overlap_empty[previous.side()], previous.parity());
    }
    // Wide and narrow tiles divide the scale-factor columns differently.
    if (tile.is_wide() != was_wide) wait_until_consumed(storage, stages.state.earlier(1));
    const u32 acc = tmem + accumulator.first_column(tile.block_m);
    const u32 plain_k_blocks = tile.is_split() ? 0 : tile.k / kBlockK;
    const ScaleSets sets(tile, accumulator);

#pragma unroll 1
    for (u32 k_block = 0; k_block < plain_k_blocks; ++k_block)
      stages.multiply<true>(storage, tile, k_block, tmem, acc, sets);
#pragma unroll 1
    for (u32 k_block = plain_k_blocks; k_block < tile.k_blocks(); ++k_block)
      stages.multiply<false>(storage, tile, k_block, tmem, acc, sets);
    if (elect_one()) tcgen05_commit<kCtas>(shared_address(&storage.tmem_full[accumulator.side()]));
    previous_block_m = tile.block_m;
    was_wide = tile.is_wide();
    ++accumulator.number;
  }
  // The leader must not exit while its peer's arrivals are on their way to it.
  if constexpr (kCtas > 1) {
    wait_side(storage, accumulator);
    wait_side(storage, {accumulator.number + 1});
  }
}
