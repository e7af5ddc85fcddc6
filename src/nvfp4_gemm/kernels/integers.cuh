// Fixed-width integers and rounding. NVRTC has no <cstdint>.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

// Unsigned, because a signed division costs more and no count here is negative.
__device__ constexpr u32 ceil_div(u32 value, u32 divisor) { return (value + divisor - 1) / divisor; }
__device__ constexpr u32 round_up(u32 value, u32 step) { return ceil_div(value, step) * step; }
