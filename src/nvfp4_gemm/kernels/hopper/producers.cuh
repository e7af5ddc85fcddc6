// The producer warpgroup: warps 0 to 3 in gemm.cu's table. The scheduler works as a whole warp, and each of the others
// as one elected thread.
#pragma once
#include "hopper/activation_gate.cuh"
#include "hopper/scale_padding.cuh"

template <class Source>
__device__ __forceinline__ void schedule_tiles(const Problem& problem, Storage& storage, Source&& scheduler) {
  for (u32 iter = 0;; ++iter) {
    Tile tile{};
    const bool has_tile = scheduler.next(tile);
    tile.requests_next = scheduler.claims_tiles();
    if (iter == 0) cluster_wait();
    if (tile.first_k_tile > 0) {
      pdl_wait();
      if (!Fixup::wait(problem, blockIdx.x / kCtas)) tile.first_k_tile = 0;
    }
    storage.queue.push_tile(iter, tile);
    pdl_wait();
    if (!has_tile) return storage.queue.drain(iter);
    storage.queue.push_destination(iter, load_destination(problem, tile.group, tile.first_token));
    if (tile.requests_next) mbarrier_wait(shared_address(&storage.tile_wanted), iter % 2);
  }
}

// If all CTAs filled their weight pipelines at once, the first activations would queue behind microseconds of weights.
// So a pipeline starts with one stage in flight, and deepens as its first stages arrive and are consumed.
constexpr u32 kRampStages = 6;

__device__ __forceinline__ void ramp_up(const Problem& problem, Storage& storage, u32 stage_iter) {
  if (stage_iter == 0) return;
  // The fence that announces converted activations takes twice as long while weights stream in.
  if (stage_iter == 1 && converts_activations(problem)) mbarrier_wait(shared_address(&storage.share_announced), 0);
  const u64* event = stage_iter == 1 ? storage.weights_full : &storage.weights_empty[(stage_iter - 1) / 2];
  mbarrier_wait(shared_address(event), 0);
}

__device__ __forceinline__ void load_weights(const Problem& problem, Storage& storage) {
  u32 stage_iter = 0;
  if (!problem.is_settled) pdl_wait();
  for (u32 iter = 0;; ++iter) {
    const Tile tile = storage.queue.wait_tile(iter);
    if (tile.tokens == 0) return;
    storage.queue.release(iter);
    const u32 first_n = tile.first_n + cluster_rank() * kCtaN;
    const u64 first_atom = u64(first_n / kAtomRows) * tile.k_tiles();
    const u64 policy = tile.rereads_weights ? l2_evict_normal() : l2_evict_first();
    const Group& record = problem.record(tile.group);
    const u32 expert = problem.expert(tile.group);
    const TensorMap* map = problem.maps() + record.weight_map;
    // One 1D bulk copy streams the prepared weights. For raw weights it streams the scales, of whole k-tiles only, and
    // the data comes through a tensor map.
    constexpr u32 kStreamedBytes = PREPARED ? kRepackedTileBytes : kAtomBytes;
    constexpr u32 kStreamedOffset = PREPARED ? 0 : kRawScalesOffset;
    const u32 streamed_end = PREPARED ? tile.end_k_tile : min(tile.end_k_tile, tile.k / kTileK);
    const u64 stream = PREPARED ? record.weights + problem.expert_strides.weights * expert
                                : record.weight_scales + problem.expert_strides.weight_scales * expert;
    // The next tile is requested as late as the pipeline allows, so that the dynamic schedule gives it to a worker that
    // is nearly free.
    constexpr u32 kRequestKTiles = kWeightStages * kKTilesPerBlock;
    const u32 request_k_tile = max(tile.end_k_tile, tile.first_k_tile + kRequestKTiles) - kRequestKTiles;
    const bool requests_next = tile.requests_next && cluster_rank() == 0;

    if (tile.first_k_tile == tile.end_k_tile) {
      if (requests_next) mbarrier_arrive(shared_address(&storage.tile_wanted));
    } else if (!PREPARED && problem.table) {
      acquire_tensor_map(map);
    }
#pragma unroll 1
    for (u32 k_tile = tile.first_k_tile & -kKTilesPerBlock; k_tile < tile.end_k_tile;
         k_tile += kKTilesPerBlock, ++stage_iter) {
      const u32 stage = stage_iter % kWeightStages;
      const u32 buffer = shared_address(storage.weights[stage]);
      const u32 full = shared_address(&storage.weights_full[stage]);
      mbarrier_wait(shared_address(&storage.weights_empty[stage]), (stage_iter / kWeightStages + 1) % 2);
      if (stage_iter < kRampStages && tile.tokens > HopperPolicy::kMinBlockM) ramp_up(problem, storage, stage_iter);
      if (first_n >= tile.n) {
        // This CTA's rows lie past N. It multiplies stale data and drops the results, to keep in step with its peer.
        mbarrier_arrive(full);
      } else {
        const u64 source = stream + (first_atom + k_tile) * kStreamedBytes;
        const u32 k_tiles = min(kKTilesPerBlock, streamed_end - k_tile);
        if (k_tiles < kKTilesPerBlock) pad_scales(storage.weights[stage], tile, k_tile, k_tiles, source);
        mbarrier_arrive_expect_tx(full, kStreamedOffset + k_tiles * kStreamedBytes);
        if (!PREPARED) tma_load(buffer, map, k_tile * (kTileK / 2), first_n, expert, full, policy);
        if (PREPARED || k_tiles) tma_load_1d(buffer + kStreamedOffset, source, k_tiles * kStreamedBytes, full, policy);
      }
      if (requests_next && k_tile / kKTilesPerBlock == request_k_tile / kKTilesPerBlock)
        mbarrier_arrive(shared_address(&storage.tile_wanted));
    }
  }
}

