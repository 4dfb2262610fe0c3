// What Paddle calls when it loads the plug-in.
#include "kernels.h"
#include "runtime/entry.h"

namespace sim {
namespace {

// Real plug-ins leave some entries null, and Paddle then does without them.
void LeaveOut(C_DeviceInterface& api, Names& names) {
  const auto leave_out = [&](const char* name, auto& entry) {
    if (const int at = IndexOf(names, name); at >= 0) entry = nullptr, names.erase(names.begin() + at);
  };
#define OPTIONAL_ENTRY(name) leave_out(#name, api.name)
  OPTIONAL_ENTRY(memory_copy_p2p), OPTIONAL_ENTRY(async_memory_copy_p2p);
  OPTIONAL_ENTRY(async_memory_copy_h2d), OPTIONAL_ENTRY(async_memory_copy_d2h), OPTIONAL_ENTRY(async_memory_copy_d2d);
  OPTIONAL_ENTRY(xccl_reduce), OPTIONAL_ENTRY(xccl_all_to_all), OPTIONAL_ENTRY(xccl_get_unique_id);
}

}  // namespace
}  // namespace sim

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  static std::string type = sim::Setting("PARITY_SIM_TYPE", SIM_DEFAULT_TYPE), subtype = "sim";
  params->device_type = type.data();
  params->sub_device_type = subtype.data();

  C_DeviceInterface& api = *params->interface = {};
  api.size = sizeof api;
  for (const auto describe :
       {sim::DescribeCards, sim::DescribeStreams, sim::DescribeMemory, sim::DescribeCopies, sim::DescribeCollectives})
    describe(api);
  sim::Names without = sim::Split(sim::Setting("PARITY_SIM_WITHOUT"), ',');
  sim::LeaveOut(api, without);
  sim::RegisterKernels(type, without);
}
