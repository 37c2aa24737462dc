// A GPU made of host memory, on which torch's real CUDA caching allocator runs. Preload it.
// It has memory, streams and copies, all synchronous, and no kernels. HOST_DEVICE_BYTES is its size.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {
struct Device {
  std::mutex lock;
  size_t size = strtoull(getenv("HOST_DEVICE_BYTES") ?: "1073741824", nullptr, 10), taken = 0;
  std::map<void*, size_t> blocks;

  bool take(size_t bytes) {
    std::scoped_lock held(lock);
    const bool fits = taken <= size && bytes <= size - taken;
    taken += fits ? bytes : 0;
    return fits;
  }
  void give(size_t bytes) {
    std::scoped_lock held(lock);
    taken -= bytes;
  }
};

Device& device() {
  static auto* only = new Device;  // torch still frees memory after static destructors have run
  return *only;
}

// Pages cost nothing until they are written, so the device may be larger than the host.
void* pages(void* address, size_t bytes, bool usable) {
  void* start = mmap(address, bytes, usable ? PROT_READ | PROT_WRITE : PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
  if (start == MAP_FAILED) abort();  // the host's limit must not pass for the device's
  return start;
}

thread_local cudaError_t pending = cudaSuccess;
std::atomic<uintptr_t> handles{1 << 8};
template <class Handle> Handle new_handle() { return reinterpret_cast<Handle>(handles += 16); }
CUresult missing() { return CUDA_ERROR_NOT_SUPPORTED; }
}  // namespace

// A call that succeeds, after these statements.
#define RUNTIME(name, parameters, ...) \
  extern "C" cudaError_t name parameters { __VA_ARGS__; return cudaSuccess; }
#define DRIVER(name, parameters, ...) \
  extern "C" CUresult name parameters { __VA_ARGS__; return CUDA_SUCCESS; }

extern "C" void host_device_resize(size_t bytes) { device().size = bytes; }

RUNTIME(cudaGetDeviceCount, (int* count), *count = 1)
RUNTIME(cudaGetDevice, (int* index), *index = 0)
RUNTIME(cudaSetDevice, (int index), if (index) return pending = cudaErrorInvalidDevice)
RUNTIME(cudaDriverGetVersion, (int* version), *version = CUDART_VERSION)
RUNTIME(cudaPeekAtLastError, (), if (pending) return pending)
RUNTIME(cudaGetLastError, (), if (auto error = pending) return pending = cudaSuccess, error)
RUNTIME(cudaGetDeviceProperties, (cudaDeviceProp* of, int), {
  memset(of, 0, sizeof *of);
  strcpy(of->name, "host memory");
  of->totalGlobalMem = device().size, of->major = 8, of->warpSize = 32, of->multiProcessorCount = 1;
  of->maxThreadsPerBlock = of->maxThreadsPerMultiProcessor = 1024;  // torch divides by these
  for (int axis : {0, 1, 2}) of->maxThreadsDim[axis] = of->maxGridSize[axis] = 1024;
})
DRIVER(cuDeviceGet, (CUdevice* handle, int index), *handle = index)
DRIVER(cuDeviceGetAttribute, (int* value, CUdevice_attribute, CUdevice), *value = 0)
DRIVER(cuDevicePrimaryCtxGetState, (CUdevice, unsigned* flags, int* is_active), *flags = 0, *is_active = 1)
RUNTIME(cudaGetDriverEntryPointByVersion,
        (const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* found), {
  *function = dlsym(RTLD_DEFAULT, name) ?: reinterpret_cast<void*>(missing);  // torch insists on them all
  if (found) *found = cudaDriverEntryPointSuccess;
})

