// Makes the thread that loads activations wait until they exist. Either the previous kernel writes them, which needs
// the PDL wait, or this kernel dequantizes them (dequant_phase.cuh).
//
// The math warps pause after they have stored the start of K, so that the first TMA loads do not queue behind the other
// stores. This thread resumes them, exactly once, by arriving at `rest_wanted`.
#pragma once
#include "hopper/dequant_phase.cuh"

class ActivationGate {
 public:
  __device__ __forceinline__ ActivationGate(const Problem& problem, Storage& storage)
      : problem_(problem), storage_(storage), pauses_dequant_(dequantizes_activations(problem)) {}

  __device__ __forceinline__ void move_to(const Tile& tile) {
    // A TMA box may run past a group's last token into the rows of the next k-tile, so the last k-tile of the start is
    // not counted. With fewer tokens than a box it runs further still, and none is counted.
    const u32 k_tiles = !NVFP4 ? 0 : min(problem_.dequant_start_k_tiles, tile.k / kTileK);
    start_k_tiles_ = opaque(k_tiles == 0 || problem_.record(tile.group).tokens < kBoxTokens ? 0 : k_tiles - 1);
    if (ready_k_tiles_ != kAllKTiles) ready_k_tiles_ = 0;
    if (tile.resumed_dequant) pauses_dequant_ = false;
  }

  // Waits until TMA may read the tile's k-tiles before `end_k_tile`.
  __device__ __forceinline__ void wait(u32 end_k_tile) {
    if (end_k_tile <= ready_k_tiles_) return;
    const bool start_suffices = end_k_tile <= start_k_tiles_;
    if (!start_suffices) resume_dequant();
    pdl_wait();
    if (dequantizes_activations(problem_)) DequantPhase(problem_, storage_).wait(start_suffices);
    resume_dequant();
    ready_k_tiles_ = start_suffices ? start_k_tiles_ : kAllKTiles;
  }

  // Called once the first loads can be issued, or when they need more than the start of K.
  __device__ __forceinline__ void resume_dequant() {
    if (NVFP4) mbarrier_arrive_if(pauses_dequant_, shared_address(&storage_.rest_wanted));
    pauses_dequant_ = false;
  }

  // The scheduling warp calls this before it waits for the stream-K partials of its first tile. The worker that
  // computes those may need activations that this cluster's paused math warps have yet to store.
  static __device__ __forceinline__ void resume_dequant_in_cluster(Storage& storage, Tile& tile) {
    if (!NVFP4) return;
    remote_mbarrier_arrive_if(lane_index() < kCtas, mapa(shared_address(&storage.rest_wanted), lane_index() % kCtas));
    tile.resumed_dequant = true;
  }

 private:
  const Problem& problem_;
  Storage& storage_;
  bool pauses_dequant_;
  u32 start_k_tiles_, ready_k_tiles_ = 0;
};
