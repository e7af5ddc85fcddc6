// The TMA warp: fills this CTA's pipeline, running as many stages and tiles ahead as there is room for.
#pragma once
#include "blackwell/prefetch.cuh"
#include "ptx/tma_pair.cuh"

// Allocates stages from a circular buffer, and waits until the MMAs have released the older stages that they overlap.
class StageAllocator {
 public:
  PipelineState state;

  // The first stage lies at offset zero, and waits for nothing.
  explicit __device__ __forceinline__ StageAllocator(u32 first_bytes) : cursor_{first_bytes} {}

  // Moves on to the next stage, and returns its offset.
  __device__ __forceinline__ u32 acquire(const Storage& storage, u32 bytes) {
    state.advance();
    const u32 from = cursor_.end, offset = cursor_.place(bytes);
    const u32 claimed = offset == from ? bytes : kPipelineBytes - from + bytes;
    for (; oldest_.index != state.index; oldest_.advance()) {
      const u32 start = __shfl_sync(kAllLanes, start_of_stage_, oldest_.index);
      const u32 free_bytes = start >= from ? start - from : kPipelineBytes - from + start;
      if (free_bytes >= claimed) break;
      wait(storage.empty[oldest_.index], oldest_.parity);
    }
    if (lane_index() == state.index) start_of_stage_ = offset;
    return offset;
  }

  // A CTA must not exit while an arrival is on its way to it.
  __device__ __forceinline__ void wait_all(const Storage& storage) {
    state.advance();
    for (; oldest_.index != state.index; oldest_.advance()) wait(storage.empty[oldest_.index], oldest_.parity);
  }

 private:
  StageCursor cursor_;
  PipelineState oldest_;
  u32 start_of_stage_ = 0;  // Lane s holds the offset of stage s.
};

// One thread calls this. A map in global memory needs a fence. PTX defines the prefetch only for one in the parameters.
__device__ __forceinline__ void open_maps(const Tile& tile) {
  const u32 used[] = {kWeightMap, kWeightScaleMap, kTokenScaleMap, tile.token_map};
#pragma unroll
  for (const u32 map : used) {
    if constexpr (kIsTableInParameters)
      prefetch_tensor_map(tile.maps + map);
    else
      acquire_tensor_map(tile.maps + map);
  }
  if (!kIsTableInParameters && kCtas > 1 && tile.is_split() && tile.block_m % kHeadTokens)
    acquire_tensor_map(tile.maps + tile.rest_token_map);
}

// One thread calls this. TMA fills whatever lies outside a tensor with zeros, and counts those bytes like the rest.
__device__ __forceinline__ void load_k_block(const Tile& tile, u32 k_block, u32 stage, LeaderBarrier full) {
  const auto copy = [&](u32 offset, u32 map, u32 x, u32 y, u32 z, u64 policy) {
    if constexpr (kCtas == 1)
      tma_load(stage + offset, tile.maps + map, x, y, z, full.address, policy);
    else
      tma_load_2cta(stage + offset, tile.maps + map, x, y, z, full.address, policy);
  };
  const u32 x = data_coordinate(k_block), scale_x = scale_coordinate(k_block);
  const u32 first_n = tile.first_n + pair_rank() * kCtaN;
  const u64 weight_policy = tile.rereads_weights ? l2_evict_normal() : l2_evict_first();
  copy(0, kWeightMap, x, first_n, tile.expert, weight_policy);
  copy(Tile::kWeightScalesOffset, kWeightScaleMap, scale_x, first_n / kAtomRows, tile.expert, weight_policy);

  tile.for_each_token_box([&](u32 row, u32 map) {
    copy(Tile::kTokensOffset + row * kRowBytes, map, x, tile.token_in_row(row), tile.token_matrix, l2_evict_normal());
  });

  // The CTAs of a pair take turns to fetch an SF block for both.
#pragma unroll
  for (u32 turn = 0; turn < kMaxTokenSfBlocks / kCtas; ++turn) {
    const u32 sf_block = turn + (k_block + pair_rank()) % kCtas;
    if (sf_block >= tile.token_sf_blocks()) break;
    const u32 offset = tile.token_scales_offset() + sf_block * kSfBlockBytes;
    if constexpr (kCtas == 1)
      copy(offset, kTokenScaleMap, scale_x, tile.first_sf_block + sf_block, 0, l2_evict_normal());
    else
      tma_load_multicast_2cta(stage + offset, tile.maps + kTokenScaleMap, scale_x, tile.first_sf_block + sf_block, 0,
                              full.address);
  }
}

