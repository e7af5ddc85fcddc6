"""The state of a simulated GPU: warps, memories, barriers, and what each warp knows to have happened."""
