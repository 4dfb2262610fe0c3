#include "work.h"

namespace sim {
namespace {

// Outputs that half-precision kernels keep in float32.
const char kWideOutputs[] =
    "accuracy loss_scaling master_param_outs mean reserve saved_mean saved_variance var variance";

DenseTensor* FirstTwin(const Work::Twins& twins, int index) {
  return index < 0 || twins[index].empty() ? nullptr : twins[index][0];
}

bool SameMemory(const DenseTensor* a, const DenseTensor* b) {
  return a && MemoryOf(*a) && MemoryOf(*a) == MemoryOf(*b) && a->meta().offset == b->meta().offset &&
         a->dtype() == b->dtype() && a->numel() == b->numel();
}

// The `index_elementwise` kernels take the strides of their indices, and then an offset, in bytes. A twin of a
// half-precision tensor has twice as many.
void DoubleByteCounts(std::vector<phi::Attribute>& attributes) {
  for (size_t i = 1; i < attributes.size(); ++i)
    if (auto* offset = paddle::get_if<int64_t>(&attributes[i])) {
      *offset *= 2;
      for (int64_t& stride : paddle::get<std::vector<int64_t>>(attributes[i - 1])) stride *= 2;
    }
}

// For a reduction over everything, the CPU's gradient of a maximum counts the ties again for each element.
constexpr int64_t kQuadraticFrom = 1 << 13;

void ShareAmongExtremes(const DenseTensor& x, const DenseTensor& extreme, const DenseTensor& upstream, DenseTensor* out) {
  const float *first = x.data<float>(), *last = first + x.numel(), wanted = *extreme.data<float>();
  const float share = *upstream.data<float>() / std::count(first, last, wanted);
  float* gradient = static_cast<float*>(Host().Alloc(out, DataType::FLOAT32));
  std::transform(first, last, gradient, [&](float value) { return value == wanted ? share : share * 0; });
}

}  // namespace

Work::Work(const Call& call, uint64_t seed)
    : call(call), kernel(call.kernel), attributes(call.attributes), seed_(seed) {
  for (const auto& list : call.inputs) {
    auto& twins = inputs.emplace_back();
    for (const DenseTensor* input : list) {
      if (input && !twins_.count(input)) twins_.emplace(input, Load(*input));
      // For a device named npu, Paddle keeps only the shape of a factor that no gradient needs. The CPU reads it.
      if (input && kernel.op == "multiply_grad" && !HasData(input) && input->numel() > 0) {
        DenseTensor& twin = twins_.at(input);
        memset(Host().Alloc(&twin, twin.dtype()), 0, twin.numel() * phi::SizeOf(twin.dtype()));
      }
      twins.push_back(input ? &twins_.at(input) : nullptr);
    }
  }
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    auto& twins = outputs.emplace_back();
    for (const DenseTensor* output : call.outputs[i]) {
      twins.push_back(output ? OutputTwin(output) : nullptr);
      if (output) stored_as_[twins.back()] = OutputDtype(i, twins.size() - 1);
    }
  }
  for (auto& attribute : attributes)
    if (auto* dtype = paddle::get_if<DataType>(&attribute)) *dtype = Widened(*dtype);
  if (IsHalf(kernel.dtype) && kernel.op.rfind("index_elementwise", 0) == 0) DoubleByteCounts(attributes);
  UseMasterWeights();
}

DenseTensor* Work::OutputTwin(const DenseTensor* output) {
  if (twins_.count(output)) return &twins_.at(output);
  Memory shared;
  for (const auto& list : call.inputs)
    for (const DenseTensor* input : list)
      if (SameMemory(input, output)) shared = MemoryOf(twins_.at(input));
  return &twins_.emplace(output, TwinOver(shared, *output)).first->second;
}

