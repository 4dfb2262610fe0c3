#include "streams.h"

#include <unistd.h>

#include <set>
#include <thread>

struct C_Stream_st {
  sim::Stream queue;
};

struct C_Event_st {
  std::shared_ptr<sim::Mark> mark = std::make_shared<sim::Mark>();  // of its latest record
  sim::Stream inherited;  // from the event that lay in the pool before it
  bool was_done = false;
};

namespace sim {
namespace {

constexpr int kPollsToFinish = 4;

auto& streams = *new std::vector<Stream>;
auto& events = *new std::set<C_Event>;
Stream& pooled_stream = *new Stream;
int64_t now = 0;

uint64_t ScheduleSeed() {
  const std::string text = Setting("PARITY_SIM_SCHEDULE");
  return text.empty() ? 0 : ParseNumber(text, "PARITY_SIM_SCHEDULE");
}

int64_t DueTick() {
  static uint64_t draws = 0;
  static const uint64_t seed = ScheduleSeed();
  const int power = Scramble(seed << 32 ^ ++draws) % 8;
  return !seed || power == 7 ? INT64_MAX : now + (1 << power) - 1;
}

Stream FirstStream(int card) {
  for (const Stream& stream : streams)
    if (stream->card == card) return stream;
  return streams.emplace_back(new Queue{card});
}

// A program that polls must see its work finish in the end, though not at the first time of asking.
bool Poll(const Mark& mark) {
  if (!mark.queue || mark.queue->finished >= mark.position) return true;
  return ++mark.queue->polls >= kPollsToFinish && Advance(mark, false);
}

void Record(const Entry& entry, C_Stream stream, C_Event event) {
  static std::thread::id last_thread = std::this_thread::get_id();
  const bool follows_other_thread = std::exchange(last_thread, std::this_thread::get_id()) != std::this_thread::get_id();
  if (entry.Has("skipped") || (entry.Has("keeps_first") && event->mark->queue)) return;
  if (entry.Has("unlocked") && follows_other_thread) return;
  *event->mark = EndOf(entry.Has("stale_stream") && event->inherited ? event->inherited : StreamOf(stream, entry.card));
  if (entry.Has("skips_waits")) event->mark->position = event->mark->queue->own_work;
}

void WaitForEvent(const Entry& entry, C_Stream stream, C_Event event) {
  const bool is_repeated = std::exchange(StreamOf(stream, entry.card)->last_awaited, event) == event;
  if (entry.Has("skipped") || (entry.Has("once") && is_repeated)) return;
  const auto mark = entry.Has("latest_record") ? event->mark : std::make_shared<Mark>(*event->mark);
  const Stream waiting = StreamOf(stream, entry.card);
  if (entry.Has("last_only") && !waiting->tasks.empty() && waiting->after_last_wait == EndOf(waiting).position)
    waiting->tasks.back().first = [](bool) { return true; };
  Enqueue(waiting, [mark](bool may_block) { return Advance(*mark, may_block); });
  waiting->after_last_wait = EndOf(waiting).position;
}

C_Event NewEvent(const Entry& entry) {
  static auto& marks = *new std::map<size_t, std::shared_ptr<Mark>>;
  static size_t made = 0;
  const C_Event event = *events.insert(new C_Event_st).first;
  event->inherited = std::exchange(pooled_stream, nullptr);
  if (const Fault* ring = entry.Has("ring"))
    event->mark = marks.emplace(made++ % size_t(ring->Number("size")), event->mark).first->second;
  return event;
}

}  // namespace

Stream StreamOf(C_Stream stream, int card) { return stream ? stream->queue : FirstStream(card); }

Stream StreamFor(const Entry& entry, C_Stream stream) {
  return StreamOf(entry.Has("wrong_stream") ? nullptr : stream, entry.card);
}

Mark EndOf(const Stream& stream) { return {stream, stream->finished + stream->tasks.size()}; }

void Enqueue(const Stream& stream, Task task) {
  stream->tasks.emplace_back(std::move(task), DueTick());
  stream->polls = 0;
}

void Later(const Stream& stream, std::function<void()> work) {
  Enqueue(stream, [work = std::move(work)](bool) { return work(), true; });
  stream->own_work = EndOf(stream).position;
}

bool Advance(const Mark& mark, bool may_block) {
  // Only a planted fault can make a stream wait for itself.
  if (!mark.queue || mark.queue->is_advancing) return true;
  Queue& queue = *mark.queue;
  const std::shared_ptr<void> at_exit(nullptr, [&](void*) { queue.is_advancing = false; });
  queue.is_advancing = true;
  for (; queue.finished < mark.position; queue.tasks.pop_front(), ++queue.finished)
    if (!queue.tasks.front().first(may_block)) return false;
  return true;
}

void FinishCard(int card) {
  for (const Stream& stream : streams)
    if (stream->card == card) Finish(stream);
}

void Tick() {
  ++now;
  for (const Stream& stream : streams)
    while (!stream->tasks.empty() && stream->tasks.front().second <= now)
      if (!Advance({stream, stream->finished + 1}, false)) break;
}

void DescribeStreams(C_DeviceInterface& api) {
  api.create_stream = [](const C_Device card, C_Stream* stream) {
    return Enter({"create_stream", card->id},
                 [&](Entry&) { *stream = new C_Stream_st{streams.emplace_back(new Queue{card->id})}; });
  };
  api.destroy_stream = [](const C_Device card, C_Stream stream) {
    return Enter({"destroy_stream", card->id}, [&](Entry& entry) {
      if (stream && entry.Has("drops_work"))
        for (auto& [task, due] : stream->queue->tasks) task = [](bool) { return true; };
      // Paddle's allocator goes on recording events in it, so the handle stays valid.
      if (stream) Advance(EndOf(stream->queue), false);
    });
  };
  api.synchronize_stream = [](const C_Device card, C_Stream stream) {
    return Enter({"synchronize_stream", card->id}, [&](Entry& entry) {
      if (!entry.Has("skipped")) Finish(StreamOf(stream, card->id));
    });
  };
  api.synchronize_device = [](const C_Device card) {
    return Enter({"synchronize_device", card->id}, [&](Entry& entry) {
      if (!entry.Has("skipped") && !(entry.Has("one_thread") && gettid() != getpid())) FinishCard(card->id);
    });
  };
  api.query_stream = [](const C_Device card, C_Stream stream) {
    return Enter({"query_stream", card->id},
                 [&](Entry& entry) { return entry.Has("skipped") || Poll(EndOf(StreamOf(stream, card->id))); });
  };
  api.create_event = [](const C_Device card, C_Event* event) {
    return Enter({"create_event", card->id}, [&](Entry& entry) { *event = NewEvent(entry); });
  };
  api.destroy_event = [](const C_Device card, C_Event event) {
    return Enter({"destroy_event", card->id}, [&](Entry& entry) {
      if (!event) return;
      pooled_stream = event->mark->queue;
      events.erase(event);
      if (entry.Has("erases_others"))
        for (const C_Event other : events) *other->mark = {};
      delete event;
    });
  };
  api.record_event = [](const C_Device card, C_Stream stream, C_Event event) {
    return Enter({"record_event", card->id}, [&](Entry& entry) { Record(entry, stream, event); });
  };
  api.stream_wait_event = [](const C_Device card, C_Stream stream, C_Event event) {
    return Enter({"stream_wait_event", card->id}, [&](Entry& entry) { WaitForEvent(entry, stream, event); });
  };
  api.synchronize_event = [](const C_Device card, C_Event event) {
    return Enter({"synchronize_event", card->id}, [&](Entry& entry) {
      if (!entry.Has("skipped")) Advance(*event->mark);
    });
  };
  api.query_event = [](const C_Device card, C_Event event) {
    return Enter({"query_event", card->id}, [&](Entry& entry) {
      if (entry.Has("skipped") || (entry.Has("stays_done") && event->was_done)) return true;
      return event->was_done = (entry.Has("blocks") ? Advance(*event->mark) : Poll(*event->mark));
    });
  };
}

}  // namespace sim
