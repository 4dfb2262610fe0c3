// Moving elements between the device's tensors and their twins on the host, where half precision is held as float32.
#pragma once

#include "kernels.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "rounding.h"

namespace sim {

// The context for CPU kernels. Its random generator is its own, so the device never disturbs the CPU's stream.
phi::CPUContext& Host();

const Format& FormatOf(DataType dtype);

// False for an output that was not written, and for an input of which a gradient kernel gets only the shape.
bool HasData(const DenseTensor* tensor);

// A contiguous, widened copy on the host.
DenseTensor Load(const DenseTensor& tensor);

// Writes a twin's elements, already rounded, to memory that holds `dtype`.
void Store(const DenseTensor& twin, DataType dtype, void* memory);

// The same, into a view with any strides.
void StoreStrided(const DenseTensor& twin, DenseTensor* view);

}  // namespace sim
