// Streams. Work waits in a queue until something waits for it, which is the latest that hardware may finish it. So a
// missing wait reads stale memory every time, on a machine of any speed.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "entry.h"

namespace sim {

// It returns whether it has finished. Unless it `may_block`, it does not wait for another process.
using Task = std::function<bool(bool may_block)>;

struct Queue {
  int card;
  std::deque<std::pair<Task, int64_t>> tasks;  // each with the tick at which it finishes unasked
  uint64_t finished = 0, own_work = 0;  // The second is the position after the last task that is no wait.
  const void* last_awaited = nullptr;
  uint64_t after_last_wait = 0;  // a position
  int polls = 0;
  bool is_advancing = false;
};

// A point in a stream's work.
struct Mark {
  std::shared_ptr<Queue> queue;
  uint64_t position = 0;
};

using Stream = std::shared_ptr<Queue>;

Stream StreamOf(C_Stream stream, int card);
Stream StreamFor(const Entry& entry, C_Stream stream);  // the one that the entry's faults make it use
Mark EndOf(const Stream& stream);

void Enqueue(const Stream& stream, Task task);
void Later(const Stream& stream, std::function<void()> work);
bool Advance(const Mark& mark, bool may_block = true);
inline void Finish(const Stream& stream) { Advance(EndOf(stream)); }
void FinishCard(int card);

// Time passes in calls of the runtime. Under `PARITY_SIM_SCHEDULE`, work also finishes after a seeded number of them.
void Tick();

}  // namespace sim
