// What Python calls to run a model for a GPU, on the device or on the emulator. Each function returns a status.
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
// Captures one run in a graph, replays that `count` times, and writes the milliseconds of each replay.
// A model that waits for the device cannot be captured, and is run directly.
int tw_time(const void* const* inputs, void* const* outputs, void* workspace, const void* weights, int count,
            float* milliseconds) {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  cudaEvent_t before = nullptr, after = nullptr;
  int status = TW_OK;
  const auto succeeds = [&](cudaError_t error) { return !(status = status ? status : status_of(error)); };
  if (succeeds(cudaStreamCreate(&stream)) && succeeds(cudaEventCreate(&before)) && succeeds(cudaEventCreate(&after)) &&
      !TW_MODEL_WAITS && succeeds(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal))) {
    status = TW_MODEL_RUN(inputs, outputs, workspace, weights, stream);
    if (succeeds(cudaStreamEndCapture(stream, &graph))) succeeds(cudaGraphInstantiate(&replay, graph, 0));
  }
  for (int run = 0; run < count && !status; ++run) {
    if (succeeds(cudaEventRecord(before, stream))) {
      status = replay ? status_of(cudaGraphLaunch(replay, stream))
                      : TW_MODEL_RUN(inputs, outputs, workspace, weights, stream);
    }
    if (succeeds(cudaEventRecord(after, stream)) && succeeds(cudaEventSynchronize(after))) {
      succeeds(cudaEventElapsedTime(&milliseconds[run], before, after));
    }
  }
  if (replay) cudaGraphExecDestroy(replay);
  if (graph) cudaGraphDestroy(graph);
  if (before) cudaEventDestroy(before);
  if (after) cudaEventDestroy(after);
  if (stream) cudaStreamDestroy(stream);
  return status;
}
#else
// The bytes that threads have read and written in global memory since the library was loaded.
uint64_t tw_global_bytes() { return tw::gpu::emulator.global_bytes; }
#endif

}  // extern "C"
