// The four warps that serve the math warps. The scheduler works as a whole warp, and the others as one thread.
#pragma once
#include "hopper/decode_phase.cuh"

// Every warp calls this once, before it touches a barrier or an array.
__device__ __forceinline__ void await_start() {
  cluster_wait();
  wait_for_previous_kernel();
}

__device__ __forceinline__ Tile describe_tile(const Problem& problem, const Assignment& assignment) {
  const Group& record = problem.record(assignment.group);
  const u32 expert = problem.expert(assignment.group);
  Tile tile{};
  tile.tokens = assignment.tokens;
  tile.k = assignment.k;
  tile.first_slab = assignment.first_block * kBlockSlabs;
  tile.end_slab = min(assignment.end_block * kBlockSlabs, tile.slabs());
  tile.first_row = assignment.first_row;
  tile.rows = assignment.rows;
  tile.weight_map = record.weight_map;
  tile.expert = expert;
  tile.weights = PREPARED ? record.weights + problem.expert_strides.weights * expert
                          : record.weight_scales + problem.expert_strides.weight_scales * expert;
  tile.rereads_weights = assignment.rereads_weights;
  tile.activation_map = record.activation_map;
  tile.activation_row = assignment.first_token;
  const u32 matrix = problem.form == kCounts ? expert : 0;
  if (problem.decoded) {
    tile.activation_row += record.first_decoded_row + matrix * record.tokens * tile.slabs();
    tile.rows_per_slab = record.tokens;
  } else {
    tile.activation_matrix = matrix;
  }
  return tile;
}

__device__ __forceinline__ void schedule_tiles(const Problem& problem, Storage& storage,
                                               Scheduler<HopperPolicy>& scheduler) {
  for (u32 turn = 0;; ++turn) {
    Assignment assignment;
    const bool has_tile = scheduler.next(assignment);
    Tile tile{};
    if (has_tile) tile = describe_tile(problem, assignment);
    if (turn == 0) await_start();
    if (tile.first_slab > 0 && !SumHandOver::await(problem, blockIdx.x / kCtas)) tile.first_slab = 0;
    storage.queue.announce(turn, tile);
    if (!has_tile) return storage.queue.drain(turn);
    storage.queue.describe(turn, load_destination(problem, assignment.group, assignment.first_token));
    barrier_wait(shared_address(&storage.tile_wanted), turn % 2);
  }
}

__device__ __forceinline__ void load_weights(const Problem& problem, Storage& storage) {
  u32 stage_turn = 0;
  for (u32 turn = 0;; ++turn) {
    const Tile tile = storage.queue.await_tile(turn);
    if (tile.tokens == 0) return;
    storage.queue.finish(turn);
    const u32 first_row = tile.first_row + cluster_rank() * kCtaRows;
    const u64 first_atom = u64(first_row / kAtomRows) * tile.slabs();
    const u64 policy = tile.rereads_weights ? l2_evict_normal() : l2_evict_first();
    const TensorMap* map = problem.maps() + tile.weight_map;
    // Asked for as late as the ring allows, so that a tile claimed on demand goes to a worker with time for it.
    constexpr u32 kNoticeSlabs = kWeightStages * kBlockSlabs;
    const u32 notice_slab = max(tile.end_slab, tile.first_slab + kNoticeSlabs) - kNoticeSlabs;
    const bool gives_notice = cluster_rank() == 0;

    if (tile.first_slab == tile.end_slab) {
      if (gives_notice) barrier_arrive(shared_address(&storage.tile_wanted));
    } else if (!PREPARED && problem.table) {
      acquire_tensor_map(map);
    }
#pragma unroll 1
    for (u32 slab = tile.first_slab; slab < tile.end_slab; slab += kBlockSlabs, ++stage_turn) {
      const u32 stage = stage_turn % kWeightStages;
      const u32 buffer = shared_address(storage.weights[stage]);
      const u32 loaded = shared_address(&storage.weights_loaded[stage]);
      const u32 slabs = min(kBlockSlabs, tile.end_slab - slab);
      barrier_wait(shared_address(&storage.weights_read[stage]), (stage_turn / kWeightStages + 1) % 2);
      // A full ring's worth of requests would hold up the first activations, and with them the first MMA.
      if (stage_turn == 1 && tile.tokens > HopperPolicy::kNarrowest)
        barrier_wait(shared_address(storage.weights_loaded), 0);
      if (first_row >= tile.rows) {
        barrier_arrive(loaded);  // this CTA's sums will be dropped, but it keeps step with its peer
      } else if (PREPARED) {
        barrier_arrive_expecting(loaded, slabs * kPieceBytes);
        load_bytes(buffer, tile.weights + (first_atom + slab) * kPieceBytes, slabs * kPieceBytes, loaded, policy);
      } else {
        barrier_arrive_expecting(loaded, kRawScalesOffset + slabs * kAtomBytes);
        load_box(buffer, map, slab * (kSlabK / 2), first_row, tile.expert, loaded, policy);
        load_bytes(buffer + kRawScalesOffset, tile.weights + (first_atom + slab) * kAtomBytes, slabs * kAtomBytes,
                   loaded, policy);
      }
      if (gives_notice && slab / kBlockSlabs == notice_slab / kBlockSlabs)
        barrier_arrive(shared_address(&storage.tile_wanted));
    }
  }
}

