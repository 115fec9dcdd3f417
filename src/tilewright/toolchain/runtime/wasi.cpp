// The platform of a WebAssembly command without a C library: four functions of WASI.
#include "platform.h"

#define TW_WASI(name) extern "C" __attribute__((import_module("wasi_snapshot_preview1"), import_name(#name)))

struct WasiPiece {
  const void* data;
  size_t bytes;
};

TW_WASI(fd_read) int wasi_read(int stream, const WasiPiece* pieces, size_t count, size_t* done);
TW_WASI(fd_write) int wasi_write(int stream, const WasiPiece* pieces, size_t count, size_t* done);
TW_WASI(clock_time_get) int wasi_clock(int clock, uint64_t precision, uint64_t* nanoseconds);
TW_WASI(proc_exit) void wasi_exit(int status);

namespace tw_platform {

size_t read(void* data, size_t bytes) {
  const WasiPiece piece{data, bytes};
  size_t done;
  return wasi_read(input, &piece, 1, &done) ? 0 : done;
}

size_t write(Stream stream, const void* data, size_t bytes) {
  const WasiPiece piece{data, bytes};
  size_t done;
  return wasi_write(stream, &piece, 1, &done) ? 0 : done;
}

uint32_t counter() {
  constexpr int monotonic = 1;
  uint64_t nanoseconds = 0;
  wasi_clock(monotonic, 1, &nanoseconds);
  return static_cast<uint32_t>(nanoseconds / 10);
}

}  // namespace tw_platform

// It returns on success, so that a host can call it again. WASI takes only statuses below 126.
extern "C" __attribute__((export_name("_start"))) void _start() {
  if (tw_platform::run()) wasi_exit(1);
}
