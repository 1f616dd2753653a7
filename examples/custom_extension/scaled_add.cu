__global__ void kernel(const float* x, const float* y, float* out, float scale, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = scale * x[i] + y[i];
}

// Returns null, or CUDA's words for the error.
extern "C" const char* scaled_add(const float* x, const float* y, float* out, float scale, int count, int device) {
  cudaSetDevice(device);
  kernel<<<(count + 255) / 256, 256>>>(x, y, out, scale, count);
  cudaError_t error = cudaGetLastError();
  if (!error) error = cudaDeviceSynchronize();
  return error ? cudaGetErrorString(error) : nullptr;
}
