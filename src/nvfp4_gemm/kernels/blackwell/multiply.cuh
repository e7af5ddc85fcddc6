// The multiplying warp. In a pair only the leader's runs, and its instructions act on both CTAs.
#pragma once
#include "blackwell/storage.cuh"

// One thread. Slabs wholly past k are skipped.
__device__ __forceinline__ void multiply_block(const Tile& tile, u32 block, u32 stage, u32 sums, u32 scale_set) {
  const SwizzledRows weights = SwizzledRows::at(stage), tokens = weights.plus(Tile::kTokensOffset);
  const ScaleAtom atoms = ScaleAtom::at(stage);
  const u32 instruction = nvfp4_instruction(kCtas * kCtaRows, tile.width);

  const auto multiply_slab = [&](u32 slab, ScaleAtom weight_atom, ScaleAtom token_atom, u32 panel_bytes) {
    const u32 token_scales = scale_set + slab * kTokenScaleColumns;
    const u32 weight_scales = scale_set + kFirstWeightScaleColumn + slab * kAtomColumns;
    copy_scale_atom<kCtas>(weight_scales, weight_atom);
    copy_scale_atom<kCtas>(token_scales, token_atom);
    if (tile.token_panels() > 1) copy_scale_atom<kCtas>(token_scales + kAtomColumns, token_atom.plus(panel_bytes));
    multiply_nvfp4<kCtas>(sums, weights.plus(slab * (kSlabK / 2)), tokens.plus(slab * (kSlabK / 2)), instruction,
                          weight_scales, token_scales + tile.token_in_panel() / 32, block > 0 || slab > 0);
  };

  const u32 whole_slabs = tile.k / kSlabK - block * kBlockSlabs;
#pragma unroll
  for (u32 slab = 0; slab < kBlockSlabs; ++slab) {
    if (slab >= whole_slabs) break;
    multiply_slab(slab, atoms.plus(Tile::kWeightScalesOffset + slab * kAtomBytes),
                  atoms.plus(tile.token_scales_offset()).plus(slab * kAtomBytes), kPanelBytes);
  }
  if (tile.has_cleared_atoms(block)) {
    const ScaleAtom cleared = atoms.plus(tile.cleared_atoms_offset());
    multiply_slab(whole_slabs, cleared, cleared.plus(kAtomBytes), kAtomBytes);
  }
}

// Waits until the tile that last used this side has been read. Passes at once for the first two tiles.
__device__ __forceinline__ void await_side(const Storage& storage, Accumulator accumulator) {
  await(storage.middle_read[accumulator.side()], accumulator.parity() ^ 1);
  await(storage.all_read[accumulator.side()], accumulator.parity() ^ 1);
}

__device__ __forceinline__ void multiply_tiles(const Problem& problem, Storage& storage, TileScheduler& scheduler,
                                               u32 tensor_memory) {
  RingCursor ring;
  Turn turn, last_use_of_scales{kSlots - kScaleSets, 1};
  Accumulator accumulator;
  u32 previous_width = 0;
  for (Assignment assignment; scheduler.next(assignment);) {
    const Tile tile(problem, assignment);
    if (tile.k == 0) continue;
    await_side(storage, accumulator);
    if (previous_width + tile.width > kSumColumns) {
      const Accumulator previous{accumulator.number - 1};
      await(storage.middle_read[previous.side()], previous.parity());
    }
    const u32 sums = tensor_memory + accumulator.first_column(tile.width);

#pragma unroll 1
    for (u32 block = 0; block < tile.blocks(); ++block, turn.advance(), last_use_of_scales.advance()) {
      const u32 stage = shared_address(storage.ring) + ring.place(tile.stage_bytes(block));
      const u32 scale_set = tensor_memory + kSumColumns + turn.slot % kScaleSets * kScaleSetColumns;
      await(storage.loaded[turn.slot], turn.parity);
      await(storage.consumed[last_use_of_scales.slot], last_use_of_scales.parity);
      fence_tensor_after_sync();
      if (elect_one()) {
        multiply_block(tile, block, stage, sums, scale_set);
        commit_tensor_work<kCtas>(shared_address(&storage.consumed[turn.slot]));
        if (block + 1 == tile.blocks()) commit_tensor_work<kCtas>(shared_address(&storage.summed[accumulator.side()]));
      }
    }
    previous_width = tile.width;
    ++accumulator.number;
  }
  // The leader must not exit while its peer's arrivals are on their way to it.
  if constexpr (kCtas > 1) {
    await_side(storage, accumulator);
    await_side(storage, {accumulator.number + 1});
  }
}
