// Eager mode calls a kernel through a bare function pointer, with the kernel's own C++ signature. Compiling an adapter
// for each signature would take minutes and tie sim to one Paddle version. Instead, every kernel gets one of many
// identical entry points, which reads its arguments as the platform's calling convention lays them out.
#pragma once

#include <cstdarg>
#include <cstddef>
#include <cstring>

namespace sim {

// On Linux, both x86-64 and AArch64 pass the first eight floating-point arguments in registers of their own, and every
// other argument in a word, just where a variadic function looks for it. A narrow value fills the low bytes.
struct NativeArguments {
  double registers[8];
  va_list rest;
  int used = 0;

  template <typename T>
  T Word() {
    return LowBytes<T>(va_arg(rest, size_t));
  }

  template <typename T>
  T Real() {
    return LowBytes<T>(used < 8 ? registers[used++] : va_arg(rest, double));
  }

  template <typename T, typename Slot>
  static T LowBytes(Slot slot) {
    T value;
    memcpy(&value, &slot, sizeof value);
    return value;
  }
};

constexpr size_t kEntries = 4864;

// A function that calls `LaunchEager(index, its arguments)`.
void* EntryPoint(size_t index);
void LaunchEager(size_t index, NativeArguments& arguments);

}  // namespace sim