RUNTIME(cudaMemGetInfo, (size_t* free, size_t* total), *total = device().size, *free = *total - std::min(*total, device().taken))
RUNTIME(cudaMalloc, (void** start, size_t bytes), {
  if (!device().take(bytes)) return pending = cudaErrorMemoryAllocation;
  std::scoped_lock held(device().lock);
  *start = bytes ? pages(nullptr, bytes, true) : nullptr;
  device().blocks[*start] = bytes;
})
RUNTIME(cudaFree, (void* start), if (start) {
  std::scoped_lock held(device().lock);
  const size_t bytes = device().blocks.extract(start).mapped();
  munmap(start, bytes);
  device().taken -= bytes;
})
RUNTIME(cudaHostAlloc, (void** start, size_t bytes, unsigned), *start = malloc(bytes))
RUNTIME(cudaFreeHost, (void* start), free(start))
RUNTIME(cudaPointerGetAttributes, (cudaPointerAttributes* of, const void*), memset(of, 0, sizeof *of))
RUNTIME(cudaMemcpy, (void* to, const void* from, size_t bytes, cudaMemcpyKind), memmove(to, from, bytes))
RUNTIME(cudaMemcpyAsync, (void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t), memmove(to, from, bytes))
RUNTIME(cudaMemsetAsync, (void* to, int value, size_t bytes, cudaStream_t), memset(to, value, bytes))

// Expandable segments. A page's handle is its size, and its contents go when it is unmapped.
DRIVER(cuMemAddressReserve, (CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr, unsigned long long), *start = CUdeviceptr(pages(nullptr, bytes, false)))
DRIVER(cuMemAddressFree, (CUdeviceptr start, size_t bytes), munmap((void*)start, bytes))
DRIVER(cuMemCreate, (CUmemGenericAllocationHandle* page, size_t bytes, const CUmemAllocationProp*, unsigned long long), if (!device().take(*page = bytes)) return CUDA_ERROR_OUT_OF_MEMORY)
DRIVER(cuMemRelease, (CUmemGenericAllocationHandle page), device().give(page))
DRIVER(cuMemMap, (CUdeviceptr start, size_t bytes, size_t, CUmemGenericAllocationHandle, unsigned long long), pages((void*)start, bytes, true))
DRIVER(cuMemUnmap, (CUdeviceptr start, size_t bytes), pages((void*)start, bytes, false))
DRIVER(cuMemSetAccess, (CUdeviceptr, size_t, const CUmemAccessDesc*, size_t))

RUNTIME(cudaDeviceSynchronize, ())
RUNTIME(cudaDeviceGetStreamPriorityRange, (int* lowest, int* highest), *lowest = 0, *highest = -1)
RUNTIME(cudaStreamCreateWithPriority, (cudaStream_t* stream, unsigned, int), *stream = new_handle<cudaStream_t>())
RUNTIME(cudaStreamQuery, (cudaStream_t))
RUNTIME(cudaStreamSynchronize, (cudaStream_t))
RUNTIME(cudaStreamWaitEvent, (cudaStream_t, cudaEvent_t, unsigned))
RUNTIME(cudaStreamIsCapturing, (cudaStream_t, cudaStreamCaptureStatus* status), *status = cudaStreamCaptureStatusNone)
RUNTIME(cudaStreamGetCaptureInfo,
        (cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*),
        *status = cudaStreamCaptureStatusNone)
RUNTIME(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode*))
RUNTIME(cudaEventCreateWithFlags, (cudaEvent_t* event, unsigned), *event = new_handle<cudaEvent_t>())
RUNTIME(cudaEventRecord, (cudaEvent_t, cudaStream_t))
RUNTIME(cudaEventRecordWithFlags, (cudaEvent_t, cudaStream_t, unsigned))
RUNTIME(cudaEventQuery, (cudaEvent_t))
RUNTIME(cudaEventSynchronize, (cudaEvent_t))
RUNTIME(cudaEventDestroy, (cudaEvent_t))

// A kernel must fail aloud. `<<<...>>>` starts with the first of these, and skips the launch if it fails.
extern "C" unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t) { return pending = cudaErrorNotSupported; }
RUNTIME(cudaLaunchKernel, (const void*, dim3, dim3, void**, size_t, cudaStream_t), return pending = cudaErrorNotSupported)
RUNTIME(cudaLaunchKernelExC, (const cudaLaunchConfig_t*, const void*, void**), return pending = cudaErrorNotSupported)
