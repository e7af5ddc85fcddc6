// Makes the thread that loads activations wait until they exist. Either the previous kernel writes them, which needs
// the PDL wait, or this kernel converts them (conversion.cuh).
#pragma once
#include "hopper/conversion.cuh"

class ActivationGate {
 public:
  __device__ __forceinline__ ActivationGate(const Problem& problem, Storage& storage)
      : problem_(problem), storage_(storage) {}

  __device__ __forceinline__ void move_to(const Tile& tile) {
    // A TMA box may run past a group's last token into the rows of the next k-tile, so the last k-tile of the start is
    // not counted. With fewer tokens than the smallest box it runs further still, and none is counted.
    const u32 k_tiles = !NVFP4 ? 0 : min(problem_.dequant_start_k_tiles, tile.k / kTileK);
    start_k_tiles_ =
        opaque(k_tiles == 0 || problem_.record(tile.group).tokens < HopperPolicy::kMinBlockM ? 0 : k_tiles - 1);
    if (ready_k_tiles_ != kAllKTiles) ready_k_tiles_ = 0;
  }

  // Waits until TMA may read the tile's k-tiles before `end_k_tile`.
  __device__ __forceinline__ void wait(u32 end_k_tile) {
    if (end_k_tile <= ready_k_tiles_) return;
    const bool start_suffices = end_k_tile <= start_k_tiles_;
    pdl_wait();
    if (converts_activations(problem_)) Conversion(problem_, storage_).wait(start_suffices);
    ready_k_tiles_ = start_suffices ? start_k_tiles_ : kAllKTiles;
  }

 private:
  const Problem& problem_;
  Storage& storage_;
  u32 start_k_tiles_, ready_k_tiles_ = 0;
};
