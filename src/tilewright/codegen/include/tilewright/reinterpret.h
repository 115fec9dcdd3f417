// The bits of an array as another type.
#pragma once

#include <string.h>

namespace tw {

template <class From, class To>
inline void reinterpret(const From* input, To* output, int count) {
  static_assert(sizeof(From) == sizeof(To));
  memcpy(static_cast<void*>(output), input, sizeof(To) * static_cast<size_t>(count));
}

}  // namespace tw
