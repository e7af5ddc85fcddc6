// Warpgroup MMA on sm_90a: 64 rows from registers times 8 to 256 rows from shared memory.
// Macros: BFLOAT16, the type of both operands.
#pragma once
#include "integers.cuh"

constexpr u32 kWidthStep = 8, kWidestForTwoSlabs = 128;

// The low word of a shared-memory descriptor. Adding 2 moves it on by 16 k. The high word is constant:
// rows of 128 bytes in TMA's 128-byte swizzle (bit 62), with 1024 bytes to every eight rows (bits 32 to 45).
__device__ __forceinline__ u32 descriptor_start(u32 address) { return (address & 0x3FFFF) >> 4; }

// A thread's sums. They are PTX registers that the C++ compiler never sees: tracking 128 values through
// a branch for each width takes it several seconds. A kernel calls `declare` first of all.
struct Sums {
  static constexpr u32 kCount = 128;  // at the greatest width

  static __device__ __forceinline__ void declare() { asm volatile(".reg .f32 sum<%0>;" ::"n"(kCount)); }

  template <u32 kFirst, u32 kLength>
  static __device__ __forceinline__ void read(float* values) {
    if constexpr (kLength == 1) {
      asm volatile("mov.f32 %0, sum%1;" : "=f"(*values) : "n"(kFirst));
    } else {
      read<kFirst, kLength / 2>(values);
      read<kFirst + kLength / 2, kLength - kLength / 2>(values + kLength / 2);
    }
  }

  template <u32 kFirst, u32 kLength>
  static __device__ __forceinline__ void write(const float* values) {
    if constexpr (kLength == 1) {
      asm volatile("mov.f32 sum%1, %0;" ::"f"(*values), "n"(kFirst));
    } else {
      write<kFirst, kLength / 2>(values);
      write<kFirst + kLength / 2, kLength - kLength / 2>(values + kLength / 2);
    }
  }
};

#define SUMS_8 "sum0, sum1, sum2, sum3"
#define SUMS_16 SUMS_8 ", sum4, sum5, sum6, sum7"
#define SUMS_24 SUMS_16 ", sum8, sum9, sum10, sum11"
#define SUMS_32 SUMS_24 ", sum12, sum13, sum14, sum15"
#define SUMS_40 SUMS_32 ", sum16, sum17, sum18, sum19"
#define SUMS_48 SUMS_40 ", sum20, sum21, sum22, sum23"
#define SUMS_56 SUMS_48 ", sum24, sum25, sum26, sum27"
#define SUMS_64 SUMS_56 ", sum28, sum29, sum30, sum31"
#define SUMS_72 SUMS_64 ", sum32, sum33, sum34, sum35"
#define SUMS_80 SUMS_72 ", sum36, sum37, sum38, sum39"
#define SUMS_88 SUMS_80 ", sum40, sum41, sum42, sum43"
#define SUMS_96 SUMS_88 ", sum44, sum45, sum46, sum47"
#define SUMS_104 SUMS_96 ", sum48, sum49, sum50, sum51"
#define SUMS_112 SUMS_104 ", sum52, sum53, sum54, sum55"
#define SUMS_120 SUMS_112 ", sum56, sum57, sum58, sum59"
#define SUMS_128 SUMS_120 ", sum60, sum61, sum62, sum63"
#define SUMS_136 SUMS_128 ", sum64, sum65, sum66, sum67"
#define SUMS_144 SUMS_136 ", sum68, sum69, sum70, sum71"
#define SUMS_152 SUMS_144 ", sum72, sum73, sum74, sum75"
#define SUMS_160 SUMS_152 ", sum76, sum77, sum78, sum79"
#define SUMS_168 SUMS_160 ", sum80, sum81, sum82, sum83"
#define SUMS_176 SUMS_168 ", sum84, sum85, sum86, sum87"
#define SUMS_184 SUMS_176 ", sum88, sum89, sum90, sum91"
#define SUMS_192 SUMS_184 ", sum92, sum93, sum94, sum95"
#define SUMS_200 SUMS_192 ", sum96, sum97, sum98, sum99"
#define SUMS_208 SUMS_200 ", sum100, sum101, sum102, sum103"
#define SUMS_216 SUMS_208 ", sum104, sum105, sum106, sum107"
#define SUMS_224 SUMS_216 ", sum108, sum109, sum110, sum111"
#define SUMS_232 SUMS_224 ", sum112, sum113, sum114, sum115"
#define SUMS_240 SUMS_232 ", sum116, sum117, sum118, sum119"
#define SUMS_248 SUMS_240 ", sum120, sum121, sum122, sum123"
#define SUMS_256 SUMS_248 ", sum124, sum125, sum126, sum127"

#define NARROW_WIDTHS(DO) \
  DO(16) DO(24) DO(32) DO(40) DO(48) DO(56) DO(64) DO(72) DO(80) DO(88) DO(96) DO(104) DO(112) DO(120) DO(128)
