// Turns the two ways in which Paddle calls a kernel, eager and from a graph, into one Call.
#include "entries.h"
#include "kernels.h"

namespace sim {
namespace {

using Inputs = std::vector<const DenseTensor*>;
using Outputs = std::vector<DenseTensor*>;
using MixedInputs = std::vector<const phi::TensorBase*>;

template <typename T>
bool Is(const phi::TensorArgDef& tensor) {
  return tensor.type_index == typeid(T);
}

Inputs Dense(const MixedInputs& tensors) {
  Inputs list;
  for (const auto* tensor : tensors) {
    if (tensor && !DenseTensor::classof(tensor)) Fail("only dense tensors are implemented");
    list.push_back(static_cast<const DenseTensor*>(tensor));
  }
  return list;
}

template <typename T>
const T& Referenced(NativeArguments& arguments) {
  return *arguments.Word<const T*>();
}

Inputs ReadInput(const phi::TensorArgDef& input, NativeArguments& arguments) {
  if (Is<DenseTensor>(input)) return {&Referenced<DenseTensor>(arguments)};
  if (Is<paddle::optional<DenseTensor>>(input)) return {Referenced<paddle::optional<DenseTensor>>(arguments).get_ptr()};
  if (Is<Inputs>(input)) return Referenced<Inputs>(arguments);
  if (Is<paddle::optional<Inputs>>(input)) {
    const auto& list = Referenced<paddle::optional<Inputs>>(arguments);
    return list && !list->empty() ? *list : Inputs{nullptr};
  }
  return Dense(Referenced<MixedInputs>(arguments));
}

phi::Attribute ReadAttribute(phi::AttributeType type, NativeArguments& arguments) {
  using Type = phi::AttributeType;
  switch (type) {
    case Type::BOOL: return arguments.Word<bool>();
    case Type::INT32: return arguments.Word<int>();
    case Type::INT64: return arguments.Word<int64_t>();
    case Type::FLOAT32: return arguments.Real<float>();
    case Type::FLOAT64: return arguments.Real<double>();
    case Type::DATA_TYPE: return arguments.Word<DataType>();
    case Type::DATA_LAYOUT: return arguments.Word<phi::DataLayout>();
    case Type::STRING: return Referenced<std::string>(arguments);
    case Type::SCALAR: return Referenced<phi::Scalar>(arguments);
    case Type::INT_ARRAY: return Referenced<phi::IntArray>(arguments);
    case Type::BOOLS: return Referenced<std::vector<bool>>(arguments);
    case Type::INT32S: return Referenced<std::vector<int>>(arguments);
    case Type::INT64S: return Referenced<std::vector<int64_t>>(arguments);
    case Type::FLOAT32S: return Referenced<std::vector<float>>(arguments);
    case Type::FLOAT64S: return Referenced<std::vector<double>>(arguments);
    case Type::STRINGS: return Referenced<std::vector<std::string>>(arguments);
    case Type::SCALARS: return Referenced<std::vector<phi::Scalar>>(arguments);
    default: Fail("an attribute has a type that is not implemented");
  }
}

// A graph may hand over a scalar or a list of integers as tensors.
phi::Attribute Resolved(const phi::Attribute& attribute, phi::AttributeType type) {
  if (const auto* tensors = paddle::get_if<std::vector<phi::TensorRef>>(&attribute)) return phi::IntArray(*tensors);
  const auto* tensor = paddle::get_if<phi::TensorRef>(&attribute);
  if (!tensor) return attribute;
  if (type == phi::AttributeType::SCALAR) return phi::Scalar(*tensor->Get());
  return phi::IntArray(*tensor->Get());
}

// Only Paddle's own exceptions reach Python from a kernel; any other ends the process.
void Report(const std::exception& error) { PADDLE_THROW(phi::errors::InvalidArgument("%s", error.what())); }

}  // namespace

bool CanRead(const phi::Kernel& host) {
  const auto& signature = host.args_def();
  for (const auto& input : signature.input_defs())
    if (!Is<DenseTensor>(input) && !Is<paddle::optional<DenseTensor>>(input) && !Is<Inputs>(input) &&
        !Is<paddle::optional<Inputs>>(input) && !Is<MixedInputs>(input))
      return false;
  for (const auto& attribute : signature.attribute_defs())
    if (attribute.type_index == phi::AttributeType::PLACE) return false;
  for (const auto& output : signature.output_defs())
    if (!Is<DenseTensor*>(output) && !Is<Outputs>(output)) return false;
  return host.GetKernelRegisteredType() == phi::KernelRegisteredType::FUNCTION;
}

void LaunchEager(size_t index, NativeArguments& arguments) try {
  Call call{Kernels()[index], Referenced<phi::DeviceContext>(arguments)};
  const auto& signature = call.kernel.host.args_def();
  for (const auto& input : signature.input_defs()) call.inputs.push_back(ReadInput(input, arguments));
  for (const auto& attribute : signature.attribute_defs())
    call.attributes.push_back(ReadAttribute(attribute.type_index, arguments));
  for (const auto& output : signature.output_defs())  // a list is passed by value, which is by a hidden reference
    call.outputs.push_back(Is<Outputs>(output) ? Referenced<Outputs>(arguments)
                                               : Outputs{arguments.Word<DenseTensor*>()});
  Launch(call);
} catch (const std::invalid_argument& error) {
  Report(error);
}

void LaunchFromGraph(const Kernel& kernel, phi::KernelContext* context) try {
  Call call{kernel, context->GetDeviceContext<phi::DeviceContext>()};
  for (size_t i = 0; i < kernel.inputs.size(); ++i) {
    const auto [start, end] = context->InputRangeAt(i);
    call.inputs.push_back(Dense(context->InputsBetween<phi::TensorBase>(start, end)));
  }
  const auto& attributes = kernel.host.args_def().attribute_defs();
  for (size_t i = 0; i < attributes.size(); ++i)
    call.attributes.push_back(Resolved(context->AttrAt(i), attributes[i].type_index));
  for (size_t i = 0; i < kernel.outputs.size(); ++i) {
    auto& list = call.outputs.emplace_back();
    for (auto [at, end] = context->OutputRangeAt(i); at < end; ++at)
      list.push_back(context->MutableOutputAt<DenseTensor>(at));
  }
  Launch(call);
} catch (const std::invalid_argument& error) {
  Report(error);
}

}  // namespace sim
