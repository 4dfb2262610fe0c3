// The device's kernels, and one call of one.
#pragma once

#include <deque>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "text.h"

namespace sim {

using phi::DataType;
using phi::DenseTensor;

inline bool IsHalf(DataType dtype) { return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16; }
inline bool IsReal(DataType dtype) { return IsHalf(dtype) || dtype == DataType::FLOAT32 || dtype == DataType::FLOAT64; }
inline DataType Widened(DataType dtype) { return IsHalf(dtype) ? DataType::FLOAT32 : dtype; }

// In place of a list of wide outputs: each has the dtype that Paddle has inferred for it.
constexpr char kAsInferred[] = "*";

struct Kernel {
  std::string name;    // as registered
  std::string op;      // the same without `_raw` and the like; faults go by this
  std::string family;  // from kernels.toml
  DataType dtype;
  Names inputs, attributes, outputs;  // an argument whose name is not known is called by its position
  phi::Kernel host;                   // the CPU kernel, or sim's own, that does the work
  std::string wide_outputs;           // those that an own kernel keeps in float32

  bool IsTransfer() const { return op == "memcpy_d2h" || op == "memcpy_h2d"; }
  bool Draws() const {
    const auto is_of_dropout = [](const std::string& name) { return name.find("dropout") != std::string::npos; };
    return family == "random" || is_of_dropout(op) || std::any_of(attributes.begin(), attributes.end(), is_of_dropout);
  }
  bool IsGradient() const { return op.size() > 5 && op.compare(op.size() - 5, 5, "_grad") == 0; }
};

// An input or output is a list of tensors, most often of one. An absent one is a null pointer.
struct Call {
  const Kernel& kernel;
  const phi::DeviceContext& device;
  std::vector<std::vector<const DenseTensor*>> inputs;
  std::vector<phi::Attribute> attributes;
  std::vector<std::vector<DenseTensor*>> outputs;
};

std::deque<Kernel>& Kernels();
void RegisterKernels(const std::string& device_type, const Names& without);
std::string DtypeName(DataType dtype);

// Whether the arguments of `host` are all of types that a Call can hold.
bool CanRead(const phi::Kernel& host);
void LaunchFromGraph(const Kernel& kernel, phi::KernelContext* context);
void Launch(const Call& call);

}  // namespace sim