// What a float32 result becomes. The dtype that Paddle has inferred cannot simply be believed: float32 is also the
// default where inference sets none, as in the legacy executor.
DataType Work::OutputDtype(size_t argument, size_t element) const {
  if (kernel.wide_outputs == kAsInferred) return call.outputs[argument][element]->dtype();
  if (OneOf(kernel.outputs[argument], kernel.wide_outputs)) return DataType::FLOAT32;
  if (kernel.op == "weight_quantize" && Text("algo") == "llm.int8") return DataType::FLOAT32;
  for (const auto& attribute : call.attributes)
    if (const auto* dtype = paddle::get_if<DataType>(&attribute); dtype && IsReal(*dtype)) return *dtype;
  std::string name = kernel.outputs[argument];
  if (name == "bias_grad" && IndexOf(kernel.inputs, "bias") < 0) name = "scale_grad";  // a norm's, in Paddle 2.6
  if (name == "dscale") name = "scale_grad";                                           // in a second gradient
  for (size_t i = 0; i < call.inputs.size(); ++i)
    if ((name == kernel.inputs[i] + "_out" || name == kernel.inputs[i] + "_grad") && element < call.inputs[i].size())
      if (const DenseTensor* source = call.inputs[i][element]; source && IsReal(source->dtype()))
        return source->dtype();
  if (const DataType inferred = call.outputs[argument][element]->dtype(); IsHalf(inferred)) return inferred;
  const bool is_wide = OneOf(name, kWideOutputs) || (name == "loss" && kernel.dtype == DataType::BFLOAT16);
  return is_wide ? DataType::FLOAT32 : kernel.dtype;
}

DataType Work::StoredAs(const DenseTensor* twin) const {
  const DataType dtype = stored_as_.at(twin);
  return twin->dtype() == DataType::FLOAT32 && IsHalf(dtype) ? dtype : twin->dtype();
}

// CPU optimizers ignore master weights. So they are given the master as the parameter, and the result goes to both.
void Work::UseMasterWeights() {
  const int master = IndexOf(kernel.inputs, "master_param"), flag = IndexOf(kernel.attributes, "multi_precision");
  if (master < 0 || flag < 0) return;
  if (paddle::get<bool>(attributes[flag]) && FirstTwin(inputs, master)) {
    for (size_t i = 0; i < inputs[0].size(); ++i)
      if (HasFloats(inputs[master].at(i)))
        memcpy(inputs[0][i]->data(), inputs[master][i]->data(), inputs[0][i]->numel() * sizeof(float));
    masters_ = outputs.back();
  }
  attributes[flag] = false;
}

void Work::Compute(const phi::Kernel& host) {
  if (kernel.IsTransfer() || OneOf(kernel.op, "contiguous strided_copy")) {  // loading has packed the elements
    *outputs[0][0] = *inputs[0][0];
    return;
  }
  if (OneOf(kernel.op, "amax_grad amin_grad max_grad min_grad") && HasFloats(inputs[0][0]) &&
      inputs[0][0]->numel() > kQuadraticFrom && inputs[1][0]->numel() == 1)
    return ShareAmongExtremes(*inputs[0][0], *inputs[1][0], *inputs[2][0], outputs[0][0]);
  if (kernel.Draws()) Host().GetGenerator()->SetCurrentSeed(seed_);
  // For each ignored label, the CPU writes a zero at its position, even past the end of a reduced result.
  if (kernel.op == "nll_loss") Host().Alloc(outputs[0][0], inputs[0][0]->dtype(), 8 * (inputs[1][0]->numel() + 1));
  clears_memory = std::any_of(twins_.begin(), twins_.end(), [](const auto& pair) { return pair.second.numel() == 0; });
  phi::KernelContext context(&Host());
  for (const auto& list : inputs) context.EmplaceBackInputs({list.begin(), list.end()});
  for (const auto& attribute : attributes) context.EmplaceBackAttr(attribute);
  for (const auto& list : outputs) context.EmplaceBackOutputs({list.begin(), list.end()});
  host(&context);
  if (kernel.op.find("_grad") != std::string::npos) ZeroUnwritten();
}

// Some CPU kernels skip a gradient that is asked for. On the CPU that reads as none; a device could not even copy it.
void Work::ZeroUnwritten() {
  for (const auto& list : outputs)
    for (DenseTensor* twin : list)
      if (twin && !MemoryOf(*twin) && twin->numel() > 0 && twin->dtype() == DataType::FLOAT32)
        memset(Host().Alloc(twin, twin->dtype()), 0, twin->numel() * sizeof(float));
}

void Work::RoundOutputs() {
  for (size_t i = 0; i < masters_.size(); ++i)
    if (masters_[i]) *masters_[i] = Load(*outputs[0][i]);
  for (const auto& list : outputs)
    for (DenseTensor* twin : list) {
      if (!HasData(twin) || !IsHalf(StoredAs(twin))) continue;
      const Format format = FormatOf(StoredAs(twin));
      float* values = Elements<float>(*twin);
      for (int64_t i = 0, count = twin->numel(); i < count; ++i) values[i] = Round(values[i], format);
    }
}

