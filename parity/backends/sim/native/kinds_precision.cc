// Faults in how precisely a kernel computes, and in how it treats special values.
#include "faults.h"

namespace sim {
namespace {

auto RoundingTo(const Format& format) {
  return [&format](double x, int64_t) { return Round(x, format); };
}

void UseTensorFloat(Work& work, const Fault&) { EditAll(work.inputs, RoundingTo(kTensorFloat)); }

void UseHalfInside(Work& work, const Fault& fault) {
  const auto round = RoundingTo(fault.Text("format") == "float16" ? kFloat16 : kBFloat16);
  EditAll(work.inputs, round);
  work.Compute();
  for (DenseTensor* twin : fault.Targets(work)) Edit(twin, round);
}

// Calls `change(x, format)` on the elements of each target, with the format that they will be stored in.
template <typename Change>
void EditTargets(Work& work, const Fault& fault, Change change) {
  for (DenseTensor* twin : fault.Targets(work)) {
    const Format& format = FormatOf(work.StoredAs(twin));
    if (HasFloats(twin)) Edit(twin, [&](double x, int64_t) { return change(x, format); });
  }
}

void Truncate(Work& work, const Fault& fault) {
  EditTargets(work, fault, [](double x, const Format& format) { return Round(x, format, true); });
}

double Flushed(double x, const Format& format) { return std::fabs(x) < format.smallest_normal ? x * 0 : x; }

void FlushSubnormals(Work& work, const Fault& fault) {
  for (size_t i = 0; i < work.inputs.size(); ++i)
    for (size_t j = 0; j < work.inputs[i].size(); ++j)
      if (HasFloats(work.inputs[i][j]))
        Edit(work.inputs[i][j],
             [&](double x, int64_t) { return Flushed(x, FormatOf(work.call.inputs[i][j]->dtype())); });
  work.Compute();
  EditTargets(work, fault, Flushed);
}

// The error of a polynomial of too low a degree swings smoothly between two bounds. By default about half of the
// format's bits are right.
void Approximate(Work& work, const Fault& fault) {
  const double given = fault.Number("error");
  EditTargets(work, fault, [&](double x, const Format& format) {
    int exponent;
    const double bound = given ? given : std::ldexp(1, -(format.fraction_bits / 2 + 2));
    return std::isfinite(x) ? x * (1 + bound * std::sin(40 * std::frexp(x, &exponent))) : x;
  });
}

// By default 2^-16 in float32, and two units in the last place in half precision.
void Bias(Work& work, const Fault& fault) {
  const double given = fault.Number("error");
  EditTargets(work, fault, [&](double x, const Format& format) {
    return x * (1 + (given ? given : std::ldexp(1, -std::min(16, format.fraction_bits - 1))));
  });
}

void Saturate(Work& work, const Fault& fault) {
  EditTargets(work, fault, [](double x, const Format& format) {
    return std::isinf(x) ? std::copysign(double{format.largest}, x) : x;
  });
}

void SwallowNan(Work& work, const Fault&) {
  EditAll(work.inputs, [](double x, int64_t) { return std::isnan(x) ? 0 : x; });
}

void ClampInputs(Work& work, const Fault& fault) {
  const double limit = fault.Number("limit");
  EditAll(work.inputs, [&](double x, int64_t) { return std::clamp(x, -limit, limit); });
}

void DropSignOfZero(Work& work, const Fault& fault) {
  EditTargets(work, fault, [](double x, const Format&) { return x + 0.0; });
}

template <typename Integer, typename Real>
void PassThrough(DenseTensor& twin) {
  Integer* values = Elements<Integer>(twin);
  for (int64_t i = 0; i < twin.numel(); ++i) {
    const Real real = values[i];
    constexpr Integer largest = std::numeric_limits<Integer>::max();
    values[i] = real >= static_cast<Real>(largest) ? largest : static_cast<Integer>(real);
  }
}

void ComputeIntegersInFloat(Work& work, const Fault&) {
  const auto pass = [](const Work::Twins& arguments) {
    for (const auto& list : arguments)
      for (DenseTensor* twin : list) {
        if (HasData(twin) && twin->dtype() == DataType::INT32) PassThrough<int32_t, float>(*twin);
        if (HasData(twin) && twin->dtype() == DataType::INT64) PassThrough<int64_t, double>(*twin);
      }
  };
  pass(work.inputs);
  work.Compute();
  pass(work.outputs);
}

// Does not subtract the maximum first.
void NaiveSoftmax(Work& work, const Fault&) {
  const DenseTensor x = Load(*work.inputs[0][0]);
  work.Compute();
  const int rank = x.dims().size();
  if (!HasFloats(&x) || rank == 0) return;
  const int axis = (static_cast<int>(work.Number("axis")) + rank) % rank;
  const int64_t inner = Extent(x, axis + 1), span = Extent(x, axis);
  const auto lane = [&](int64_t i) { return i / span * inner + i % inner; };
  const float* values = Elements<float>(x);
  std::vector<double> sums(x.numel() / x.dims()[axis]);
  for (int64_t i = 0; i < x.numel(); ++i) sums[lane(i)] += std::exp(values[i]);
  const bool logarithm = work.kernel.op == "log_softmax";
  Edit(work.outputs[0][0], [&](double, int64_t i) {
    const float sum = sums[lane(i)];
    return logarithm ? values[i] - std::log(sum) : std::exp(values[i]) / sum;
  });
}

// Normalizes by E[x²] − E[x]², in float32.
void NaiveVariance(Work& work, const Fault&) {
  const DenseTensor x = Load(*work.inputs[0][0]);
  work.Compute();
  const std::string& op = work.kernel.op;
  const bool uses_stored =
      work.Number("use_global_stats") || (work.Number("is_test") && !work.Number("trainable_statistics"));
  if (!HasFloats(&x) || uses_stored || (op == "batch_norm" && work.kernel.name != op)) return;
  const bool last = op == "layer_norm" || work.Text("data_layout data_format") == "NHWC";
  const int64_t inner = last ? 1 : Extent(x, 2);
  const int64_t channels =
      op == "layer_norm" ? Extent(x, work.Number("begin_norm_axis")) : x.dims()[last ? x.dims().size() - 1 : 1];
  const auto group = [&](int64_t i) {
    return op == "layer_norm" ? i / channels : op == "batch_norm" ? i / inner % channels : i / inner;
  };
  const float* values = Elements<float>(x);
  const int64_t groups = group(x.numel() - 1) + 1, count = x.numel() / groups;
  std::vector<double> sums(groups), squares(groups);
  for (int64_t i = 0; i < x.numel(); ++i) sums[group(i)] += values[i], squares[group(i)] += values[i] * values[i];
  const DenseTensor *scale = work.Input("scale"), *bias = work.Input("bias");
  const float epsilon = work.Number("epsilon");
  Edit(work.outputs[0][0], [&](double, int64_t i) {
    const float mean = sums[group(i)] / count, mean_square = squares[group(i)] / count;
    const float y = (values[i] - mean) / std::sqrt(std::max(0.f, mean_square - mean * mean) + epsilon);
    const int64_t channel = i / inner % channels;
    return y * (HasData(scale) ? Elements<float>(*scale)[channel] : 1) +
           (HasData(bias) ? Elements<float>(*bias)[channel] : 0);
  });
}

// Keeps float64 in float32, and int64 in int32.
void ComputeNarrowly(Work& work, const Fault&) {
  const auto narrow = [](const Work::Twins& arguments) {
    for (const auto& list : arguments)
      for (DenseTensor* twin : list) {
        Edit(twin, [](double x, int64_t) { return static_cast<float>(x); });
        if (HasData(twin) && twin->dtype() == DataType::INT64)
          for (int64_t *x = Elements<int64_t>(*twin), *end = x + twin->numel(); x != end; ++x) *x = int32_t(*x);
      }
  };
  narrow(work.inputs);
  work.Compute();
  narrow(work.outputs);
}

// As cuDNN does. The running variance is updated in place, so what the CPU added to it is the difference.
void KeepUnbiasedVariance(Work& work, const Fault&) {
  const DenseTensor before = Load(*work.Input("variance"));
  work.Compute();
  const bool uses_stored = work.Number("use_global_stats") || work.Number("is_test");
  if (!HasFloats(&before) || uses_stored || work.kernel.name != "batch_norm") return;
  const double count = work.inputs[0][0]->numel() / before.numel(), momentum = work.Number("momentum");
  Edit(work.Output("variance_out"), [&](double x, int64_t i) {
    return count < 2 ? x : x + (x - momentum * before.data<float>()[i]) / (count - 1);
  });
}

const bool kPrecisionKinds = AddKinds({
    {"tf32", "", Stage::kBefore, UseTensorFloat},
    {"half_inside", "format=float16", Stage::kInstead, UseHalfInside},
    {"truncate", "", Stage::kAfter, Truncate},
    {"flush_subnormals", "", Stage::kInstead, FlushSubnormals},
    {"coarse", "error=0", Stage::kAfter, Approximate},
    {"bias", "error=0", Stage::kAfter, Bias},
    {"saturate", "", Stage::kRounded, Saturate},
    {"swallow_nan", "", Stage::kBefore, SwallowNan},
    {"clamp", "limit=64", Stage::kBefore, ClampInputs},
    {"unsigned_zero", "", Stage::kRounded, DropSignOfZero},
    {"integer_via_float", "", Stage::kInstead, ComputeIntegersInFloat},
    {"unstable_softmax", "", Stage::kInstead, NaiveSoftmax, "log_softmax softmax"},
    {"unstable_variance", "", Stage::kInstead, NaiveVariance, "batch_norm instance_norm layer_norm"},
    {"narrow", "", Stage::kInstead, ComputeNarrowly},
    {"unbiased_variance", "", Stage::kInstead, KeepUnbiasedVariance, "batch_norm"},
});

}  // namespace
}  // namespace sim
