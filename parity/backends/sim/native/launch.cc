// Runs a call: logs it, and lets the planted faults act on it. Also the C functions that control this from outside.
#include <fcntl.h>
#include <unistd.h>

#include <optional>

#include "paddle/phi/backends/custom/custom_context.h"
#include "runtime/streams.h"

namespace sim {
namespace {

// Settings are read when first needed: a worker sets them after it was forked from a process that loaded sim.
struct State {
  std::optional<std::vector<Fault>> faults;
  std::optional<int> log;
  int64_t changed = 0;
};

State& state = *new State;

void Log(const Kernel& kernel) {
  if (!state.log) {
    const std::string path = Setting("PARITY_SIM_LOG");
    const int file = path.empty() ? -1 : open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (file < 0 && !path.empty()) Fail("cannot write PARITY_SIM_LOG=" + path + ": " + strerror(errno));
    state.log = file;
  }
  if (*state.log < 0) return;
  const std::string line = kernel.name + " " + DtypeName(kernel.dtype) + "\n";
  if (write(*state.log, line.data(), line.size()) < 0) Fail(std::string("cannot write its log: ") + strerror(errno));
}

// Elements whose bits differ; one NaN is as good as another.
int64_t Differences(const DenseTensor* a, const DenseTensor* b) {
  if (!HasData(a) || !HasData(b) || a->numel() != b->numel() || a->dtype() != b->dtype())
    return std::max(HasData(a) ? a->numel() : 0, HasData(b) ? b->numel() : 0);
  const size_t width = phi::SizeOf(a->dtype());
  const auto is_nan = [&](const char* x) {
    if (a->dtype() == DataType::FLOAT32) return std::isnan(*reinterpret_cast<const float*>(x));
    return a->dtype() == DataType::FLOAT64 && std::isnan(*reinterpret_cast<const double*>(x));
  };
  const char *x = static_cast<const char*>(a->data()), *y = static_cast<const char*>(b->data());
  int64_t count = 0;
  for (int64_t left = a->numel(); left--; x += width, y += width)
    count += memcmp(x, y, width) != 0 && !(is_nan(x) && is_nan(y));
  return count;
}

// The stream of a call, once it is sure that the call's thread and tensors can be used on that card.
Stream StreamOfCall(const Call& call) {
  const phi::Place& place = call.device.GetPlace();
  if (place.GetType() != phi::AllocationType::CUSTOM) return StreamOf(nullptr, CurrentCard());
  RequireContext();
  for (const auto& list : call.inputs)
    for (const DenseTensor* input : list)
      if (HasData(input) && input->place().GetType() == place.GetType() && input->place() != place)
        Fail("an input of " + call.kernel.name + " is on another card");
  const auto stream = reinterpret_cast<C_Stream>(static_cast<const phi::CustomContext&>(call.device).stream());
  return StreamOf(stream, place.GetDeviceId());
}

void RunFaulty(Work&& work, const std::vector<const Fault*>& faults, const Work& honest, const Stream& stream) {
  const auto apply = [&](Stage stage) {
    for (const Fault* fault : faults)
      if (fault->kind->stage == stage && fault->kind->apply) {
        if (stage == Stage::kStored) Finish(stream);
        fault->kind->apply(work, *fault);
      }
  };
  // A kernel computes once, or it would update its state twice. Its own fault comes before one of `*`.
  const Fault* instead = nullptr;
  for (const Fault* fault : faults)
    if (fault->kind->stage == Stage::kInstead && (!instead || instead->op == "*")) instead = fault;
  apply(Stage::kBefore);
  instead ? instead->kind->apply(work, *instead) : work.Compute();
  apply(Stage::kAfter);
  work.RoundOutputs();
  apply(Stage::kRounded);
  for (size_t i = 0; i < work.outputs.size(); ++i)
    for (size_t j = 0; j < work.outputs[i].size(); ++j)
      CountChanged(Differences(work.outputs[i][j], honest.outputs[i][j]));
  Later(stream, work.StoreOutputs());
  apply(Stage::kStored);
}

}  // namespace

std::vector<Fault>& PlantedFaults() {
  static auto& none = *new std::vector<Fault>;
  if (!state.faults && getenv("PARITY_SIM_FAULTS")) state.faults = ParseFaults(Setting("PARITY_SIM_FAULTS"));
  return state.faults ? *state.faults : none;
}

// A kernel computes at once, since Paddle needs its shapes and its exceptions. Only its writes wait in the stream.
void Launch(const Call& call) {
  const std::lock_guard lock(DeviceMutex());
  std::vector<Fault>& planted = PlantedFaults();
  Log(call.kernel);
  std::vector<const Fault*> striking;
  for (Fault& fault : planted)
    if (fault.Strikes(call)) striking.push_back(&fault);
  Tick();
  const Stream stream = StreamOfCall(call);
  const auto waits = [](const Fault* fault) { return strcmp(fault->kind->name, "no_wait") != 0; };
  if (std::all_of(striking.begin(), striking.end(), waits)) Finish(stream);
  else CountChanged(!stream->tasks.empty());
  for (const Fault* fault : striking)  // It waits for the usual stream, whichever it was given.
    if (!waits(fault) && fault->Number("usual_stream")) Finish(StreamOf(nullptr, stream->card));

  // Drawn from the device's generator, so that `paddle.seed` and the saved random state govern it.
  const uint64_t seed = call.kernel.Draws() ? call.device.GetGenerator()->Random64() : 0;
  Work honest(call, seed);
  try {
    honest.Compute();
  } catch (const std::exception&) {
    if (striking.empty()) throw;  // otherwise the faulty run decides whether the call is refused
  }
  honest.RoundOutputs();
  if (striking.empty()) Later(stream, honest.StoreOutputs());
  else RunFaulty(Work(call, seed), striking, honest, stream);
  for (const Fault& fault : planted)
    if (fault.kind->watch) Finish(stream), fault.kind->watch(call);
}

void CountChanged(int64_t elements) { state.changed += elements; }

// Replaces the planted faults. Returns null, or why the text was refused, in which case nothing has changed.
extern "C" const char* parity_sim_set_faults(const char* text) {
  static std::string error;
  const std::lock_guard lock(DeviceMutex());
  try {
    state.faults = ParseFaults(text ? text : "");
    return nullptr;
  } catch (const std::exception& refusal) {
    error = refusal.what();
    return error.c_str();
  }
}

// How many stored elements the faults have changed since the last call of this function.
extern "C" int64_t parity_sim_take_changed() {
  const std::lock_guard lock(DeviceMutex());
  return std::exchange(state.changed, 0);
}

}  // namespace sim