// The whole warp calls this when k ends inside an atom. The scale factors past k may be NaN, which would poison the
// accumulators even though the data there is zero, so the MMA gets copies of the last atoms with them cleared.
__device__ __forceinline__ void write_cleared_atoms(const Problem& problem, const Tile& tile, u8* stage) {
  const u32 kept_bits = (1u << tile.k % kTileK / kScaleK * 8) - 1;
  const auto last_atom = [&](u64 scales, u32 sf_block) {
    return global_pointer<const uint4>(scales + (u64(sf_block + 1) * tile.k_tiles() - 1) * kAtomBytes)[lane_index()];
  };
  const Group& record = problem.record(tile.group);
  const u32 first_n = tile.first_n + pair_rank() * kCtaN;
  const u64 weight_scales = record.weight_scales + problem.expert_strides.weight_scales * tile.expert;
  const u64 token_scales = problem.scale_atoms ? problem.scale_atoms : record.activation_scales;
  const uint4 atoms[1 + kMaxTokenSfBlocks] = {
      first_n < tile.n ? last_atom(weight_scales, first_n / kAtomRows) : uint4{},
      last_atom(token_scales, tile.first_sf_block),
      tile.is_wide() ? last_atom(token_scales, tile.first_sf_block + 1) : uint4{}};
  uint4* cleared = reinterpret_cast<uint4*>(stage + tile.cleared_atoms_offset()) + lane_index();
#pragma unroll
  for (const uint4 words : atoms) {
    *cleared = {words.x & kept_bits, words.y & kept_bits, words.z & kept_bits, words.w & kept_bits};
    cleared += 32;
  }
  fence_proxy_async();
  __syncwarp();
}

constexpr u32 kOwnPrefetchedKBlocks = 4;

// The first stage's loads come before the loops, so that none of the loops' set-up delays them. Groups with k = 0 come
// last, so the first such tile ends the loads.
__device__ __forceinline__ void load_tiles(const Problem& problem, Storage& storage, Tiles& tiles) {
  Tile tile;
  const bool has_loads = tiles.next(tile) && tile.k > 0;
  if (has_loads && elect_one()) {
    open_maps(tile);
    if (!LISTED && problem.scale_atoms) {  // This overlaps with scale_atoms.cu.
#pragma unroll 1
      for (u32 k_block = 0; k_block < min(tile.k_blocks(), kOwnPrefetchedKBlocks); ++k_block)
        prefetch_weights(tile, k_block);
    }
  }
  __syncwarp();
  wait_for_barriers();
  if (!has_loads) return;
  pdl_wait();
  if (elect_one()) load_k_block(tile, 0, shared_address(storage.stages), LeaderBarrier(storage.full[0]));

  StageAllocator pipeline(tile.stage_bytes(0));
  u32 offset = 0;
  const auto full = [&] { return LeaderBarrier(storage.full[pipeline.state.index]); };
  const auto start_stage = [&](u32 k_block) {
    offset = pipeline.acquire(storage, tile.stage_bytes(k_block));
    if (elect_one()) load_k_block(tile, k_block, shared_address(storage.stages) + offset, full());
  };
  while (true) {
#pragma unroll 1
    for (u32 k_block = 1; k_block < tile.k_blocks(); ++k_block) {
      if (elect_one()) full().arrive_expect_tx(tile.copied_bytes());
      start_stage(k_block);
    }
    if (tile.k % kTileK) write_cleared_atoms(problem, tile, storage.stages + offset);
    if (elect_one()) full().arrive_expect_tx(tile.copied_bytes());
    if (!tiles.next(tile) || tile.k == 0) break;
    if (LISTED && elect_one()) open_maps(tile);
    start_stage(0);
  }
  pipeline.wait_all(storage);
}
