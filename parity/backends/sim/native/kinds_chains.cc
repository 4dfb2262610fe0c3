// Faults that no single call shows: each needs a second reader, a second call or an alias.
#include <set>

#include "faults.h"

namespace sim {
namespace {

// A block of the device's memory. It is not kept alive, and is never taken for a later one at the same address.
using Block = std::weak_ptr<phi::Allocation>;
using ByIdentity = std::owner_less<Block>;
using Blocks = std::set<Block, ByIdentity>;

template <typename Arguments>
Blocks BlocksOf(const Arguments& arguments) {
  Blocks blocks;
  for (const auto& list : arguments)
    for (const DenseTensor* tensor : list)
      if (HasData(tensor)) blocks.insert(MemoryOf(*tensor));
  return blocks;
}

const DenseTensor* MainOutput(const Call& call) {
  return call.outputs[0].empty() || !HasData(call.outputs[0][0]) ? nullptr : call.outputs[0][0];
}

// The results of the last launch. A fusion joins only neighbours, and a gradient kernel to nothing.
Blocks& just_computed = *new Blocks;

void WatchResults(const Call& call) {
  just_computed = call.kernel.IsGradient() ? Blocks{} : BlocksOf(call.outputs);
  for (const Block& block : BlocksOf(call.inputs)) just_computed.erase(block);  // it was in place
}

// Fuses with the kernel before it, so that the tensor between them is never stored. A second reader gets zeros.
void FuseAway(Work& work, const Fault&) {
  const Blocks results = BlocksOf(work.call.outputs);
  for (const Block& block : BlocksOf(work.call.inputs))
    if (just_computed.count(block) && !results.count(block)) {
      memset(block.lock()->ptr(), 0, block.lock()->size());
      CountChanged(1);
    }
}

// The results that will be freed after their first reader, and those that have been.
Blocks &unread = *new Blocks, &freed = *new Blocks;

void FreeEarly(Work& work, const Fault&) {
  const DenseTensor* output = MainOutput(work.call);
  if (output && !BlocksOf(work.call.inputs).count(MemoryOf(*output))) unread.insert(MemoryOf(*output));
}

// The next launch gets each freed block for its result.
void ReuseFreed(const Call& call) {
  const Blocks inputs = BlocksOf(call.inputs), results = BlocksOf(call.outputs);
  if (const DenseTensor* output = MainOutput(call))
    for (const Block& block : std::exchange(freed, {}))
      if (const auto memory = block.lock(); memory && !results.count(block)) {
        memcpy(memory->ptr(), MemoryOf(*output)->ptr(), std::min(memory->size(), MemoryOf(*output)->size()));
        CountChanged(1);
      }
  for (const Block& block : inputs)
    if (!results.count(block) && unread.erase(block)) freed.insert(block);
  for (auto block = unread.begin(); block != unread.end();) block = block->expired() ? unread.erase(block) : ++block;
}

// How many elements a launch was planned for, by the memory of its last input, as if that were a weight.
auto& plans = *new std::map<Block, std::map<std::string, int64_t>, ByIdentity>;

void UseStalePlan(Work& work, const Fault& fault) {
  const DenseTensor* key = nullptr;
  for (const auto& list : work.call.inputs)
    for (const DenseTensor* input : list) key = HasData(input) ? input : key;
  if (!key) return;
  for (auto plan = plans.begin(); plan != plans.end();) plan = plan->first.expired() ? plans.erase(plan) : ++plan;
  for (DenseTensor* twin : fault.Targets(work)) {
    const int64_t planned = plans[MemoryOf(*key)].try_emplace(work.kernel.op, twin->numel()).first->second;
    return Edit(twin, [&](double x, int64_t i) { return i < planned ? x : 0; });
  }
}

// An in-place call gives its tensor new memory, so that whatever shares the old sees no write.
void MissAlias(Work& work, const Fault&) {
  DenseTensor* output = work.call.outputs[0].empty() ? nullptr : work.call.outputs[0][0];
  if (!HasData(output) || !BlocksOf(work.call.inputs).count(MemoryOf(*output))) return;
  DenseTensor own;
  own.Resize({static_cast<int64_t>(MemoryOf(*output)->size())});
  memcpy(AllocateUnlocked(work.call.device, &own, DataType::UINT8), MemoryOf(*output)->ptr(), own.numel());
  CountChanged(MemoryOf(*output).use_count() > 1);
  const_cast<Memory&>(MemoryOf(*output)) = MemoryOf(own);
}

const bool kChainKinds = AddKinds({
    {"fused_away", "", Stage::kStored, FuseAway, nullptr, WatchResults},
    {"reused_early", "", Stage::kStored, FreeEarly, nullptr, ReuseFreed},
    {"stale_plan", "", Stage::kAfter, UseStalePlan},
    {"missed_alias", "", Stage::kRounded, MissAlias},
});

}  // namespace
}  // namespace sim
