#include "entries.h"

#include <utility>

namespace sim {
namespace {

template <size_t Index>
void Enter(double a, double b, double c, double d, double e, double f, double g, double h, ...) {
  NativeArguments arguments{{a, b, c, d, e, f, g, h}};
  va_start(arguments.rest, h);
  LaunchEager(Index, arguments);
  va_end(arguments.rest);
}

template <size_t... Index>
void* Lookup(size_t index, std::index_sequence<Index...>) {
  static constexpr decltype(&Enter<0>) entries[] = {&Enter<Index>...};
  return reinterpret_cast<void*>(entries[index]);
}

}  // namespace

void* EntryPoint(size_t index) { return Lookup(index, std::make_index_sequence<kEntries>()); }

}  // namespace sim
