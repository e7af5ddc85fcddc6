// The three warps that run ahead of the math: one schedules, one loads weights, one loads activations.
#pragma once
#include "hopper/storage.cuh"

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
  u32 turn = 0;
  for (Assignment assignment; scheduler.next(assignment); ++turn) {
    if (assignment.first_block > 0 && !SumHandOver::await(problem, blockIdx.x / kCtas)) assignment.first_block = 0;
    storage.queue.announce(turn, describe_tile(problem, assignment));
    storage.queue.describe(turn, load_destination(problem, assignment.group, assignment.first_token));
    barrier_wait(shared_address(&storage.tile_wanted), turn % 2);
  }
  storage.queue.announce(turn, Tile{});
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

    if (elect_one()) {
      if (tile.first_slab == tile.end_slab) {
        if (gives_notice) barrier_arrive(shared_address(&storage.tile_wanted));
      } else if (!PREPARED && problem.table) {
        acquire_tensor_map(map);
      }
    }
    for (u32 slab = tile.first_slab; slab < tile.end_slab; slab += kBlockSlabs, ++stage_turn) {
      const u32 stage = stage_turn % kWeightStages;
      const u32 buffer = shared_address(storage.weights[stage]);
      const u32 loaded = shared_address(&storage.weights_loaded[stage]);
      const u32 slabs = min(kBlockSlabs, tile.end_slab - slab);
      barrier_wait(shared_address(&storage.weights_read[stage]), (stage_turn / kWeightStages + 1) % 2);
      if (elect_one()) {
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
}

// Tracks which bytes of the activation ring the math warps of both CTAs have finished with.
class RingSpace {
 public:
  __device__ __forceinline__ u32 acquire(Storage& storage, ActivationRing& ring, u32 bytes) {
    const u32 previous_end = ring.end;
    const u32 offset = ring.place(bytes);
    const u32 span = offset == previous_end ? bytes : bytes + kActivationRingBytes - previous_end;
    for (; free_bytes_ < span || ring.turn - oldest_ == kActivationSlots; ++oldest_) {
      free_bytes_ += __shfl_sync(kAllLanes, span_of_slot_, ring.slot(oldest_));
      barrier_wait(shared_address(&storage.activations_read[ring.slot(oldest_)]), ring.parity(oldest_));
    }
    free_bytes_ -= span;
    if (lane_index() == ring.slot(ring.turn)) span_of_slot_ = span;
    return offset;
  }

 private:
  u32 free_bytes_ = kActivationRingBytes;
  u32 oldest_ = 0;
  u32 span_of_slot_ = 0;  // lane s holds slot s's
};

// Both CTAs need the same tokens. They take turns to fetch a whole slab and multicast it.
__device__ __forceinline__ void load_activations(const Problem& problem, Storage& storage) {
  ActivationRing ring;
  RingSpace space;
  for (u32 turn = 0;; ++turn) {
    const Tile tile = storage.queue.await_tile(turn);
    const TensorMap* tall_map = problem.maps() + uniform(tile.activation_map);
    const TensorMap* short_map = tall_map + 1;
    if (tile.first_slab < tile.end_slab && elect_one()) {
      if (problem.table) acquire_tensor_map(tall_map), acquire_tensor_map(short_map);
      prefetch_tensor_map(tall_map), prefetch_tensor_map(short_map);
    }
    if (turn == 0) wait_for_previous_kernel();
    if (tile.tokens == 0) return;
    storage.queue.finish(turn);

    const u32 width = uniform(instruction_width(tile.tokens));
    const u32 end_slab = uniform(tile.end_slab), rows_per_slab = uniform(tile.rows_per_slab);
    const u32 first_token = uniform(tile.activation_row), matrix = uniform(tile.activation_matrix);
    const u32 stage_slabs = ring.stage_slabs(width), slab_bytes = width * kTokenBytes;
    for (u32 slab = uniform(tile.first_slab); slab < end_slab; slab += stage_slabs, ++ring.turn) {
      const u32 slabs = min(stage_slabs, end_slab - slab);
      const u32 offset = space.acquire(storage, ring, stage_slabs * slab_bytes);
      const u32 loaded = shared_address(&storage.activations_loaded[ring.slot(ring.turn)]);
      const u32 own_slab = (slab ^ cluster_rank()) % 2;
      if (elect_one()) {
        barrier_arrive_expecting(loaded, slabs * slab_bytes);
        if (own_slab < slabs) {
          const u32 buffer = shared_address(storage.activations) + offset + own_slab * slab_bytes;
          const u32 k = rows_per_slab ? 0 : (slab + own_slab) * kSlabK;
          const u32 row = first_token + (slab + own_slab) * rows_per_slab;
          u32 token = 0;
#pragma unroll 1
          for (; token + kTallBoxTokens <= width; token += kTallBoxTokens)
            multicast_box(buffer + token * kTokenBytes, tall_map, k, row + token, matrix, loaded, 0b11);
#pragma unroll 1
          for (; token < width; token += kShortBoxTokens)
            multicast_box(buffer + token * kTokenBytes, short_map, k, row + token, matrix, loaded, 0b11);
        }
      }
    }
  }
}
