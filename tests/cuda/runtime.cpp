// Stands in for the CUDA runtime and driver. It is preloaded under the real CUDA build of torch,
// whose allocators, streams and fork guard run above it unchanged.
//
// Device memory is host memory, and copies happen. Kernels are counted, and not run. A card gets a
// context at the first call that needs one, as NVIDIA documents for CUDA 12 and later.
//   STAND_IN_RUNTIME_COUNT  how many devices the runtime sees
//   STAND_IN_RUNTIME_ERROR  the code that counting them fails with
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int kMostCards = 16;
constexpr size_t kAlignment = 512;

struct State {
  std::recursive_mutex mutex;
  bool has_context[kMostCards] = {};
  std::map<std::string, int> calls;
  std::map<const char*, size_t> pinned;
  uintptr_t handles = 0;
  bool is_busy = false;  // no stream or event is ever seen to finish
};
using Lock = std::lock_guard<std::recursive_mutex>;

// Never destroyed: torch calls us while the process starts and ends.
State& state() {
  static auto* only = new State;
  return *only;
}

thread_local int current_card = 0;

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}

int card_count() { return setting("STAND_IN_RUNTIME_COUNT", 2); }

cudaError_t counted(const char* call) {
  Lock lock(state().mutex);
  state().calls[call]++;
  return cudaSuccess;
}

cudaError_t on_current_card(const char* call) {
  state().has_context[current_card] = true;
  return counted(call);
}

void* allocate(size_t size) {
  return std::aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment);
}

template <typename Handle>
Handle new_handle() {
  Lock lock(state().mutex);
  return reinterpret_cast<Handle>(state().handles += 16);
}

bool is_pinned(const void* pointer) {
  Lock lock(state().mutex);
  auto address = static_cast<const char*>(pointer);
  auto after = state().pinned.upper_bound(address);
  if (after == state().pinned.begin()) return false;
  auto& [start, size] = *std::prev(after);
  return address < start + size;
}

}  // namespace

extern "C" {

// For the tests

bool stand_in_has_context(int card) { return state().has_context[card]; }

void stand_in_stay_busy() { state().is_busy = true; }

int stand_in_calls(const char* name) {
  Lock lock(state().mutex);
  return state().calls[name];
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  auto error = static_cast<cudaError_t>(setting("STAND_IN_RUNTIME_ERROR", cudaSuccess));
  *count = error ? 0 : card_count();
  return error ? error : *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = setting("STAND_IN_DRIVER", 13000);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* card) {
  *card = current_card;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
  if (card >= card_count()) return cudaErrorInvalidDevice;
  current_card = card;
  return on_current_card(__func__);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int card) {
  *properties = {};
  std::strcpy(properties->name, "NVIDIA A100-SXM4-80GB");
  std::memset(properties->uuid.bytes, 0x11 * card, sizeof properties->uuid.bytes);
  properties->major = 8;
  properties->totalGlobalMem = 80ul << 30;
  properties->multiProcessorCount = 108;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxGridSize[axis] = 65535;
    properties->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return on_current_card("wait"); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = 70ul << 30;
  *total = 80ul << 30;
  return on_current_card(__func__);
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  *pointer = allocate(size);
  return on_current_card(__func__);
}

cudaError_t cudaFree(void* pointer) {
  std::free(pointer);
  return on_current_card(__func__);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  Lock lock(state().mutex);
  *pointer = allocate(size);
  state().pinned[static_cast<const char*>(*pointer)] = size;
  return on_current_card(__func__);
}

cudaError_t cudaFreeHost(void* pointer) {
  Lock lock(state().mutex);
  state().pinned.erase(static_cast<const char*>(pointer));
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return on_current_card(__func__);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t) {
  std::memmove(to, from, size);
  if (kind == cudaMemcpyHostToDevice) return on_current_card("upload");
  return on_current_card(kind == cudaMemcpyDeviceToHost ? "download" : "copy on a card");
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t) {
  std::memmove(to, from, size);
  return on_current_card("copy between cards");
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  std::memset(to, value, size);
  return on_current_card(__func__);
}

// Streams and events. Every copy has finished by the time that its call returns.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return on_current_card(__func__);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = new_handle<cudaStream_t>();
  return on_current_card(__func__);
}

