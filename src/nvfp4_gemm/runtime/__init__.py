"""The device interface, its CUDA implementation and views of arrays in device memory."""
