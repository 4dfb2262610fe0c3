// Faults in which memory a kernel reads and writes. Most work on elements of any dtype.
#include "faults.h"

namespace sim {
namespace {

// Element i takes the value that was at source(i), or zero where that is negative.
template <typename Source>
void Rearrange(DenseTensor& twin, Source source) {
  const size_t width = phi::SizeOf(twin.dtype());
  char* bytes = Elements<char>(twin);
  const std::vector<char> before(bytes, bytes + twin.numel() * width);
  for (int64_t i = 0, count = twin.numel(); i < count; ++i) {
    const int64_t from = source(i);
    from < 0 ? memset(bytes + i * width, 0, width) : memcpy(bytes + i * width, &before[from * width], width);
  }
}

// A tensor smaller than one tile takes another path, which is right.
void DropTail(Work& work, const Fault& fault) {
  const int64_t tile = fault.Number("tile");
  for (DenseTensor* twin : fault.Targets(work)) {
    const int64_t whole = twin->numel() / tile * tile;
    if (whole) Rearrange(*twin, [&](int64_t i) { return i < whole ? i : -1; });
  }
}

void WrapIndex(Work& work, const Fault& fault) {
  const int64_t size = fault.Number("size");
  for (DenseTensor* twin : fault.Targets(work)) Rearrange(*twin, [&](int64_t i) { return i % size; });
}

// Writes channels last where they should be first; a matrix, transposed.
void WriteWrongLayout(Work& work, const Fault& fault) {
  for (DenseTensor* twin : fault.Targets(work)) {
    if (twin->dims().size() < 2) continue;
    const int axis = twin->dims().size() == 2 ? 0 : 1;
    const int64_t channels = twin->dims()[axis], inner = Extent(*twin, axis + 1), span = channels * inner;
    Rearrange(*twin, [&](int64_t i) { return i / span * span + i % channels * inner + i % span / channels; });
  }
}

// Scales the last slice along an axis, in tensors of at least two dimensions that have several such slices.
template <int Axis>
void SpoilSlice(Work& work, const Fault& fault) {
  const double factor = fault.Number("factor");
  for (DenseTensor* twin : fault.Targets(work)) {
    if (twin->dims().size() < 2 || twin->dims()[Axis] < 2) continue;
    const int64_t count = twin->dims()[Axis], inner = Extent(*twin, Axis + 1);
    Edit(twin, [&](double x, int64_t i) { return i / inner % count == count - 1 ? x * factor : x; });
  }
}

// What an earlier kernel might have left in memory: between −1 and 1, and different at each call.
double Leftover(const Fault& fault, int64_t i) {
  return std::ldexp(static_cast<int64_t>(Scramble(fault.calls << 40 ^ i)), -63);
}

void LeaveLastUnwritten(Work& work, const Fault& fault) {
  for (DenseTensor* twin : fault.Targets(work))
    Edit(twin, [&](double x, int64_t i) { return i + 1 == twin->numel() ? Leftover(fault, i) : x; });
}

void LeaveZerosUnwritten(Work& work, const Fault& fault) {
  for (DenseTensor* twin : fault.Targets(work))
    Edit(twin, [&](double x, int64_t i) { return x == 0 ? Leftover(fault, i) : x; });
}

// Uses an input's first element as scratch space, unless the call is in place anyway.
void OverwriteInput(Work& work, const Fault& fault) {
  const int index = Position(work.kernel.inputs, fault.Text("input"));
  const DenseTensor* input = index < 0 || work.call.inputs[index].empty() ? nullptr : work.call.inputs[index][0];
  if (!HasData(input)) return;
  for (const auto& list : work.call.outputs)
    for (const DenseTensor* output : list)
      if (output && MemoryOf(*output) == MemoryOf(*input)) return;
  char* first = Elements<char>(*input);
  const size_t width = phi::SizeOf(input->dtype());
  const bool is_zero = std::all_of(first, first + width, [](char byte) { return byte == 0; });
  memset(first, 0, width);
  if (is_zero) IsReal(input->dtype()) ? first[width - 1] = 0x3c : first[0] = 1;
  CountChanged(1);
}

// A view's storage, read as though it were contiguous.
DenseTensor InStorageOrder(const DenseTensor& view) {
  const int64_t stored = (MemoryOf(view)->size() - view.meta().offset) / phi::SizeOf(view.dtype());
  if (stored < view.numel()) return Load(view);
  phi::DenseTensorMeta meta(view.dtype(), view.dims(), view.layout());
  meta.offset = view.meta().offset;
  return Load(DenseTensor(MemoryOf(view), meta));
}

// Paddle packs a view with `contiguous` just before it calls a kernel. So that the kernel can ignore the strides all
// the same, the storage of those views is kept, by the memory that they were packed into.
auto& packed_views = *new std::map<const void*, DenseTensor>;

void WatchViews(const Call& call) {
  if (call.kernel.op != "contiguous") return packed_views.clear();
  if (HasData(call.inputs[0][0])) packed_views[call.outputs[0][0]->data()] = InStorageOrder(*call.inputs[0][0]);
}

void IgnoreStrides(Work& work, const Fault&) {
  for (size_t i = 0; i < work.inputs.size(); ++i)
    for (size_t j = 0; j < work.inputs[i].size(); ++j) {
      const DenseTensor* input = work.call.inputs[i][j];
      if (!HasData(input)) continue;
      const auto view = packed_views.find(input->data());
      DenseTensor& twin = *work.inputs[i][j];
      if (!input->meta().is_contiguous()) twin = InStorageOrder(*input);
      else if (view != packed_views.end() && view->second.dims() == twin.dims() && view->second.dtype() == twin.dtype())
        twin = Load(view->second);
    }
}

void LeaveAllUnwritten(Work& work, const Fault&) { work.writes = false; }

// Really writes to the memory beside the first output, as a loop does that runs one element too far.
void WriteOutOfBounds(Work& work, const Fault& fault) {
  const DenseTensor* output = work.call.outputs[0].empty() ? nullptr : work.call.outputs[0][0];
  if (!HasData(output)) return;
  const int64_t width = phi::SizeOf(output->dtype()), by = fault.Number("by");
  memset(Elements<char>(*output) + (by < 0 ? by : output->numel()) * width, 0, std::abs(by) * width);
  CountChanged(std::abs(by));
}

// Takes a workspace from the device's allocator at each call, and never gives it back.
void Leak(Work& work, const Fault& fault) {
  DenseTensor* workspace = new DenseTensor;
  workspace->Resize({static_cast<int64_t>(fault.Number("bytes"))});
  AllocateUnlocked(work.call.device, workspace, DataType::UINT8);
  CountChanged(1);
}

const bool kMemoryKinds = AddKinds({
    {"tail", "tile=32", Stage::kAfter, DropTail},
    {"past_size", "size=1024", Stage::kAfter, WrapIndex},
    {"layout", "", Stage::kAfter, WriteWrongLayout},
    {"row", "factor=1.25", Stage::kAfter, SpoilSlice<0>},
    {"channel", "factor=1.25", Stage::kAfter, SpoilSlice<1>},
    {"uninitialised", "", Stage::kAfter, LeaveLastUnwritten},
    {"unwritten", "", Stage::kAfter, LeaveAllUnwritten},
    {"not_cleared", "", Stage::kAfter, LeaveZerosUnwritten},
    {"overwritten_input", "input=0", Stage::kRounded, OverwriteInput},
    {"out_of_bounds", "by=1", Stage::kStored, WriteOutOfBounds},
    {"no_wait", "usual_stream=0", Stage::kBefore, nullptr},  // Launch asks for it by name.
    {"leak", "bytes=256", Stage::kStored, Leak},
    {"ignored_stride", "", Stage::kBefore, IgnoreStrides, nullptr, WatchViews},
});

}  // namespace
}  // namespace sim
