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
