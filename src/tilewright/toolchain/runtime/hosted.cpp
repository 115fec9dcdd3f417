// The platform where there is a C library: on the host, and with a board's own compiler.
#include <stdio.h>

#if defined(_WIN32)
#include <fcntl.h>
#include <io.h>
#endif

#include "platform.h"

namespace tw_platform {

size_t read(void* data, size_t bytes) { return fread(data, 1, bytes, stdin); }

size_t write(Stream stream, const void* data, size_t bytes) {
  return fwrite(data, 1, bytes, stream == output ? stdout : stderr);
}

uint32_t counter() { return 0; }

}  // namespace tw_platform

int main() {
#if defined(_WIN32)
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  return tw_platform::run();
}
