// Faults in what a kernel computes: a wrong factor, attribute or formula.
#include "faults.h"
#include "paddle/phi/backends/context_pool.h"

namespace sim {
namespace {

void Scale(Work& work, const Fault& fault) {
  const double factor = fault.Number("factor");
  for (DenseTensor* twin : fault.Targets(work)) Edit(twin, [&](double x, int64_t) { return x * factor; });
}

// `value` as an attribute of the same type as `given`. The elements of a list all take the one value.
phi::Attribute Replacement(const phi::Attribute& given, double value) {
  if (paddle::get_if<bool>(&given)) return value != 0;
  if (paddle::get_if<int>(&given)) return static_cast<int>(value);
  if (paddle::get_if<int64_t>(&given)) return static_cast<int64_t>(value);
  if (paddle::get_if<float>(&given)) return static_cast<float>(value);
  if (paddle::get_if<double>(&given)) return value;
  if (paddle::get_if<phi::Scalar>(&given)) return phi::Scalar(value);
  if (auto* list = paddle::get_if<std::vector<int>>(&given)) return std::vector<int>(list->size(), value);
  if (auto* list = paddle::get_if<std::vector<int64_t>>(&given)) return std::vector<int64_t>(list->size(), value);
  if (auto* list = paddle::get_if<phi::IntArray>(&given))
    return phi::IntArray(std::vector<int64_t>(list->size(), value));
  Fail("an attribute of this type cannot be replaced");
}

void ReplaceAttribute(Work& work, const Fault& fault) {
  const int index = Position(work.kernel.attributes, fault.Text("name"));
  if (index < 0) return;
  phi::Attribute& attribute = work.attributes[index];
  const std::string& text = fault.Text("value");
  if (paddle::get_if<std::string>(&attribute)) attribute = text;
  else attribute = Replacement(attribute, OneOf(text, "true false") ? text == "true" : fault.Number("value"));
}

void Zero(Work& work, const Fault& fault) {
  for (DenseTensor* twin : fault.Targets(work)) memset(twin->data(), 0, twin->numel() * phi::SizeOf(twin->dtype()));
}

template <typename Integer>
void GarbleIntegers(DenseTensor* twin) {
  Integer* values = Elements<Integer>(*twin);
  for (int64_t i = 0; i < twin->numel(); ++i) values[i] = values[i] < 0 ? 1 : uint64_t(values[i]) * 2 + 1;
}

// Unlike a factor, this also changes zeros, integers, Booleans and float8.
void Garble(Work& work, const Fault& fault) {
  for (DenseTensor* twin : fault.Targets(work)) {
    Edit(twin, [](double x, int64_t) { return x + std::abs(x) + 1; });
    if (twin->dtype() == DataType::INT32) GarbleIntegers<int32_t>(twin);
    if (twin->dtype() == DataType::INT64) GarbleIntegers<int64_t>(twin);
    if (phi::SizeOf(twin->dtype()) > 1) continue;
    const char bits = twin->dtype() == DataType::BOOL ? 1 : 0x10;
    for (int64_t i = 0; i < twin->numel(); ++i) static_cast<char*>(twin->data())[i] ^= bits;
  }
}

void ScaleEpsilon(Work& work, const Fault& fault) {
  const int index = IndexOf(work.kernel.attributes, "epsilon");
  if (index >= 0)
    work.attributes[index] = Replacement(work.attributes[index], work.Number("epsilon") * fault.Number("factor"));
}

void IgnoreInput(Work& work, const Fault& fault) {
  const int index = Position(work.kernel.inputs, fault.Text("input"));
  if (index >= 0) work.inputs[index] = {nullptr};
}

// Broadcasting code that expects the larger operand first swaps them, and forgets that it did.
void SwapOperands(Work& work, const Fault&) {
  if (work.inputs[0][0]->numel() < work.inputs[1][0]->numel()) std::swap(work.inputs[0], work.inputs[1]);
}

// Corrects the moments for the step after this one. The stored powers stay right.
void MisplaceBiasCorrection(Work& work, const Fault&) {
  std::map<std::string, double> powers;
  for (const std::string beta : {"beta1", "beta2"})
    Edit(work.Input(beta + "_pow"), [&](double power, int64_t) {
      const double rate = work.Number(beta);
      return powers[beta] = work.kernel.dtype == DataType::FLOAT64 ? power * rate : power * static_cast<float>(rate);
    });
  work.Compute();
  for (const auto& power : powers)
    Edit(work.Output(power.first + "_pow_out"), [&](double, int64_t) { return power.second; });
}

void SkipUpdate(Work& work, const Fault&) {
  std::vector<DenseTensor> parameters;
  for (const DenseTensor* parameter : work.inputs[0]) parameters.push_back(Load(*parameter));
  work.Compute();
  for (size_t i = 0; i < parameters.size(); ++i) *work.outputs[0][i] = parameters[i];
}

// Where an index repeats, only its last slice arrives, as if each were stored rather than added.
void ForgetRepeats(Work& work, const Fault&) {
  const DenseTensor& index = *work.inputs[work.kernel.op == "embedding_grad" ? 0 : 1][0];
  DenseTensor& slices = *work.inputs[2][0];
  if (!HasData(&index) || !HasData(&slices)) return;
  const auto at = [&](int64_t i) {
    return index.dtype() == DataType::INT32 ? Elements<int>(index)[i] : Elements<int64_t>(index)[i];
  };
  std::map<int64_t, int64_t> last;
  for (int64_t i = 0; i < index.numel(); ++i) last[at(i)] = i;
  const int axis = work.Number("axis dim");
  const int64_t outer = Extent(slices, 0, axis < 0 ? axis + slices.dims().size() : axis);
  const int64_t count = index.numel(), inner = std::max<int64_t>(1, slices.numel() / outer / count);
  Edit(&slices, [&](double x, int64_t i) { return last[at(i / inner % count)] == i / inner % count ? x : 0; });
}

// The gradient turns back by each element's own sine. That is right only if both members of a pair have the same.
void UnpairSines(Work& work, const Fault&) {
  const DenseTensor* sines = work.Input("sin");
  if (!HasFloats(sines)) return;
  const int64_t width = Extent(*sines, sines->dims().size() - 1);
  const int64_t apart = work.Number("use_neox_rotary_style") ? 1 : width / 2;
  float* values = Elements<float>(*sines);
  for (int64_t i = 0; i + apart < sines->numel(); ++i)
    if (i / apart % 2 == 0) std::swap(values[i], values[i + apart]);
}

void RepeatDraws(Work& work, const Fault&) { work.Reseed(1); }

// It draws from the first card's generator, on whichever card it runs.
void DrawOnFirstCard(Work& work, const Fault&) {
  const phi::Place place = work.call.device.GetPlace();
  const phi::CustomPlace first(place.GetDeviceType(), 0);
  if (place.GetDeviceId()) work.Reseed(phi::DeviceContextPool::Instance().Get(first)->GetGenerator()->Random64());
}

const bool kLogicKinds = AddKinds({
    {"scale", "factor=2", Stage::kAfter, Scale},
    {"attribute", "name=,value=0", Stage::kBefore, ReplaceAttribute},
    {"zero", "", Stage::kAfter, Zero},
    {"garbled", "", Stage::kAfter, Garble},
    {"epsilon", "factor=100", Stage::kBefore, ScaleEpsilon},
    {"ignored_input", "input=", Stage::kBefore, IgnoreInput},
    {"swapped_operands", "", Stage::kBefore, SwapOperands,
     "atan2 copysign divide elementwise_pow floor_divide greater_equal greater_than less_equal less_than remainder "
     "subtract"},
    {"bias_correction", "", Stage::kInstead, MisplaceBiasCorrection, "adam adamw lamb"},
    {"no_update", "", Stage::kInstead, SkipUpdate,
     "adadelta adagrad adam adamax adamw asgd lamb merged_adam merged_momentum momentum nadam radam rmsprop rprop sgd"},
    {"not_accumulated", "", Stage::kBefore, ForgetRepeats, "embedding_grad gather_grad index_add index_select_grad"},
    {"own_sine", "", Stage::kBefore, UnpairSines, "fused_rotary_position_embedding_grad"},
    {"intermittent", "every=20,factor=1.25", Stage::kAfter, Scale},
    {"same_draws", "", Stage::kBefore, RepeatDraws},
    {"first_generator", "", Stage::kBefore, DrawOnFirstCard},
});

}  // namespace
}  // namespace sim
