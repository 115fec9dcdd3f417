// What Python calls to run a model for a GPU, on the device or on the emulator. Each function returns a status.
#if defined(__CUDACC__)
#include <vector>
#endif

#include TW_MODEL_SOURCE

using tw::gpu::status_of;

extern "C" {

int tw_allocate(void** memory, size_t bytes) { return status_of(cudaMalloc(memory, bytes)); }

int tw_free(void* memory) { return status_of(cudaFree(memory)); }

int tw_move(void* to, const void* from, size_t bytes, int is_upload) {
  const cudaMemcpyKind kind = is_upload ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
  const cudaError_t error = bytes ? cudaMemcpyAsync(to, from, bytes, kind, nullptr) : cudaSuccess;
  return status_of(error ? error : cudaStreamSynchronize(nullptr));
}

const char* tw_error_text(int status) { return cudaGetErrorString(cudaError_t(TW_CUDA_ERROR - status)); }

#if defined(__CUDACC__)
// Captures one run in a graph, replays that once and then `count` more times, and writes the milliseconds of those.
// All are enqueued before any is waited for, so the time that the host takes to start one is hidden.
// A model that waits for the device cannot be captured, and is run directly.
int tw_time(const void* const* inputs, void* const* outputs, void* workspace, const void* weights, int count,
            float* milliseconds) {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  std::vector<cudaEvent_t> ends(count + 1);
  int status = TW_OK;
  const auto succeeds = [&](cudaError_t error) { return !(status = status ? status : status_of(error)); };
  if (succeeds(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)) && !TW_MODEL_WAITS &&
      succeeds(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal))) {
    status = TW_MODEL_RUN(inputs, outputs, workspace, weights, stream);
    if (succeeds(cudaStreamEndCapture(stream, &graph))) succeeds(cudaGraphInstantiateWithFlags(&replay, graph, 0));
  }
  for (int run = 0; run <= count && !status; ++run) succeeds(cudaEventCreate(&ends[run]));
  for (int run = 0; run <= count && !status; ++run) {
    status = replay ? status_of(cudaGraphLaunch(replay, stream)) : TW_MODEL_RUN(inputs, outputs, workspace, weights, stream);
    succeeds(cudaEventRecord(ends[run], stream));
  }
  if (stream) succeeds(cudaStreamSynchronize(stream));
  for (int run = 0; run < count && !status; ++run) succeeds(cudaEventElapsedTime(&milliseconds[run], ends[run], ends[run + 1]));
  for (cudaEvent_t end : ends) {
    if (end) cudaEventDestroy(end);
  }
  if (replay) cudaGraphExecDestroy(replay);
  if (graph) cudaGraphDestroy(graph);
  if (stream) cudaStreamDestroy(stream);
  return status;
}
#else
// The bytes that threads have read and written in global memory since the library was loaded.
uint64_t tw_global_bytes() { return tw::gpu::emulator.global_bytes; }
#endif

}  // extern "C"
