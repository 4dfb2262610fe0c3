// Faults in what a kernel computes: a wrong factor, attribute or formula.
#include "faults.h"

namespace sim {
namespace {

void Scale(Work& work, const Fault& fault) {
  const double factor = fault.Number("factor");
  for (DenseTensor* twin : fault.Targets(work)) Edit(twin, [&](double x, int64_t) { return x * factor; });
}

// `text` as an attribute of the same type as `given`. The elements of a list all take the one value.
phi::Attribute Replacement(const phi::Attribute& given, const std::string& text) {
  if (paddle::get_if<std::string>(&given)) return text;
  const double value = text == "true" ? 1 : text == "false" ? 0 : ParseNumber(text, "value");
  if (paddle::get_if<bool>(&given)) return value != 0;
  if (paddle::get_if<int>(&given)) return static_cast<int>(value);
  if (paddle::get_if<int64_t>(&given)) return static_cast<int64_t>(value);
  if (paddle::get_if<float>(&given)) return static_cast<float>(value);
  if (paddle::get_if<double>(&given)) return value;
  if (paddle::get_if<phi::Scalar>(&given)) return phi::Scalar(value);
  if (auto* list = paddle::get_if<std::vector<int>>(&given)) return std::vector<int>(list->size(), value);
  if (auto* list = paddle::get_if<std::vector<int64_t>>(&given)) return std::vector<int64_t>(list->size(), value);
  if (auto* list = paddle::get_if<phi::IntArray>(&given)) return phi::IntArray(std::vector<int64_t>(list->size(), value));
  Fail("an attribute of this type cannot be replaced");
}

void ReplaceAttribute(Work& work, const Fault& fault) {
  const int index = Position(work.kernel.attributes, fault.Text("name"));
  if (index >= 0) work.attributes[index] = Replacement(work.attributes[index], fault.Text("value"));
}

const bool kLogicKinds = AddKinds({
    {"scale", "factor=2", Stage::kAfter, Scale},
    {"attribute", "name=,value=0", Stage::kBefore, ReplaceAttribute},
});

}  // namespace
}  // namespace sim
