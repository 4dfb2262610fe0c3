// The cards, and which of them each thread works on.
#include <thread>

#include "entry.h"

namespace sim {
namespace {

size_t card_count = 1;
thread_local int card_of_thread = 0;
int card_of_process = -1;  // takes its place where a fault has the threads share one
std::thread::id only_thread_with_context;

void SetCard(const Entry& entry) {
  if (!entry.Has("one_thread")) only_thread_with_context = {};
  else if (only_thread_with_context == std::thread::id()) only_thread_with_context = std::this_thread::get_id();
  card_of_process = entry.Has("shared") ? entry.card : -1;
  if (!entry.Has("skipped")) card_of_thread = entry.card;
}

}  // namespace

int CurrentCard() { return card_of_process < 0 ? card_of_thread : card_of_process; }

void RequireContext() {
  if (only_thread_with_context != std::thread::id() && only_thread_with_context != std::this_thread::get_id())
    Fail("this thread has no context");
}

void DescribeCards(C_DeviceInterface& api) {
  const double cards = ParseNumber(Setting("PARITY_SIM_DEVICES", "1"), "PARITY_SIM_DEVICES");
  if (!(cards >= 0 && cards <= 64) || cards != static_cast<int>(cards))
    Fail("PARITY_SIM_DEVICES must be a whole number from 0 to 64");
  card_count = cards;

  api.initialize = api.finalize = [] { return C_SUCCESS; };
  api.init_device = api.deinit_device = [](const C_Device) { return C_SUCCESS; };
  api.set_device = [](const C_Device card) { return Enter({"set_device", card->id}, SetCard); };
  api.get_device = [](const C_Device card) { return card->id = CurrentCard(), C_SUCCESS; };
  api.get_device_count = [](size_t* count) { return *count = card_count, C_SUCCESS; };
  api.get_device_list = [](size_t* ids) {
    for (size_t id = 0; id < card_count; ++id) ids[id] = id;
    return C_SUCCESS;
  };
}

}  // namespace sim
