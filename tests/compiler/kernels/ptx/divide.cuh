#pragma once

#include "ptx/constant.cuh"

__device__ inline float divide(float x, float y) { return (x + kConstant) / y; }
