// An honest maths library that is not the CPU's: each result is off by no more than CUDA's documentation allows.
#include "faults.h"

namespace sim {
namespace {

// The largest error of the float32 function, in units in the last place, from the correctly rounded result.
const std::map<std::string, int> kUlps = {
    {"acos", 2}, {"acosh", 4}, {"asin", 2},  {"asinh", 3},  {"atan", 2}, {"atan2", 3}, {"atanh", 3},
    {"cos", 2},  {"cosh", 2},  {"erf", 2},   {"erfinv", 2}, {"exp", 2},  {"expm1", 1}, {"elementwise_pow", 4},
    {"log", 1},  {"log10", 2}, {"log1p", 1}, {"log2", 1},   {"pow", 4},  {"rsqrt", 2}, {"sin", 2},
    {"sinh", 3}, {"tan", 4},   {"tanh", 2},
};

const std::string kFunctions = [] {
  std::string names;
  for (const auto& function : kUlps) names += (names.empty() ? "" : " ") + function.first;
  return names;
}();

template <typename From, typename To, typename Change>
void Retype(DenseTensor& twin, Change change) {
  DenseTensor result;
  result.Resize(twin.dims());
  To* values = Host().Alloc<To>(&result);
  for (int64_t i = 0; i < twin.numel(); ++i) values[i] = change(Elements<From>(twin)[i]);
  twin = result;
}

// Results that float32 holds exactly stay exact, and no result changes its sign or leaves the finite numbers.
float Perturbed(double exact, int ulps) {
  const float rounded = exact;
  if (rounded == exact || rounded == 0 || !std::isfinite(rounded)) return rounded;
  const int step = static_cast<int>(Scramble(BitCast<uint64_t>(exact)) % (2 * ulps + 1)) - ulps;
  const int32_t bits = BitCast<int32_t>(std::fabs(rounded)) + step;
  const float size = BitCast<float>(std::clamp(bits, 1, BitCast<int32_t>(kFloat32.largest)));
  return std::copysign(std::fabs(exact) < 1 ? std::min(size, 1.f) : size, rounded);  // sin and tanh stay in range
}

// Paddle's CPU loses small arguments of erfinv even in float64. One step of Newton's method restores them.
void RefineErfinv(DenseTensor& input, DenseTensor& output) {
  for (int64_t i = 0; i < output.numel(); ++i) {
    double& y = Elements<double>(output)[i];
    if (std::fabs(y) < 1) y -= (std::erf(y) - Elements<double>(input)[i]) * std::exp(y * y) / M_2_SQRTPI;
  }
}

// In float64, Paddle's CPU loses the sign of an odd power of -inf.
void RedoPowersOfInfinity(DenseTensor& input, double exponent, DenseTensor& output) {
  for (int64_t i = 0; i < output.numel(); ++i)
    if (const double x = Elements<double>(input)[i]; std::isinf(x)) Elements<double>(output)[i] = std::pow(x, exponent);
}

void PerturbWithinUlps(Work& work, const Fault&) {
  for (const auto& list : work.inputs)
    if (!HasFloats(list[0])) return work.Compute();
  for (const auto& list : work.inputs)
    if (HasFloats(list[0])) Retype<float, double>(*list[0], [](float x) { return x; });  // once, if both are one tensor
  const phi::KernelKey in_float64(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT64);
  work.Compute(phi::KernelFactory::Instance().SelectKernel(work.kernel.name, in_float64));
  if (work.kernel.op == "erfinv") RefineErfinv(*work.inputs[0][0], *work.outputs[0][0]);
  if (work.kernel.op == "pow") RedoPowersOfInfinity(*work.inputs[0][0], work.Number("y factor", 1), *work.outputs[0][0]);
  const int ulps = kUlps.at(work.kernel.op);
  Retype<double, float>(*work.outputs[0][0], [&](double exact) { return Perturbed(exact, ulps); });
}

const bool kFunctionKinds = AddKinds({{"ulp", "", Stage::kInstead, PerturbWithinUlps, kFunctions.c_str()}});

}  // namespace
}  // namespace sim
