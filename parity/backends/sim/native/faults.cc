// Reads `KERNEL[@DTYPE]:KIND[,key=value...][;...]`, and refuses what could never act.
#include "faults.h"

namespace sim {
namespace {

const char kCommonOptions[] = "output=,every=1,after=0,above=-1,card=-1";
const char kComputing[] =
    "arithmetic function activation reduction product convolution resampling normalization loss optimizer";

void SetOptions(Fault& fault, const Names& settings, bool are_defaults) {
  for (const auto& setting : settings) {
    const size_t equals = setting.find('=');
    if (equals == std::string::npos) Fail("expected key=value, not '" + setting + "'");
    const std::string key = setting.substr(0, equals), value = setting.substr(equals + 1);
    if (!are_defaults) {
      Names keys;
      for (const auto& option : fault.options) keys.push_back(option.first);
      if (IndexOf(keys, key) < 0)
        Fail("unknown option '" + key + "' of " + fault.kind->name + "; it has " + Join(keys));
      if (key == "format" && !OneOf(value, "float16 bfloat16"))
        Fail("format is float16 or bfloat16, not '" + value + "'");
      if (!OneOf(key, "output input name value format text op")) ParseNumber(value, key);
      if (OneOf(key, "every tile block parts size limit") && !(ParseNumber(value, key) >= 1))
        Fail(key + " must be at least 1");
    }
    fault.options[key] = value;
  }
}

const Kind& FindKind(const std::string& name, bool of_entry) {
  Names names;
  for (const Kind& kind : Kinds()) {
    if ((kind.stage == Stage::kRuntime) != of_entry) continue;
    if (kind.name == name) return kind;
    names.push_back(kind.name);
  }
  Fail("unknown kind of fault '" + name + "'; there are " + Join(names));
}

// `*` stands for the hardware's own way with numbers, which kernels that only move them do not meet.
bool IsIn(const Fault& fault, const Kernel& kernel) {
  const bool computes = OneOf(kernel.family, kComputing) || kernel.op == "cast";
  return (fault.op == "*" ? computes : fault.op == kernel.op) &&
         (fault.dtype.empty() || fault.dtype == DtypeName(kernel.dtype));
}

void CheckAgainstKernel(const Fault& fault) {
  const auto kernel = std::find_if(Kernels().begin(), Kernels().end(), [&](auto& k) { return IsIn(fault, k); });
  if (kernel == Kernels().end())
    Fail("no kernel '" + fault.op + "' is registered" + (fault.dtype.empty() ? "" : " for '" + fault.dtype + "'"));
  const std::string kind = fault.kind->name;
  const auto check = [&](const char* key, const char* what, const Names& arguments, bool optional) {
    if (!fault.options.count(key) || (optional && fault.Text(key).empty())) return;
    if (Position(arguments, fault.Text(key)) < 0)
      Fail(fault.op + " has no " + what + " '" + fault.Text(key) + "'; it has: " + Join(arguments));
  };
  check("output", "output", kernel->outputs, true);
  check("input", "input", kernel->inputs, false);
  check("name", "attribute", kernel->attributes, false);
  if (kind == "epsilon" && IndexOf(kernel->attributes, "epsilon") < 0) Fail(fault.op + " has no epsilon");
  if (kind == "ignored_input" && kernel->host.InputAt(Position(kernel->inputs, fault.Text("input"))).type_index !=
                                     typeid(paddle::optional<DenseTensor>))
    Fail("the input '" + fault.Text("input") + "' of " + fault.op + " is not optional");
}

Fault ParseFault(const std::string& text) {
  const size_t colon = text.find(':');
  const Names where = Split(text.substr(0, colon), '@');
  const Names what = colon == std::string::npos ? Names{} : Split(text.substr(colon + 1), ',');
  if (where.empty() || where.size() > 2 || what.empty())
    Fail("a fault reads KERNEL[@DTYPE]:KIND[,key=value...], not '" + text + "'");
  const bool of_entry = IsEntry(where[0]);
  Fault fault{&FindKind(what[0], of_entry), where[0], where.size() == 2 ? where[1] : ""};
  SetOptions(fault, Split(kCommonOptions, ','), true);
  SetOptions(fault, Split(fault.kind->options, ','), true);
  if (of_entry) fault.options["op"] = "";
  SetOptions(fault, {what.begin() + 1, what.end()}, false);
  if (fault.kind->kernels && !OneOf(fault.op, fault.kind->kernels))
    Fail(what[0] + " cannot be planted in " + fault.op + ", only in: " + fault.kind->kernels);
  if (!of_entry) CheckAgainstKernel(fault);
  return fault;
}

int64_t LargestTensor(const Call& call) {
  int64_t largest = 0;
  const auto visit = [&](const auto& arguments) {
    for (const auto& list : arguments)
      for (const DenseTensor* tensor : list) largest = std::max(largest, tensor ? tensor->numel() : 0);
  };
  visit(call.inputs);
  visit(call.outputs);
  return largest;
}

}  // namespace

std::vector<Kind>& Kinds() {
  static auto& kinds = *new std::vector<Kind>;
  return kinds;
}

bool AddKinds(std::initializer_list<Kind> kinds) {
  Kinds().insert(Kinds().end(), kinds);
  return true;
}

std::vector<Fault> ParseFaults(const std::string& text) {
  std::vector<Fault> faults;
  for (const auto& part : Split(text, ';')) {
    const Fault fault = ParseFault(part);
    for (const Fault& other : faults)
      if (fault.kind->stage == Stage::kInstead && other.kind->stage == Stage::kInstead && fault.op == other.op &&
          (fault.dtype == other.dtype || fault.dtype.empty() || other.dtype.empty()))
        Fail(std::string(other.kind->name) + " and " + fault.kind->name + " both replace " + fault.op + "; choose one");
    faults.push_back(fault);
  }
  return faults;
}

int Position(const Names& arguments, const std::string& wanted) {
  for (size_t i = 0; i < arguments.size(); ++i)
    if (arguments[i] == wanted || std::to_string(i) == wanted) return i;
  return -1;
}

bool Fault::Strikes(const Call& call) {
  return IsIn(*this, call.kernel) && Strikes(call.device.GetPlace().GetDeviceId(), LargestTensor(call));
}

bool Fault::Strikes(int card, double size) {
  if (size <= Number("above") || (Number("card") >= 0 && Number("card") != card)) return false;
  const int64_t nth = ++calls - Number("after");
  return nth > 0 && nth % static_cast<int64_t>(Number("every")) == 0;
}

std::vector<DenseTensor*> Fault::Targets(const Work& work) const {
  const bool all = Text("output").empty() && work.kernel.IsGradient();
  // The first output of cross_entropy_with_softmax is a by-product.
  const int main = std::max(0, IndexOf(work.kernel.outputs, "loss"));
  const int chosen = Text("output").empty() ? main : Position(work.kernel.outputs, Text("output"));
  std::vector<DenseTensor*> targets;
  for (int i = 0; i < static_cast<int>(work.outputs.size()); ++i)
    for (DenseTensor* twin : work.outputs[i])
      if ((all || i == chosen) && HasData(twin)) targets.push_back(twin);
  return targets;
}

}  // namespace sim
