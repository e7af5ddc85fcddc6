// Without launch bounds ptxas does not know the register count at entry, and drops the instruction.
extern "C" __global__ void kernel(float* values) {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  *values = 1.0f;
}
