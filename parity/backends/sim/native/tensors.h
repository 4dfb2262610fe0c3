// Moving elements between the device's tensors and their twins on the host, where half precision is held as float32.
#pragma once

#include <climits>
#include <mutex>

#include "kernels.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "rounding.h"

namespace sim {

// The context for CPU kernels. Its random generator is its own, so the device never disturbs the CPU's stream.
phi::CPUContext& Host();
extern bool clears_memory;  // whether what the host allocates is filled with zeros

// Every launch and every entry of the runtime holds it, since graph executors call from several threads.
std::recursive_mutex& DeviceMutex();

// Gives a tensor memory during a launch. The mutex is let go meanwhile: another thread, such as a DataLoader's, may
// hold Paddle's allocator and be waiting to enter the runtime.
void* AllocateUnlocked(const phi::DeviceContext& owner, DenseTensor* tensor, DataType dtype);

const Format& FormatOf(DataType dtype);

using Memory = std::shared_ptr<phi::Allocation>;

const Memory& MemoryOf(const DenseTensor& tensor);

// A contiguous, widened tensor of the same shape, over `memory`.
DenseTensor TwinOver(const Memory& memory, const DenseTensor& tensor);

// False for an output that was not written, and for an input of which a gradient kernel gets only the shape.
bool HasData(const DenseTensor* tensor);

template <typename T>
T* Elements(const DenseTensor& tensor) {
  return static_cast<T*>(const_cast<void*>(tensor.data()));
}

inline bool HasFloats(const DenseTensor* twin) { return HasData(twin) && twin->dtype() == DataType::FLOAT32; }

// The product of the dimensions from `first` up to `end`.
int64_t Extent(const DenseTensor& tensor, int first, int end = INT_MAX);

// A contiguous, widened copy on the host.
DenseTensor Load(const DenseTensor& tensor);

// Writes a twin's elements, already rounded, to memory that holds `dtype`.
void Store(const DenseTensor& twin, DataType dtype, void* memory);

// The same, into a view with any strides.
void StoreStrided(const DenseTensor& twin, DenseTensor* view);

}  // namespace sim
