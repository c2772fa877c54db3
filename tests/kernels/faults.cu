// Kernels that go wrong for some arguments.

__global__ void visit_slowly(int* visits) {
  volatile float sum = 0;
  for (int i = 0; i < 200000; i++) sum = sum + 1;
  __syncthreads();
  atomicAdd(visits + (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x, 1);
}
