// Registers each listed kernel with Paddle, under the signature of the function that does its work.
#include "kernels.h"

#include "entries.h"
#include "own.h"
#include "paddle/phi/core/custom_kernel.h"

namespace sim {
namespace {

struct Listed {
  const char *name, *family, *inputs, *attributes, *outputs;
  bool is_own;
};

const Listed kListed[] = {
#include "kernels.inc"
};

const std::pair<DataType, const char*> kDtypes[] = {
    {DataType::FLOAT32, "float32"}, {DataType::FLOAT16, "float16"},     {DataType::BFLOAT16, "bfloat16"},
    {DataType::FLOAT64, "float64"}, {DataType::BOOL, "bool"},           {DataType::UINT8, "uint8"},
    {DataType::INT8, "int8"},       {DataType::INT16, "int16"},         {DataType::INT32, "int32"},
    {DataType::INT64, "int64"},     {DataType::COMPLEX64, "complex64"}, {DataType::COMPLEX128, "complex128"},
#ifdef SIM_OWN_KERNELS
    {DataType::FLOAT8_E4M3FN, "float8_e4m3fn"}, {DataType::FLOAT8_E5M2, "float8_e5m2"},
#endif
};

std::string WithoutAlias(std::string name) {
  for (const std::string alias : {"_raw", "_infer", "_with_xshape"})
    if (const size_t at = name.find(alias); at != std::string::npos) name.erase(at, alias.size());
  return name;
}

Names ArgumentNames(const char* listed, size_t count) {
  Names names = Split(listed, ' ');
  if (names.size() == count) return names;
  names.clear();
  while (names.size() < count) names.push_back(std::to_string(names.size()));
  return names;
}

bool IsWanted(const Listed& listed, DataType dtype, const Names& floats) {
  const bool is_complex = dtype == DataType::COMPLEX64 || dtype == DataType::COMPLEX128;
  if ((is_complex || dtype == DataType::FLOAT64) && listed.family == std::string("plumbing")) return true;
  if (DtypeName(dtype).rfind("float8", 0) == 0) return listed.is_own || listed.family == std::string("plumbing");
  if (dtype == DataType::COMPLEX64 && listed.family == std::string("fourier")) return true;
  // It looks for the message that equals a maximum, which rounding the maximum alone would break.
  if (IsHalf(dtype) && listed.name == std::string("send_ue_recv_grad")) return false;
  return IsReal(dtype) ? IndexOf(floats, DtypeName(dtype)) >= 0 : !is_complex;
}

// The function that does a kernel's work in that dtype. It is not valid if there is none.
phi::Kernel HostOf(const Listed& listed, DataType dtype) {
  const phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, Widened(dtype));
  if (!listed.is_own) {
    const auto& all = phi::KernelFactory::Instance().kernels();
    return all.count(listed.name) && all.at(listed.name).count(key) ? all.at(listed.name).at(key) : phi::Kernel();
  }
#ifdef SIM_OWN_KERNELS
  if (const OwnKernel& own = own_kernels.at(listed.name); OneOf(DtypeName(dtype), own.dtypes)) {
    const auto compute = [&own, dtype](phi::KernelContext* context) {
      launched_dtype = dtype;
      own.invoke(own.function, ArgumentQueue(context));
    };
    phi::Kernel host(compute, reinterpret_cast<void*>(own.function));
    phi::SetKernelArgsDef(own.signature, key, host.mutable_args_def());
    return host;
  }
#endif
  return {};
}

void Register(const Kernel& kernel, size_t index, phi::Backend backend) {
  phi::Kernel registered([&kernel](phi::KernelContext* context) { LaunchFromGraph(kernel, context); },
                         EntryPoint(index));
  auto& arguments = *registered.mutable_args_def() = kernel.host.args_def();
  registered.get_kerneltype_forvar_fn_ = kernel.host.get_kerneltype_forvar_fn_;
  const auto move = [&](phi::TensorArgDef& tensor, bool stays) {
    tensor.SetBackend(stays ? phi::Backend::ALL_BACKEND : backend);
    if (tensor.dtype == Widened(kernel.dtype)) tensor.SetDataType(kernel.dtype);
  };
  // Optimizers keep these scalars on the CPU and update them in place; a copy on the device would lose the update.
  for (size_t i = 0; i < kernel.inputs.size(); ++i) {
    auto& input = arguments.input_defs()[i];
    move(input, kernel.IsTransfer() || input.backend == phi::Backend::ALL_BACKEND ||
                    OneOf(kernel.inputs[i], "beta1_pow beta2_pow"));
  }
  for (auto& output : arguments.output_defs()) move(output, false);
  if (kernel.op == "memcpy_d2h") arguments.output_defs()[0].SetBackend(phi::Backend::CPU);
  phi::CustomKernelMap::Instance().RegisterCustomKernel(
      kernel.name, {backend, phi::DataLayout::ALL_LAYOUT, kernel.dtype}, registered);
}

}  // namespace

std::deque<Kernel>& Kernels() {
  static auto& kernels = *new std::deque<Kernel>;  // never destroyed: Paddle may launch a kernel while it shuts down
  return kernels;
}

std::string DtypeName(DataType dtype) {
  for (const auto& [known, name] : kDtypes)
    if (known == dtype) return name;
  return "undefined";
}

void RegisterKernels(const std::string& device_type, const Names& without) {
  const Names floats = Split(Setting("PARITY_SIM_DTYPES", "float32,float16,bfloat16"), ',');
  for (const auto& name : floats)
    if (!OneOf(name, "float16 bfloat16 float32 float64"))
      Fail("PARITY_SIM_DTYPES takes float16, bfloat16, float32 and float64, not '" + name + "'");
  for (const auto& name : without)
    if (std::none_of(std::begin(kListed), std::end(kListed), [&](auto& listed) { return listed.name == name; }))
      Fail("PARITY_SIM_WITHOUT names '" + name + "', which is not one of its kernels or optional entries");

  const phi::Backend backend = paddle::experimental::StringToBackend(device_type.c_str());
  auto& all = phi::KernelFactory::Instance().kernels();
  for (const Listed& listed : kListed) {
    const std::string op = WithoutAlias(listed.name);
    if (IndexOf(without, listed.name) >= 0 || IndexOf(without, op) >= 0) continue;
    // Paddle 3 has transfers of its own for every plug-in, which some plug-ins replace.
    const phi::KernelKey generic(phi::Backend::CUSTOM, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT32);
    const bool has_generic = op.rfind("memcpy", 0) == 0 && all.count(listed.name) && all.at(listed.name).count(generic);
    if (has_generic && Setting("PARITY_SIM_TRANSFERS") != "own") continue;
    for (const auto& [dtype, unused] : kDtypes) {
      const phi::Kernel host = HostOf(listed, dtype);
      if (!host.IsValid() || !IsWanted(listed, dtype, floats) || !CanRead(host)) continue;
      if (Kernels().size() == kEntries) Fail("there are more kernels than entry points; raise kEntries");
      const auto& arguments = host.args_def();
      Kernels().push_back({listed.name, op, listed.family, dtype,
                           ArgumentNames(listed.inputs, arguments.input_defs().size()),
                           ArgumentNames(listed.attributes, arguments.attribute_defs().size()),
                           ArgumentNames(listed.outputs, arguments.output_defs().size()), host,
                           listed.is_own ? own_kernels.at(listed.name).wide_outputs : ""});
      Register(Kernels().back(), Kernels().size() - 1, backend);
    }
  }
}

}  // namespace sim
