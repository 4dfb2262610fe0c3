// Kernels that Paddle's CPU lacks. Each is a plain float32 function in own/, with the signature of Paddle's kernel:
//
//   void RmsNormKernel(const Context&, const DenseTensor& x, ..., DenseTensor* y, DenseTensor* invvar) { ... }
//   SIM_KERNEL(rms_norm, RmsNormKernel, kFloats, "invvar");
//
// The last two are the dtypes that select it, and the outputs that stay float32 in half precision, if any. The build
// reads the names of the arguments from the function.
#pragma once

#include <cmath>
#include <map>

#include "paddle/phi/core/kernel_registry.h"
#include "tensors.h"

namespace sim {

using Context = phi::CPUContext;
using OptionalTensor = paddle::optional<DenseTensor>;

constexpr char kFloats[] = "float32 float16 bfloat16", kHalves[] = "float16 bfloat16";

// An input's elements; null if it is absent or empty. Half precision has been widened, and strides removed.
template <typename T = float>
const T* Read(const DenseTensor& input) {
  return HasData(&input) ? input.data<T>() : nullptr;
}

template <typename T = float>
const T* Read(const OptionalTensor& input) {
  return input ? Read<T>(*input) : nullptr;
}

// An output's elements, in the shape that Paddle has inferred; null if it is not wanted. They are zeros, unless the
// output is also an input.
template <typename T = float>
T* Write(DenseTensor* output) {
  if (!output) return nullptr;
  const bool is_input = HasData(output);
  T* elements = Host().Alloc<T>(output);
  if (!is_input && output->numel() > 0) memset(elements, 0, output->numel() * sizeof(T));
  return elements;
}

inline DataType launched_dtype;  // of the kernel that is running

// The value after it has passed through memory of the kernel's dtype.
inline float Stored(float value) { return IsHalf(launched_dtype) ? Round(value, FormatOf(launched_dtype)) : value; }

// The sum of term(0) to term(count - 1), as a binary tree over short runs.
template <typename Term>
float Total(int64_t count, const Term& term, int64_t first = 0) {
  if (count > 64) return Total(count / 2, term, first) + Total(count - count / 2, term, first + count / 2);
  float total = 0;
  for (int64_t i = first; i < first + count; ++i) total += term(i);
  return total;
}

// Hands out a call's arguments in order. Paddle's own adapter does the same, but takes far longer to compile.
class ArgumentQueue {
 public:
  explicit ArgumentQueue(phi::KernelContext* context) : context_(context) {}

  template <typename T>
  T Next() {
    if constexpr (std::is_same_v<T, DenseTensor*>) return context_->MutableOutputAt<DenseTensor>(Output().first);
    else if constexpr (std::is_same_v<T, std::vector<DenseTensor*>>) {
      const auto [start, end] = Output();
      return context_->MutableOutputBetween<DenseTensor>(start, end);
    } else if constexpr (std::is_same_v<T, DenseTensor>) return *Input()[0];
    else if constexpr (std::is_same_v<T, OptionalTensor>) {
      const auto list = Input();
      return list.empty() || !list[0] ? T() : T(*list[0]);
    } else if constexpr (std::is_same_v<T, Tensors>) return Input();
    else if constexpr (std::is_same_v<T, paddle::optional<Tensors>>) {
      const auto list = Input();
      return list.empty() || !list[0] ? T() : T(list);
    } else return paddle::get<T>(context_->AttrAt(attributes_++));
  }

 private:
  using Tensors = std::vector<const DenseTensor*>;

  Tensors Input() {
    const auto [start, end] = context_->InputRangeAt(inputs_++);
    return context_->InputsBetween<DenseTensor>(start, end);
  }
  std::pair<int, int> Output() { return context_->OutputRangeAt(outputs_++); }

  phi::KernelContext* context_;
  size_t inputs_ = 0, attributes_ = 0, outputs_ = 0;
};

struct OwnKernel {
  std::string dtypes, wide_outputs;
  std::vector<std::type_index> signature;
  void (*function)();
  void (*invoke)(void (*function)(), ArgumentQueue arguments);
};

inline std::map<std::string, OwnKernel> own_kernels;

template <typename... Arguments>
bool AddOwnKernel(const char* name, void (*function)(const Context&, Arguments...), const char* dtypes,
                  const char* wide_outputs = "") {
  using Function = decltype(function);
  struct InOrder {  // only within braces are arguments evaluated from left to right
    InOrder(Function function, Arguments... arguments) { function(Host(), arguments...); }
  };
  const auto invoke = [](void (*function)(), ArgumentQueue queue) {
    InOrder{reinterpret_cast<Function>(function), queue.Next<std::decay_t<Arguments>>()...};
  };
  own_kernels[name] = {dtypes, wide_outputs, {typeid(Arguments)...}, reinterpret_cast<void (*)()>(function), invoke};
  return true;
}

#define SIM_KERNEL(name, ...) const bool has_##name = AddOwnKernel(#name, __VA_ARGS__)

}  // namespace sim