// Both CTAs need the same tokens, so each loads every other k-tile and multicasts it to the two of them.
__device__ __forceinline__ void load_activations(const Problem& problem, Storage& storage) {
  const u32 full_barriers = opaque(shared_address(storage.activations_full));
  const u32 peer_full_barriers = opaque(mapa(full_barriers, cluster_rank() ^ 1));
  const u32 empty_barriers = opaque(shared_address(storage.activations_empty));
  ActivationGate gate(problem, storage);
  ActivationPipelineState pipeline;
  const auto drain = [&] {
#pragma unroll 1
    for (u32 stage = 0; stage < kMaxActivationStages; ++stage)
      mbarrier_wait(empty_barriers + 8 * stage, ~pipeline.parities >> stage & 1);
  };
  for (u32 iter = 0;; ++iter) {
    const Tile tile = storage.queue.wait_tile(iter);
    const Group& record = problem.record(tile.group);
    // Every instruction that this thread spends on a stage counts. Dequantized activations have a map for each block_m,
    // whose box is a whole tile. Others would need those encoded on every call, and come in several small boxes.
    const u32 block_m = wgmma_block_m(tile.tokens);
    const TensorMap* map = problem.maps() + record.activation_map + (NVFP4 ? wgmma_block_m_index(block_m) : 0);
    // The k-tiles of dequantized activations lie one below the other, in a single matrix.
    const u32 own_matrix = problem.matrix(tile.group), matrix = NVFP4 ? 0 : own_matrix;
    const u32 rows_per_k_tile = NVFP4 ? record.tokens : 0;
    const u32 first_map_row = tile.first_token + (NVFP4 ? record.first_dequantized_row : 0) +
                              own_matrix * rows_per_k_tile * round_up(tile.k_tiles(), kLoadKTiles);
    if (tile.first_k_tile < tile.end_k_tile) {
      if (problem.table)
        acquire_tensor_map(map);
      else
        prefetch_tensor_map(map);
    }
    if (tile.tokens == 0) return drain();
    storage.queue.release(iter);
    if (tile.first_k_tile == tile.end_k_tile) continue;

    if (block_m != pipeline.block_m && pipeline.block_m) drain();  // the last tile's epilogue hides this wait
    pipeline.set_block_m(block_m);

    // This thread runs slowly while the tensor cores are busy, and must still keep ahead of them. `opaque` stops the
    // compiler from computing these values again inside the loop.
    const u32 stage_k_tiles = opaque(pipeline.stage_k_tiles(block_m));
    const u32 k_tile_bytes = opaque(pipeline.k_tile_bytes(block_m));
    const u32 stages = opaque(pipeline.stages(block_m)), stage_bytes = opaque(pipeline.stage_bytes(block_m));
    const u32 real_k_tiles = opaque(round_up(tile.end_k_tile, kLoadKTiles));
    const u32 first_stage = opaque(shared_address(storage.activations));
    // Later tokens' results are dropped.
    const u32 loaded_tokens = opaque(NVFP4 ? block_m : round_up(tile.tokens, kBoxTokens));
    const u32 end_k_tile = opaque(tile.padded_end_k_tile());
    gate.move_to(tile);
    u32 own_k_tile = tile.first_k_tile + cluster_rank() * kRowKTiles;
#pragma unroll 1
    for (u32 k_tile = tile.first_k_tile; k_tile < end_k_tile; k_tile += stage_k_tiles, pipeline.advance(stages)) {
      const u32 stage_end = min(k_tile + stage_k_tiles, end_k_tile), full = full_barriers + 8 * pipeline.stage;
      mbarrier_wait(empty_barriers + 8 * pipeline.stage, pipeline.parity() ^ 1);
      mbarrier_arrive_expect_tx(full, (stage_end - k_tile) * loaded_tokens * (kRowBytes / kRowKTiles));
      // This arrives even if it has no k-tile to load for the stage, so that neither CTA runs ahead of the other.
      remote_mbarrier_arrive(peer_full_barriers + 8 * pipeline.stage);
      // The wait comes as late as it can, because whatever follows it delays the first MMA.
      gate.wait(stage_end);
#pragma unroll 1
      for (; own_k_tile < stage_end; own_k_tile += kCtas * kRowKTiles) {
        const u32 buffer = first_stage + pipeline.stage * stage_bytes + (own_k_tile - k_tile) * k_tile_bytes;
        const u32 row = first_map_row + own_k_tile * rows_per_k_tile;
        // A k-tile of padding gets a column outside the tensor map, where TMA fills in zeros.
        const u32 column = NVFP4 && own_k_tile < real_k_tiles ? 0 : own_k_tile * kTileK;
#pragma unroll
        for (u32 token = 0; token < HopperPolicy::kMaxBlockM; token += kBoxTokens) {
          tma_load_multicast(buffer + token * kRowBytes, map, column, row + token, matrix, full, 0b11);
          if (NVFP4 || token + kBoxTokens >= loaded_tokens) break;
        }
      }
    }
  }
}

// Warp 3 signals stream-K partials and releases the tile queue's stages. Both need fences that would stall a math warp.
__device__ __forceinline__ void release_tiles(const Problem& problem, Storage& storage) {
  for (u32 iter = 0;; ++iter) {
    const Tile& tile = storage.queue.wait_tile(iter);
    if (tile.tokens == 0) return;
    if (tile.end_k_tile < tile.k_tiles()) {
      mbarrier_wait(shared_address(&storage.partials_stored), 0);  // a worker stores partials at most once
      Fixup::signal(problem);
    }
    storage.queue.release(iter);
    storage.queue.release_to_scheduler(iter);
  }
}
