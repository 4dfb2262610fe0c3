// Copies. A blocking one waits for no stream, since that is Paddle's part. The others take their turn in one.
#include <unistd.h>

#include <optional>

#include "streams.h"

namespace sim {
namespace {

constexpr int kHost = -1;

struct Copy {
  int to_card, from_card;
  void* to;
  const void* from;
  size_t bytes;
};

// Launches and entries take turns here, so a race is played by a change between two threads, of which neither is the first.
bool FollowsAnotherThread() {
  static pid_t last = getpid();
  const pid_t before = std::exchange(last, gettid());
  return before != last && before != getpid() && last != getpid();
}

// The copy that an entry really makes, given its faults.
Copy AsMade(const Entry& entry, Copy copy) {
  RequireContext();
  if (copy.to_card != kHost) RequireOnCard(copy.to, copy.bytes, copy.to_card);
  if (copy.from_card != kHost) RequireOnCard(copy.from, copy.bytes, copy.from_card);
  const bool is_on_first_card = std::max(copy.to_card, copy.from_card) == 0;
  copy.bytes = entry.Has("first_card") && !is_on_first_card ? 0 : entry.Handled(copy.bytes);
  if (entry.Has("unlocked") && FollowsAnotherThread()) copy.bytes = 0;
  const auto aligned = [](const void* address) { return reinterpret_cast<void*>(uintptr_t(address) & ~uintptr_t{15}); };
  if (entry.Has("aligned") && copy.from_card == kHost) copy.to = aligned(copy.to);
  if (entry.Has("aligned") && copy.from_card != kHost) copy.from = aligned(copy.from);
  return copy;
}

void Make(const Copy& copy, bool overruns) {
  memmove(copy.to, copy.from, copy.bytes);
  if (overruns) static_cast<char*>(copy.to)[copy.bytes] = 0;
}

C_Status CopyNow(const char* name, const Copy& copy) {
  return Enter({name, std::max(copy.to_card, copy.from_card), copy.bytes},
               [&](Entry& entry) { Make(AsMade(entry, copy), entry.Has("out_of_bounds")); });
}

// As on CUDA, the host's memory is done with before the call returns: a source is staged, and a destination written.
C_Status CopyLater(const char* name, C_Stream stream, const Copy& asked) {
  return Enter({name, std::max(asked.to_card, asked.from_card), asked.bytes}, [&](Entry& entry) {
    static auto& shared_staging = *new std::shared_ptr(std::make_shared<std::string>());
    const Copy copy = AsMade(entry, asked);
    std::shared_ptr<std::string> staging;
    if ((copy.from_card == kHost && !entry.Has("unstaged")) || entry.Has("no_wait")) {
      staging = entry.Has("shared_staging") ? shared_staging : std::make_shared<std::string>();
      staging->replace(0, copy.bytes, static_cast<const char*>(copy.from), copy.bytes);
    }
    Later(StreamFor(entry, stream), [copy, staging, overruns = bool(entry.Has("out_of_bounds"))] {
      Make({copy.to_card, copy.from_card, copy.to, staging ? staging->data() : copy.from, copy.bytes}, overruns);
    });
    if (copy.to_card == kHost && !entry.Has("late")) Finish(StreamFor(entry, stream));
  });
}

}  // namespace

void DescribeCopies(C_DeviceInterface& api) {
  api.memory_copy_h2d = [](const C_Device card, auto... copy) {
    return CopyNow("memory_copy_h2d", {card->id, kHost, copy...});
  };
  api.memory_copy_d2h = [](const C_Device card, auto... copy) {
    return CopyNow("memory_copy_d2h", {kHost, card->id, copy...});
  };
  api.memory_copy_d2d = [](const C_Device card, auto... copy) {
    return CopyNow("memory_copy_d2d", {card->id, card->id, copy...});
  };
  api.memory_copy_p2p = [](const C_Device to, const C_Device from, auto... copy) {
    return CopyNow("memory_copy_p2p", {to->id, from->id, copy...});
  };
  api.async_memory_copy_h2d = [](const C_Device card, C_Stream stream, auto... copy) {
    return CopyLater("async_memory_copy_h2d", stream, {card->id, kHost, copy...});
  };
  api.async_memory_copy_d2h = [](const C_Device card, C_Stream stream, auto... copy) {
    return CopyLater("async_memory_copy_d2h", stream, {kHost, card->id, copy...});
  };
  api.async_memory_copy_d2d = [](const C_Device card, C_Stream stream, auto... copy) {
    return CopyLater("async_memory_copy_d2d", stream, {card->id, card->id, copy...});
  };
  api.async_memory_copy_p2p = [](const C_Device to, const C_Device from, C_Stream stream, auto... copy) {
    return CopyLater("async_memory_copy_p2p", stream, {to->id, from->id, copy...});
  };
}

}  // namespace sim