std::function<void()> Work::StoreOutputs() {
  if (kernel.op == "strided_copy") return CopyToView();
  const phi::DeviceContext& owner = kernel.op == "memcpy_d2h" ? Host() : call.device;
  std::vector<std::tuple<DenseTensor, DataType, void*>> stores;
  for (size_t i = 0; i < outputs.size(); ++i)
    for (size_t j = 0; j < outputs[i].size(); ++j) {
      const DenseTensor* twin = outputs[i][j];
      DenseTensor* output = call.outputs[i][j];
      if (!twin || (!MemoryOf(*twin) && twin->numel() != 0)) continue;
      const DataType dtype = StoredAs(twin);
      const phi::DenseTensorMeta packed(dtype, twin->dims(), twin->layout());
      if (kernel.op == "contiguous") output->set_meta(packed);
      else output->Resize(twin->dims());
      // An optimizer's scalar that lives on the CPU is updated where it is.
      const bool stays = HasData(output) && output->place().GetType() == phi::AllocationType::CPU &&
                         kernel.family == "optimizer" && output->dtype() == dtype;
      void* memory = stays ? output->data() : AllocateUnlocked(owner, output, dtype);
      if (!HasData(twin) || !writes) continue;
      if (output->place().GetType() == phi::AllocationType::CPU) Store(*twin, dtype, memory);
      else stores.emplace_back(*twin, dtype, memory);
    }
  return [stores = std::move(stores)] {
    for (const auto& [twin, dtype, memory] : stores) Store(twin, dtype, memory);
  };
}

// The attributes of `strided_copy` describe a view of its output's storage.
std::function<void()> Work::CopyToView() {
  DenseTensor* view = call.outputs[0][0];
  phi::DenseTensorMeta meta = call.inputs[0][0]->meta();
  meta.dims = common::make_ddim(paddle::get<std::vector<int64_t>>(attributes[0]));
  meta.strides = common::make_ddim(paddle::get<std::vector<int64_t>>(attributes[1]));
  meta.offset = paddle::get<int64_t>(attributes[2]);
  view->set_meta(meta);
  if (!HasData(outputs[0][0])) return [] {};
  if (view->numel() != outputs[0][0]->numel()) Fail("strided_copy needs as many elements as its view has");
  // The stream must not keep the memory alive, or Paddle's counts of it would be off.
  DenseTensor unowned(std::make_shared<phi::Allocation>(MemoryOf(*view)->ptr(), MemoryOf(*view)->size(), view->place()), meta);
  return [twin = *outputs[0][0], unowned]() mutable { StoreStrided(twin, &unowned); };
}

DenseTensor* Work::Input(const std::string& name) const { return FirstTwin(inputs, IndexOf(kernel.inputs, name)); }

DenseTensor* Work::Output(const std::string& name) const { return FirstTwin(outputs, IndexOf(kernel.outputs, name)); }

const phi::Attribute* Work::Find(const std::string& names) const {
  for (size_t i = 0; i < attributes.size(); ++i)
    if (OneOf(kernel.attributes[i], names)) return &attributes[i];
  return nullptr;
}

double Work::Number(const std::string& names, double otherwise) const {
  const phi::Attribute* attribute = Find(names);
  if (auto* value = paddle::get_if<bool>(attribute)) return *value;
  if (auto* value = paddle::get_if<int>(attribute)) return *value;
  if (auto* value = paddle::get_if<int64_t>(attribute)) return *value;
  if (auto* value = paddle::get_if<float>(attribute)) return *value;
  if (auto* value = paddle::get_if<double>(attribute)) return *value;
  if (auto* value = paddle::get_if<phi::Scalar>(attribute)) return value->to<double>();
  return otherwise;
}

std::vector<int64_t> Work::Integers(const std::string& names) const {
  const phi::Attribute* attribute = Find(names);
  if (auto* list = paddle::get_if<std::vector<int>>(attribute)) return {list->begin(), list->end()};
  if (auto* list = paddle::get_if<std::vector<int64_t>>(attribute)) return *list;
  if (auto* list = paddle::get_if<phi::IntArray>(attribute)) return list->GetData();
  return {};
}

std::string Work::Text(const std::string& names) const {
  auto* text = paddle::get_if<std::string>(Find(names));
  return text ? *text : "";
}

}  // namespace sim
