// Compiled by the host's compiler, NVRTC and hipRTC alike.
#include <cuda_fp16.h>

constexpr int kTile = 16, kTaps = 5;
__constant__ float taps[kTaps];

__device__ int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void add(const float* __restrict__ a, const float* __restrict__ b, float* sum, int n) {
  int i = thread_number();
  if (i < n) sum[i] = a[i] + b[i];
}

extern "C" __global__ void sum_blocks(const float* x, float* sums, int n) {
  extern __shared__ float partial[];
  partial[threadIdx.x] = thread_number() < n ? x[thread_number()] : 0;
  for (int stride = blockDim.x / 2; stride > 0; stride /= 2) {
    __syncthreads();
    if (threadIdx.x < stride) partial[threadIdx.x] += partial[threadIdx.x + stride];
  }
  if (threadIdx.x == 0) sums[blockIdx.x] = partial[0];
}

__global__ void __launch_bounds__(kTile * kTile)
multiply(const float* a, const float* b, float* product, int rows, int inner, int columns) {
  __shared__ float of_a[kTile][kTile];
  static __shared__ float of_b[kTile][kTile];
  int x = threadIdx.x, y = threadIdx.y;
  int column = blockIdx.x * kTile + x, row = blockIdx.y * kTile + y;
  float total = 0;
  for (int start = 0; start < inner; start += kTile) {
    of_a[y][x] = row < rows && start + x < inner ? a[row * inner + start + x] : 0;
    of_b[y][x] = column < columns && start + y < inner ? b[(start + y) * columns + column] : 0;
    __syncthreads();
    for (int k = 0; k < kTile; k++) total += of_a[y][k] * of_b[k][x];
    __syncthreads();
  }
  if (row < rows && column < columns) product[row * columns + column] = total;
}

__global__ void histogram(const uint8_t* bytes, int* counts, int64_t n) {
  __shared__ int own[256];
  for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) own[bin] = 0;
  __syncthreads();
  for (int64_t i = thread_number(); i < n; i += gridDim.x * blockDim.x) atomicAdd(own + bytes[i], 1);
  __syncthreads();
  for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) atomicAdd(counts + bin, own[bin]);
}

__global__ void filter(const float* x, float* out, int n) {
  int i = thread_number();
  if (i >= n) return;
  out[i] = 0;
  for (int k = 0; k < kTaps; k++) out[i] += taps[k] * x[i + k];
}

// Within each group of eight threads: a sum, a running sum, and the last value.
__global__ void shuffle(const int* x, int* sums, int* running, int* last) {
  int i = thread_number(), sum = x[i], so_far = x[i];
  for (int step = 1; step < 8; step *= 2) {
    sum += __shfl_xor_sync(~0u, sum, step, 8);
    int before = __shfl_up_sync(~0u, so_far, step, 8);
    if (i % 8 >= step) so_far += before;
  }
  __syncwarp();
  sums[i] = sum, running[i] = so_far, last[i] = __shfl_sync(~0u, x[i], 7, 8);
}

__global__ void sum_warps(const float* x, float* total, int n) {
  float value = thread_number() < n ? x[thread_number()] : 0;
  for (int step = warpSize / 2; step > 0; step /= 2) value += __shfl_down_sync(~0u, value, step);
  if (threadIdx.x % warpSize == 0) atomicAdd(total, value);
}

template <class T>
__global__ void scale(const T* x, T* out, float by, int n) {
  int i = thread_number();
  if (i < n) out[i] = T(float(x[i]) * by);
}

__global__ void square_halves(const half* x, __half* out) {
  __half value = x[threadIdx.x];
  out[threadIdx.x] = __hadd(value * value, __float2half(1));
}

__global__ void swap_pairs(float4* x) {
  float4 four = x[threadIdx.x];
  x[threadIdx.x] = make_float4(four.y, four.x, four.w, four.z);
}

__global__ void numbers(double* out, bool a, int8_t b, uint16_t c, long long d, float e, double f) {
  out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e, out[5] = f;
}

namespace outer {
__constant__ int first[2] = {1, 2}, second;
__global__ void read(int* out) { out[0] = first[0] + first[1] + second; }
}  // namespace outer

#if 0
__constant__ float left_out_constant;
__global__ void left_out(float* x) {}
#endif

#include <cfloat>
#include "cuda_runtime.h"
static __constant__ const float fixed[2] = {1, 2};

// Half of the first warp exchanges, and then the whole warp goes on together.
__global__ void rejoin(float* out) {
  extern volatile __shared__ float passed[];
  float value = max(-FLT_MAX, fixed[0] * threadIdx.x);
  if (threadIdx.x < 16) value += __shfl_xor_sync(0xFFFF, value, 1);
  passed[threadIdx.x] = value;
  __syncwarp();
  out[threadIdx.x] = passed[0] + __shfl_sync(~0u, value, 0);
}
