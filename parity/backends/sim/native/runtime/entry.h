// One call of an entry of the runtime, as device_ext.h names them, and the faults that act on it.
#pragma once

#include <cstdio>

#include "../faults.h"
#include "paddle/phi/backends/device_ext.h"

namespace sim {

struct Entry {
  const char* name;
  int card;
  size_t size = 0;        // in bytes for memory, and in elements for a collective
  std::string dtype, op;  // of a collective
  std::vector<Fault> faults;

  // Finds the faults that strike this call, and lets those act that end it.
  void Begin();
  const Fault* Has(const char* kind) const;
  size_t Handled(size_t count) const;  // how many of so many bytes or elements its faults let through
};

// The body may throw, which Paddle sees as a failed call. It may also return whether it succeeded.
template <typename Body>
C_Status Enter(Entry entry, Body body) {
  const std::lock_guard lock(DeviceMutex());
  try {
    entry.Begin();
    if constexpr (std::is_void_v<decltype(body(entry))>) return body(entry), C_SUCCESS;
    else return body(entry) ? C_SUCCESS : C_FAILED;
  } catch (const std::invalid_argument& error) {
    fprintf(stderr, "%s, in %s\n", error.what(), entry.name);
    return C_FAILED;
  }
}

// Each part of the runtime fills in its own entries.
void DescribeCards(C_DeviceInterface& api);
void DescribeStreams(C_DeviceInterface& api);
void DescribeMemory(C_DeviceInterface& api);
void DescribeCopies(C_DeviceInterface& api);
void DescribeCollectives(C_DeviceInterface& api);

int CurrentCard();
void RequireContext();  // of the calling thread
void RequireOnCard(const void* memory, size_t bytes, int card);

}  // namespace sim
