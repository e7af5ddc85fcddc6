// Carries tiles from the scheduling warp, in the cluster's first CTA, to every warp that works on them.
//
//   barrier       arrivals                          waited on by
//   announced[s]  the scheduler, and Tile's bytes   every reader in that CTA
//   described[s]  the scheduler, and the bytes      the readers that store results
//   finished[s]   every reader in that CTA          the one of them that returns slots
//   returned[s]   that one, from each CTA           the scheduler
//
// The destination travels apart from the tile, so that loading its factor does not delay the first copy.
#pragma once
#include "epilogue.cuh"
#include "ptx/barrier.cuh"
#include "ptx/warp.cuh"

template <class Tile, u32 kCtas>
struct TileQueue {
  static constexpr u32 kSlots = 4;
  static_assert(sizeof(Tile) % 16 == 0 && sizeof(Destination) % 16 == 0);

  alignas(16) Tile tiles[kSlots];
  alignas(16) Destination destinations[kSlots];
  u64 announced[kSlots], described[kSlots], finished[kSlots], returned[kSlots];

  static __device__ __forceinline__ u32 slot(u32 turn) { return turn % kSlots; }
  static __device__ __forceinline__ u32 parity(u32 turn) { return turn / kSlots % 2; }

  __device__ __forceinline__ void init_slot(u32 slot, u32 readers_per_cta) {
    barrier_init(shared_address(&announced[slot]), 1);
    barrier_init(shared_address(&described[slot]), 1);
    barrier_init(shared_address(&finished[slot]), readers_per_cta);
    barrier_init(shared_address(&returned[slot]), kCtas);
  }

  __device__ __forceinline__ void announce(u32 turn, const Tile& tile) {
    barrier_wait_cluster(shared_address(&returned[slot(turn)]), parity(turn) ^ 1);
    send(tile, tiles[slot(turn)], announced[slot(turn)]);
  }

  // Waits until both CTAs have returned the slots of all turns before this one.
  __device__ __forceinline__ void drain(u32 turn) {
    if (turn > 0) barrier_wait_cluster(shared_address(&returned[slot(turn - 1)]), parity(turn - 1));
  }

  __device__ __forceinline__ void describe(u32 turn, const Destination& destination) {
    send(destination, destinations[slot(turn)], described[slot(turn)]);
  }

  __device__ __forceinline__ const Tile& await_tile(u32 turn) {
    barrier_wait_cluster(shared_address(&announced[slot(turn)]), parity(turn));
    return tiles[slot(turn)];
  }

  __device__ __forceinline__ const Destination& await_destination(u32 turn) {
    barrier_wait_cluster(shared_address(&described[slot(turn)]), parity(turn));
    return destinations[slot(turn)];
  }

  // One thread says that its reader will not look at this turn's tile or destination again.
  __device__ __forceinline__ void finish(u32 turn) { barrier_arrive(shared_address(&finished[slot(turn)])); }

  // A release to the cluster waits for the thread's global stores, so it is left to one that has none.
  __device__ __forceinline__ void return_slot(u32 turn) {
    barrier_wait(shared_address(&finished[slot(turn)]), parity(turn));
    remote_barrier_release(in_cta(shared_address(&returned[slot(turn)]), 0));
  }

 private:
  template <class Message>
  static __device__ __forceinline__ void send(const Message& message, Message& local_slot, u64& local_barrier) {
    if (lane_index() < kCtas) {
      const u32 address = in_cta(shared_address(&local_slot), lane_index());
      const u32 barrier = in_cta(shared_address(&local_barrier), lane_index());
      uint4 words[sizeof(Message) / 16];
      memcpy(words, &message, sizeof(Message));
      remote_barrier_arrive_expecting(barrier, sizeof(Message));
#pragma unroll
      for (u32 i = 0; i < sizeof(Message) / 16; ++i) store_remote(address + 16 * i, words[i], barrier);
    }
    __syncwarp();
  }
};
