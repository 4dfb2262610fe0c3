// The runtime that Paddle loads: a device whose memory is the host's, and whose streams finish their work at once.
#include "kernels.h"
#include "paddle/phi/backends/device_ext.h"

namespace sim {
namespace {

size_t card_count = 1;
thread_local int current_card = 0;

void DescribeCards(C_DeviceInterface& api) {
  const auto succeed = [](auto...) { return C_SUCCESS; };
  api.initialize = api.finalize = [] { return C_SUCCESS; };
  api.init_device = api.deinit_device = api.synchronize_device = succeed;
  api.set_device = [](const C_Device card) { return current_card = card->id, C_SUCCESS; };
  api.get_device = [](const C_Device card) { return card->id = current_card, C_SUCCESS; };
  api.get_device_count = [](size_t* count) { return *count = card_count, C_SUCCESS; };
  api.get_device_list = [](size_t* ids) {
    for (size_t id = 0; id < card_count; ++id) ids[id] = id;
    return C_SUCCESS;
  };
  api.create_stream = [](const C_Device, C_Stream* stream) { return *stream = nullptr, C_SUCCESS; };
  api.create_event = [](const C_Device, C_Event* event) { return *event = nullptr, C_SUCCESS; };
  api.destroy_stream = api.synchronize_stream = api.query_stream = succeed;
  api.destroy_event = api.synchronize_event = api.query_event = succeed;
  api.record_event = api.stream_wait_event = succeed;
}

C_Status Move(void* to, const void* from, size_t bytes) { return memmove(to, from, bytes), C_SUCCESS; }

void DescribeMemory(C_DeviceInterface& api) {
  api.device_memory_allocate = api.host_memory_allocate = [](const C_Device, void** memory, size_t bytes) {
    return posix_memalign(memory, 64, bytes) == 0 ? C_SUCCESS : C_FAILED;
  };
  api.device_memory_deallocate =
      api.host_memory_deallocate = [](const C_Device, void* memory, size_t) { return free(memory), C_SUCCESS; };
  api.device_memory_set = [](const C_Device, void* memory, unsigned char value, size_t bytes) {
    return memset(memory, value, bytes), C_SUCCESS;
  };
  api.memory_copy_h2d = api.memory_copy_d2h =
      api.memory_copy_d2d = [](const C_Device, auto... copy) { return Move(copy...); };
  const auto move_after_two = [](auto, auto, auto... copy) { return Move(copy...); };
  api.async_memory_copy_h2d = api.async_memory_copy_d2h = api.async_memory_copy_d2d = move_after_two;
  api.memory_copy_p2p = move_after_two;
  api.async_memory_copy_p2p = [](const C_Device, const C_Device, C_Stream, auto... copy) { return Move(copy...); };
  api.device_memory_stats = [](const C_Device, size_t* total, size_t* free) {
    return *total = *free = size_t{16} << 30, C_SUCCESS;
  };
  api.device_min_chunk_size = [](const C_Device, size_t* bytes) { return *bytes = 256, C_SUCCESS; };
  // Otherwise Paddle starts by reserving nearly all that the card claims to have.
  api.device_max_chunk_size = api.device_init_alloc_size =
      api.device_realloc_size = [](const C_Device, size_t* bytes) { return *bytes = size_t{32} << 20, C_SUCCESS; };
}

}  // namespace
}  // namespace sim

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  static std::string type = sim::Setting("PARITY_SIM_TYPE", SIM_DEFAULT_TYPE), subtype = "sim";
  params->device_type = type.data();
  params->sub_device_type = subtype.data();

  const double cards = sim::ParseNumber(sim::Setting("PARITY_SIM_DEVICES", "1"), "PARITY_SIM_DEVICES");
  if (!(cards >= 0 && cards <= 64) || cards != static_cast<int>(cards))
    sim::Fail("PARITY_SIM_DEVICES must be a whole number from 0 to 64");
  sim::card_count = cards;

  C_DeviceInterface& api = *params->interface = {};
  api.size = sizeof api;
  sim::DescribeCards(api);
  sim::DescribeMemory(api);
  sim::RegisterKernels(type);
}