// Both CTAs need the same tokens. They take turns to fetch a whole slab and multicast it.
__device__ __forceinline__ void load_activations(const Problem& problem, Storage& storage) {
  const u32 loaded_barriers = opaque(shared_address(storage.activations_loaded));
  const u32 peer_loaded_barriers = opaque(in_cta(loaded_barriers, cluster_rank() ^ 1));
  const u32 read_barriers = opaque(shared_address(storage.activations_read));
  ActivationRing ring;
  const auto drain = [&] {
#pragma unroll 1
    for (u32 slot = 0; slot < kActivationSlots; ++slot)
      barrier_wait(read_barriers + 8 * slot, ~ring.parities >> slot & 1);
  };
  for (u32 turn = 0;; ++turn) {
    const Tile tile = storage.queue.await_tile(turn);
    const TensorMap* map = problem.maps() + tile.activation_map;
    if (tile.first_slab < tile.end_slab) {
      if (problem.table) acquire_tensor_map(map);
      prefetch_tensor_map(map);
    }
    if (turn == 0 && problem.decoded) {
      barrier_wait(shared_address(&storage.activations_decoded), 0);
      fence_async_proxy_global();
    }
    if (tile.tokens == 0) return drain();
    storage.queue.finish(turn);
    if (tile.first_slab == tile.end_slab) continue;

    const u32 width = instruction_width(tile.tokens);
    if (width != ring.width && ring.width) drain();  // the last tile's stores hide this wait
    ring.set_width(width);

    // This thread runs slowly beside the tensor cores, and must keep up with them: nothing is worked out twice.
    const u32 stage_slabs = opaque(ring.stage_slabs(width)), slab_bytes = opaque(ring.slab_bytes(width));
    const u32 stages = opaque(ring.stages(width)), stage_bytes = opaque(ring.stage_bytes(width));
    const u32 k_step = opaque(tile.rows_per_slab ? 0 : kSlabK);
    const u32 first_stage = opaque(shared_address(storage.activations));
    const u32 loaded_tokens = opaque(round_up(tile.tokens, kBoxTokens));  // the other columns are never stored
    u32 own_slab = tile.first_slab + cluster_rank();
#pragma unroll 1
    for (u32 slab = tile.first_slab; slab < tile.end_slab; slab += stage_slabs, ring.advance(stages)) {
      const u32 stage_end = min(slab + stage_slabs, tile.end_slab), loaded = loaded_barriers + 8 * ring.slot;
      barrier_wait(read_barriers + 8 * ring.slot, ring.parity() ^ 1);
      barrier_arrive_expecting(loaded, (stage_end - slab) * loaded_tokens * kTokenBytes);
      remote_barrier_arrive(peer_loaded_barriers + 8 * ring.slot);  // even with no slab to fetch, so neither runs ahead
#pragma unroll 1
      for (; own_slab < stage_end; own_slab += kCtas) {
        const u32 buffer = first_stage + ring.slot * stage_bytes + (own_slab - slab) * slab_bytes;
        const u32 row = tile.activation_row + own_slab * tile.rows_per_slab;
#pragma unroll
        for (u32 token = 0; token < HopperPolicy::kWidest; token += kBoxTokens) {
          multicast_box(buffer + token * kTokenBytes, map, own_slab * k_step, row + token, tile.activation_matrix,
                        loaded, 0b11);
          if (token + kBoxTokens >= loaded_tokens) break;
        }
      }
    }
  }
}

// Does the device-wide fences that the math warps would otherwise wait for.
__device__ __forceinline__ void release_tiles(const Problem& problem, Storage& storage) {
  if (problem.decoded) {
    barrier_wait(shared_address(&storage.activations_decoded), 0);
    DecodePhase(problem, storage).leave();
  }
  for (u32 turn = 0;; ++turn) {
    const Tile& tile = storage.queue.await_tile(turn);
    if (tile.tokens == 0) return;
    if (tile.end_slab < tile.slabs()) {
      barrier_wait(shared_address(&storage.sums_stored), 0);  // a worker gives at most once
      SumHandOver::announce(problem);
    }
    storage.queue.finish(turn);
    storage.queue.return_slot(turn);
  }
}
