// Stands in for CUDA's runtime in a library that nvcc builds. It runs no kernel. It refuses the calls that the runtime's
// manual forbids, and its clock advances by a millisecond for each launch, so a run's time is its number of launches.
#include <cuda_runtime.h>
#include <stdlib.h>
#include <string.h>

struct CUstream_st {};
struct CUgraph_st { int launches; };
struct CUgraphExec_st { int launches; };
struct CUevent_st { int time = -1; };

namespace {
namespace mock {

int clock, waited_until, handles, allowed_shared_bytes = 48 << 10;
cudaStream_t capturing;
CUgraph_st captured;

template <class T>
cudaError_t create(T** handle, T value = {}) { return *handle = new T(value), ++handles, cudaSuccess; }
template <class T>
cudaError_t destroy(T* handle) { return delete handle, --handles, cudaSuccess; }

inline cudaError_t allocate(void** memory, size_t bytes) {
  if (capturing) return cudaErrorStreamCaptureUnsupported;
  if (handles) return cudaErrorInvalidResourceHandle;  // An earlier timing has leaked one.
  *memory = bytes ? memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0, bytes) : nullptr;
  return cudaSuccess;
}

inline cudaError_t enqueue(cudaStream_t stream, int launches) {
  if (capturing && stream != capturing) return cudaErrorStreamCaptureImplicit;
  return (capturing ? captured.launches : clock) += launches, cudaSuccess;
}

inline cudaError_t launch(dim3 blocks, dim3 threads, int shared_bytes, cudaStream_t stream) {
  if (!blocks.x || !threads.x || threads.x > 1024) return cudaErrorInvalidConfiguration;
  return shared_bytes > allowed_shared_bytes ? cudaErrorInvalidValue : enqueue(stream, 1);
}

inline cudaError_t begin(cudaStream_t stream) {
  return !stream || capturing ? cudaErrorStreamCaptureUnsupported : (capturing = stream, captured = {}, cudaSuccess);
}

inline cudaError_t end(cudaStream_t stream, cudaGraph_t* graph) {
  return stream != capturing ? cudaErrorStreamCaptureUnmatched : (capturing = nullptr, create(graph, captured));
}

inline cudaError_t wait() { return capturing ? cudaErrorStreamCaptureUnsupported : (waited_until = clock, cudaSuccess); }

inline cudaError_t elapsed(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  if (first->time < 0 || second->time < 0) return cudaErrorInvalidResourceHandle;
  return second->time > waited_until ? cudaErrorNotReady : (*milliseconds = second->time - first->time, cudaSuccess);
}

}  // namespace mock
}  // namespace

#define cudaMalloc mock::allocate
#define cudaFree(memory) (free(memory), cudaSuccess)
#define cudaMemcpyAsync(to, from, bytes, kind, stream) (memcpy(to, from, bytes), mock::enqueue(stream, 0))
#define cudaMemsetAsync(to, value, bytes, stream) (memset(to, value, bytes), mock::enqueue(stream, 0))
#define cudaFuncSetAttribute(kernel, attribute, bytes) (mock::allowed_shared_bytes = bytes, cudaSuccess)
#define cudaLaunchKernel(kernel, blocks, threads, arguments, bytes, stream) \
  ((void)kernel, (void)arguments, mock::launch(blocks, threads, bytes, stream))
#define cudaStreamCreateWithFlags(stream, flags) mock::create(stream)
#define cudaStreamDestroy mock::destroy
#define cudaStreamSynchronize(stream) mock::wait()
#define cudaStreamBeginCapture(stream, mode) mock::begin(stream)
#define cudaStreamEndCapture mock::end
#define cudaGraphInstantiateWithFlags(replay, graph, flags) mock::create(replay, CUgraphExec_st{graph->launches})
#define cudaGraphLaunch(replay, stream) mock::enqueue(stream, replay->launches)
#define cudaGraphDestroy mock::destroy
#define cudaGraphExecDestroy mock::destroy
#define cudaEventCreate mock::create
#define cudaEventDestroy mock::destroy
#define cudaEventRecord(event, stream) (event->time = mock::clock, mock::enqueue(stream, 0))
#define cudaEventElapsedTime mock::elapsed