cudaError_t cudaStreamQuery(cudaStream_t) {
  on_current_card(__func__);
  return state().is_busy ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return on_current_card("wait"); }

cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) {
  return on_current_card(__func__);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return on_current_card(__func__);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new_handle<cudaEvent_t>();
  return on_current_card(__func__);
}

cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return on_current_card(__func__); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t) { return state().is_busy ? cudaErrorNotReady : cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return counted("wait"); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

// Kernels. nvcc generates the calls that start with two underscores.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return on_current_card("kernel");
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 80;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 1;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return on_current_card("kernel");
}

// Enough of cuBLAS for a product of matrices to get past torch's own checks.
#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cublasCreate_v2) SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2) SUCCEEDS(cublasSdot_v2) SUCCEEDS(cublasSgemv_v2)
SUCCEEDS(cublasSgemm_v2) SUCCEEDS(cublasSgemmStridedBatched)

int __cudaLaunchKernel() { return on_current_card("kernel"); }

int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
int __cudaPushCallConfiguration() { return 0; }
int __cudaPopCallConfiguration() { return 0; }

// The driver's own calls, of which torch makes few

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = state().has_context[card];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  bool& has_context = state().has_context[current_card];
  *context = has_context ? reinterpret_cast<CUcontext>(&has_context) : nullptr;
  return CUDA_SUCCESS;
}

// Those that kernel source needs. cuda.h checks their prototypes, and gives them their true names.

struct Launch {
  uint64_t sizes[7], stream, card, arguments[4];
  char name[64];
  float constant[5];
} stand_in_launch;

static thread_local bool* driver_context = nullptr;
static thread_local std::vector<bool*> contexts_below;

void* stand_in_current_context() { return driver_context; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) {
  *context = reinterpret_cast<CUcontext>(&(state().has_context[card] = true));
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  driver_context = reinterpret_cast<bool*>(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts_below.push_back(driver_context);
  return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (contexts_below.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = reinterpret_cast<CUcontext>(driver_context);
  driver_context = contexts_below.back();
  contexts_below.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)image;
  if (!driver_context) return CUDA_ERROR_INVALID_CONTEXT;
  return std::memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 128;
  if (attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) *value = 1024;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule, const char* name) {
  *address = reinterpret_cast<CUdeviceptr>(stand_in_launch.constant);
  *size = sizeof stand_in_launch.constant;
  return std::strcmp(name, "taps") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size);
  stand_in_launch.stream = reinterpret_cast<uint64_t>(stream);
  return CUDA_SUCCESS;
}

// Records a launch of a kernel with four parameters.
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned x, unsigned y, unsigned z, unsigned shared_bytes, CUstream stream,
                        void** arguments, void**) {
  if (!driver_context) return CUDA_ERROR_INVALID_CONTEXT;
  stand_in_launch = {{grid_x, grid_y, grid_z, x, y, z, shared_bytes},
                     reinterpret_cast<uint64_t>(stream),
                     uint64_t(driver_context - state().has_context)};
  for (int n = 0; n < 4; n++) std::memcpy(stand_in_launch.arguments + n, arguments[n], 8);
  std::strncpy(stand_in_launch.name, reinterpret_cast<char*>(function), 63);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "named symbol not found";
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = reinterpret_cast<void*>(cuInit);  // any other call simply succeeds
  if (!std::strcmp(name, "cuCtxGetCurrent")) *function = reinterpret_cast<void*>(cuCtxGetCurrent);
  if (!std::strcmp(name, "cuDevicePrimaryCtxGetState")) {
    *function = reinterpret_cast<void*>(cuDevicePrimaryCtxGetState);
  }
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
