#include "entry.h"

#include <unistd.h>

#include <csignal>

#include "streams.h"

namespace sim {
namespace {

#define COPIES "memory_copy_h2d memory_copy_d2h memory_copy_d2d memory_copy_p2p "
#define ASYNC_COPIES "async_memory_copy_h2d async_memory_copy_d2h async_memory_copy_d2d async_memory_copy_p2p "
#define WAITS "stream_wait_event synchronize_stream synchronize_event synchronize_device query_stream query_event "
#define REDUCTIONS "xccl_all_reduce xccl_reduce xccl_reduce_scatter "
#define SENDING REDUCTIONS "xccl_broadcast xccl_all_gather xccl_all_to_all xccl_send "
#define COLLECTIVES SENDING "xccl_recv "
#define ENTRIES                                                                                     \
  COPIES ASYNC_COPIES WAITS COLLECTIVES "set_device record_event create_event destroy_event destroy_stream " \
                                        "xccl_comm_init_rank device_memory_allocate device_memory_deallocate"

Kind OfEntries(const char* name, const char* entries, const char* options = "") {
  return {name, options, Stage::kRuntime, nullptr, entries};
}

// Each acts in the entries that it lists, which ask for it by name.
const bool kRuntimeKinds = AddKinds({
    OfEntries("crash", ENTRIES),
    OfEntries("hang", ENTRIES),
    OfEntries("raise", ENTRIES),
    OfEntries("exit", ENTRIES),
    OfEntries("skipped", COPIES ASYNC_COPIES WAITS COLLECTIVES "set_device record_event device_memory_deallocate"),
    OfEntries("tail", COPIES ASYNC_COPIES COLLECTIVES, "tile=32"),
    OfEntries("cut_short", COPIES ASYNC_COPIES COLLECTIVES, "size=67108864"),
    OfEntries("last_chunk", COPIES ASYNC_COPIES, "size=2097152"),
    OfEntries("out_of_bounds", COPIES ASYNC_COPIES REDUCTIONS "xccl_broadcast xccl_all_gather xccl_all_to_all xccl_recv"),
    OfEntries("aligned", COPIES ASYNC_COPIES),
    OfEntries("first_card", COPIES ASYNC_COPIES),
    OfEntries("late", "async_memory_copy_d2h"),
    OfEntries("unstaged", "async_memory_copy_h2d"),
    OfEntries("shared_staging", "async_memory_copy_h2d"),
    OfEntries("wrong_stream", "async_memory_copy_h2d async_memory_copy_d2h async_memory_copy_d2d " COLLECTIVES),
    OfEntries("no_wait", "async_memory_copy_d2h async_memory_copy_d2d " COLLECTIVES),
    OfEntries("keeps_first", "record_event"),
    OfEntries("stale_stream", "record_event"),
    OfEntries("unlocked", "record_event " COPIES),
    OfEntries("skips_waits", "record_event"),
    OfEntries("latest_record", "stream_wait_event"),
    OfEntries("once", "stream_wait_event"),
    OfEntries("last_only", "stream_wait_event"),
    OfEntries("ring", "create_event", "size=64"),
    OfEntries("stays_done", "query_event"),
    OfEntries("drops_work", "destroy_stream"),
    OfEntries("erases_others", "destroy_event"),
    OfEntries("blocks", "query_event"),
    OfEntries("one_thread", "set_device synchronize_device"),
    OfEntries("shared", "set_device"),
    OfEntries("overlap", "device_memory_allocate"),
    OfEntries("size_classes", "device_memory_allocate"),
    OfEntries("claims_success", "device_memory_allocate"),
    OfEntries("stays_full", "device_memory_allocate"),
    OfEntries("other_reduction", REDUCTIONS),
    OfEntries("integer_via_float", REDUCTIONS),
    OfEntries("half_inside", REDUCTIONS),
    OfEntries("scale", REDUCTIONS, "factor=2"),
    OfEntries("own_order", "xccl_all_reduce"),
    OfEntries("shared_workspace", "xccl_all_reduce"),
    OfEntries("first_root", "xccl_broadcast xccl_reduce"),
    OfEntries("masked", "xccl_broadcast"),
    OfEntries("reversed", "xccl_all_gather xccl_all_to_all xccl_reduce_scatter"),
    OfEntries("refuses_empty", "xccl_all_to_all"),
    OfEntries("rank_as_card", "xccl_comm_init_rank"),
});

}  // namespace

bool IsEntry(const std::string& name) { return OneOf(name, ENTRIES); }

void Entry::Begin() {
  Tick();
  try {
    for (Fault& fault : PlantedFaults()) {
      const bool is_here = fault.op == name && (fault.dtype.empty() || fault.dtype == dtype);
      if (is_here && (fault.Text("op").empty() || fault.Text("op") == op) && fault.Strikes(card, size))
        faults.push_back(fault);
    }
  } catch (const std::invalid_argument&) {
    // The next launch says what is wrong with the text. An entry could only say that it failed.
  }
  CountChanged(faults.size());
  if (Has("crash")) raise(SIGSEGV);
  if (Has("exit")) _exit(255);
  if (Has("raise")) Fail("the device refused the call");
  while (Has("hang")) pause();
}

const Fault* Entry::Has(const char* kind) const {
  for (const Fault& fault : faults)
    if (!strcmp(fault.kind->name, kind)) return &fault;
  return nullptr;
}

size_t Entry::Handled(size_t count) const {
  if (const Fault* tail = Has("tail"); tail && count > tail->Number("tile")) count -= count % size_t(tail->Number("tile"));
  if (const Fault* limit = Has("cut_short")) count = std::min<size_t>(count, limit->Number("size"));
  if (const Fault* chunk = Has("last_chunk"); chunk && count && count % size_t(chunk->Number("size")) == 0)
    count -= chunk->Number("size");
  return Has("skipped") ? 0 : count;
}

}  // namespace sim
