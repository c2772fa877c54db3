// Kernels that go wrong for some arguments.

__global__ void visit_slowly(int* visits) {
  volatile float sum = 0;
  for (int i = 0; i < 200000; i++) sum = sum + 1;
  __syncthreads();
  atomicAdd(visits + (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x, 1);
}

// The fault comes while other threads wait.
__global__ void count(int* total, int asserts_at, int traps_at) {
  int number = blockIdx.x * blockDim.x + threadIdx.x;
  __syncthreads();
  assert(number != asserts_at);
  if (number == traps_at) __trap();
  __syncthreads();
  atomicAdd(total, 1);
}

template <class T> __device__ T divided(T a, T b, bool remainder) { return remainder ? a % b : a / b; }
__global__ void divide(int* x, int by, bool remainder) { *x = divided(*x, by, remainder); }
__global__ void divide_long(int64_t* x, int64_t by, bool remainder) { *x = divided(*x, by, remainder); }
__global__ void divide_byte(uint8_t* x, unsigned by, bool remainder) { remainder ? *x %= by : *x /= by; }
__global__ void overflow(int* x, float* y) { *x += 1, *y /= 0; }

template <int count> __device__ __noinline__ int through_a_table(int value) {
  volatile int table[count];
  for (int i = 0; i < count; i++) table[i] = value;
  __syncthreads();
  return table[0] + table[count - 1];
}
__global__ void fill_512_kib(int* x) { x[threadIdx.x] = through_a_table<1 << 17>(threadIdx.x); }
__global__ void fill_1_mib(int* x) { *x = through_a_table<1 << 18>(1); }
__global__ void fill_32_mib(int* x) { *x = through_a_table<1 << 23>(1); }

__device__ int depth_of(int levels) {
  volatile int one = 1;
  return levels ? depth_of(levels - 1) + one : 0;
}
__global__ void recurse(int* x, int levels) {
  __syncthreads();
  x[threadIdx.x] = depth_of(threadIdx.x == 2 ? levels : 0);
  __syncthreads();
}

__global__ void reverse(int* x, int n) {
  __shared__ int tile[8];
  if (threadIdx.x >= n) return;
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[n - 1 - threadIdx.x];
}
