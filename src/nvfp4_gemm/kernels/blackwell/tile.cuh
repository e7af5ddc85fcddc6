// A tile, and the layout of its pipeline stages. A stage holds what one CTA needs for a k-block of 256.
#pragma once
#include "blackwell/barriers.cuh"
#include "blackwell/params.cuh"

constexpr u32 kCtaN = kAtomRows, kBlockN = kCtas * kCtaN;
constexpr u32 kRowBytes = kBlockK / 2;
constexpr u32 kBlockMStep = BLOCK_M_STEP;
constexpr u32 kSfBlockBytes = kKTilesPerBlock * kAtomBytes;  // one stage's part of an SF block
constexpr u32 kMaxTokenSfBlocks = 2;
constexpr u32 kHeadTokens = TOKEN_STEP;  // see Tile::is_split
static_assert(kBlockMStep / kCtas * kRowBytes % 1024 == 0 && kSfBlockBytes % 1024 == 0, "the swizzle repeats at 1 KiB");

// A group's tensor maps are stored in this order. A box's height is fixed in its map, so the tokens may have several.
enum MapIndex : u32 { kWeightMap, kWeightScaleMap, kTokenScaleMap, kFirstTokenMap };

struct Tile {
  static constexpr u32 kWeightScalesOffset = kCtaN * kRowBytes;
  static constexpr u32 kTokensOffset = kWeightScalesOffset + kSfBlockBytes;

  u32 group, expert, token_matrix;
  u32 first_n, n, k;                        // `n` and `k` are the whole group's
  u32 first_token, token_in_group, tokens;  // it starts on a multiple of 64 in its group
  u32 block_m;                              // the MMA's N, or the sum of a split tile's two
  bool rereads_weights;

  const TensorMap* maps;
  u32 first_sf_block;
  u32 box_tokens;                 // from one box of tokens to the next
  u32 token_map, rest_token_map;  // of the first box and any like it, and of a shorter one after them

  __device__ __forceinline__ u32 k_tiles() const { return ceil_div(k, kTileK); }
  __device__ __forceinline__ u32 k_blocks() const { return ceil_div(k, kBlockK); }

  __device__ __forceinline__ u32 token_in_sf_block() const { return token_in_group % kAtomRows; }
  __device__ __forceinline__ bool is_wide() const { return token_in_sf_block() + block_m > kAtomRows; }
  __device__ __forceinline__ u32 token_sf_blocks() const { return 1 + is_wide(); }

  // NVIDIA's code starts SFB in the middle of an atom only for N = 64 and 192. A tile that starts there and has 80 to
  // 176 tokens takes two MMAs: one for its head, the 64 tokens that end the atom, and one for its tail. Padding it, or
  // cutting the group elsewhere, would give some SMs more bytes to load.
  __device__ __forceinline__ bool is_split() const { return token_in_sf_block() && block_m != MID_ATOM_BLOCK_M; }

  // Returns the token in a row of this CTA's stage. Each CTA of a pair has half of each MMA's tokens.
  __device__ __forceinline__ u32 token_in_row(u32 row) const {
    const u32 head = is_split() ? kHeadTokens : block_m, head_rows = head / kCtas, rank = pair_rank();
    return first_token + row + (row < head_rows ? rank * head_rows : rank ? block_m / kCtas : head - head_rows);
  }

  // Calls `visit(row, map)` for each of this CTA's boxes of tokens.
  template <class Visit>
  __device__ __forceinline__ void for_each_token_box(Visit visit) const {
    visit(0, token_map);
    if (LISTED && kCtas == 1) return;  // The host has given such a tile one box.
#pragma unroll 1
    for (u32 token = box_tokens; token < block_m; token += box_tokens)
      visit(token / kCtas, token + box_tokens <= block_m ? token_map : rest_token_map);
  }

  // Each CTA of a pair needs the scales of all the tokens.
  __device__ __forceinline__ u32 token_scales_offset() const { return kTokensOffset + block_m / kCtas * kRowBytes; }
  __device__ __forceinline__ u32 copied_bytes() const {
    return token_scales_offset() + token_sf_blocks() * kSfBlockBytes;
  }

  // If k ends inside an atom, the last stage also holds that k-tile's atoms with their padding cleared:
  // the weights', then each token SF block's.
  __device__ __forceinline__ bool has_cleared_atoms(u32 k_block) const { return k % kTileK && k_block == k / kBlockK; }
  __device__ __forceinline__ u32 cleared_atoms_offset() const { return copied_bytes(); }

  __device__ __forceinline__ u32 stage_bytes(u32 k_block) const {
    return copied_bytes() + (has_cleared_atoms(k_block) ? round_up((1 + kMaxTokenSfBlocks) * kAtomBytes, 1024) : 0);
  }
};

constexpr u32 kSmallestStageBytes = Tile::kTokensOffset + kBlockMStep / kCtas * kRowBytes + kSfBlockBytes;