#define WIDE_WIDTHS(DO)                                                                                   \
  DO(136) DO(144) DO(152) DO(160) DO(168) DO(176) DO(184) DO(192) DO(200) DO(208) DO(216) DO(224) DO(232) \
  DO(240) DO(248) DO(256)

#if BFLOAT16
#define WGMMA_TYPES "f32.bf16.bf16"
#else
#define WGMMA_TYPES "f32.f16.f16"
#endif

// Operands: 0 is the width's index, 1 and 2 the barriers, 3 whether to add, 4 and 5 the slabs' descriptors.
#define STEP(WIDTH, SLAB, OFFSET, A, ADDS)                                                    \
  "add.u32 start, " SLAB ", " #OFFSET "; mov.b64 b, {start, 0x40000040};\n"                   \
  "wgmma.mma_async.sync.aligned.m64n" #WIDTH "k16." WGMMA_TYPES " {" SUMS_##WIDTH "}, {" A "}, b, " ADDS \
  ", 1, 1, 0;\n"
#define FIRST_SLAB(WIDTH)                                                                               \
  STEP(WIDTH, "%4", 0, "%6, %7, %8, %9", "adds") STEP(WIDTH, "%4", 2, "%10, %11, %12, %13", "always") \
  STEP(WIDTH, "%4", 4, "%14, %15, %16, %17", "always") STEP(WIDTH, "%4", 6, "%18, %19, %20, %21", "always")
#define SECOND_SLAB(WIDTH)                                                                                  \
  STEP(WIDTH, "%5", 0, "%22, %23, %24, %25", "always") STEP(WIDTH, "%5", 2, "%26, %27, %28, %29", "always") \
  STEP(WIDTH, "%5", 4, "%30, %31, %32, %33", "always") STEP(WIDTH, "%5", 6, "%34, %35, %36, %37", "always")
#if NO_ORDER
#define BRANCH(WIDTH, STEPS)                                                \
  "WIDTH_" #WIDTH ":\n wgmma.fence.sync.aligned;\n" STEPS \
  "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; bra.uni DONE;\n"
#else
#define BRANCH(WIDTH, STEPS)                                                \
  "WIDTH_" #WIDTH ":\nbar.sync %1, 256; wgmma.fence.sync.aligned;\n" STEPS \
  "wgmma.commit_group.sync.aligned; bar.arrive %2, 256; wgmma.wait_group.sync.aligned 0; bra.uni DONE;\n"
#endif
#define ONE_SLAB_BRANCH(WIDTH) BRANCH(WIDTH, FIRST_SLAB(WIDTH))
#define TWO_SLAB_BRANCH(WIDTH) BRANCH(WIDTH, FIRST_SLAB(WIDTH) SECOND_SLAB(WIDTH))
#define TARGET(WIDTH) ", WIDTH_" #WIDTH
#define JUMP(TARGETS, BRANCHES)                                                                             \
  "{ .reg .pred adds, always; .reg .b32 start; .reg .b64 b; setp.ne.b32 adds, %3, 0; setp.eq.b32 always, 0, 0;\n" \
  "WIDTHS: .branchtargets WIDTH_8" TARGETS ";\nbrx.idx.uni %0, WIDTHS;\n" BRANCHES "DONE: }"
#define REGISTERS(A) "r"(A.x), "r"(A.y), "r"(A.z), "r"(A.w)
#define SLAB_REGISTERS(A) REGISTERS(A[0]), REGISTERS(A[1]), REGISTERS(A[2]), REGISTERS(A[3])

// Multiplies one or two slabs of 64 k into the sums, and waits for the result.
//
// The width is part of the instruction, so this jumps to one of many copies. Nothing is in flight outside
// a copy, which is what lets ptxas give them all the same registers without serializing them.
// Two warpgroups take turns: each waits on `own_turn`, issues, and arrives on `other_turn`.
template <u32 kSlabs>
__device__ __forceinline__ void wgmma_turn(u32 width, const uint4 (&a)[kSlabs][4], u32 b, bool adds, u32 own_turn,
                                           u32 other_turn) {
  const u32 index = width / kWidthStep - 1, second_b = b + width * 128 / 16;
  if constexpr (kSlabs == 1)
    asm volatile(JUMP(NARROW_WIDTHS(TARGET) WIDE_WIDTHS(TARGET),
                      ONE_SLAB_BRANCH(8) NARROW_WIDTHS(ONE_SLAB_BRANCH) WIDE_WIDTHS(ONE_SLAB_BRANCH))
                 :
                 : "r"(index), "r"(own_turn), "r"(other_turn), "r"(u32(adds)), "r"(b), "r"(second_b), SLAB_REGISTERS(a[0])
                 : "memory");
  else
    asm volatile(JUMP(NARROW_WIDTHS(TARGET), TWO_SLAB_BRANCH(8) NARROW_WIDTHS(TWO_SLAB_BRANCH))
                 :
                 : "r"(index), "r"(own_turn), "r"(other_turn), "r"(u32(adds)), "r"(b), "r"(second_b),
                   SLAB_REGISTERS(a[0]), SLAB_REGISTERS(a[1])
                 : "memory");
}
