// Each card's memory. It lies in the host's, but a block belongs to one card, and a card can run out.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>

#include "streams.h"

namespace sim {
namespace {

struct Allocated {
  size_t bytes;
  int card;
  bool overlaps, is_pooled;
};

auto& allocated = *new std::map<const char*, Allocated>;
auto& bytes_in_use = *new std::map<int, size_t>;
bool has_refused = false;

size_t PageBytes() { return sysconf(_SC_PAGESIZE); }
size_t CardBytes() { return std::max(size_t{16} << 30, sysconf(_SC_PHYS_PAGES) * PageBytes()); }

// Puts the start of `file` in place of the block's last whole page, or with no file, fresh memory.
void MapLastPage(void* memory, size_t bytes, int file) {
  mmap(static_cast<char*>(memory) + (bytes / PageBytes() - 1) * PageBytes(), PageBytes(), PROT_READ | PROT_WRITE,
       MAP_FIXED | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED), file, 0);
}

// A pool that files a free block under the power of two below its size, and then takes it for any size of that class.
auto& size_classes = *new std::map<int, std::vector<void*>>;

void* FromPool(size_t bytes) {
  static char* unused = static_cast<char*>(
      mmap(nullptr, CardBytes() * 4, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::vector<void*>& freed = size_classes[std::ilogb(bytes)];
  if (freed.empty()) return std::exchange(unused, unused + bytes);
  void* memory = freed.back();
  return freed.pop_back(), memory;
}

bool Allocate(const Entry& entry, void** memory) {
  RequireContext();
  const bool overlaps = entry.Has("overlap") && entry.size >= PageBytes();
  const bool fits = entry.size <= CardBytes() - bytes_in_use[entry.card] && !(has_refused && entry.Has("stays_full"));
  const bool is_pooled = entry.Has("size_classes");
  if (fits && is_pooled) {
    *memory = FromPool(entry.size);
  } else if (!fits || posix_memalign(memory, overlaps ? PageBytes() : 64, entry.size)) {
    has_refused = entry.Has("stays_full");
    *memory = reinterpret_cast<void*>(PageBytes());
    return entry.Has("claims_success");
  }
  if (overlaps) {
    static const int common_page = memfd_create("sim", MFD_CLOEXEC);
    if (ftruncate(common_page, PageBytes()) == 0) MapLastPage(*memory, entry.size, common_page);
  }
  allocated[static_cast<char*>(*memory)] = {entry.size, entry.card, overlaps, is_pooled};
  bytes_in_use[entry.card] += entry.size;
  return true;
}

// As on CUDA, the card first finishes its work, and so does any other that may be copying from the block.
void Deallocate(const Entry& entry, void* memory) {
  const auto block = allocated.find(static_cast<char*>(memory));
  if (block == allocated.end() || entry.Has("skipped")) return;
  for (const auto& [card, unused] : bytes_in_use) FinishCard(card);
  if (block->second.overlaps) MapLastPage(memory, block->second.bytes, -1);
  bytes_in_use[block->second.card] -= block->second.bytes;
  block->second.is_pooled ? size_classes[std::ilogb(block->second.bytes)].push_back(memory) : free(memory);
  allocated.erase(block);
}

}  // namespace

void RequireOnCard(const void* memory, size_t bytes, int card) {
  const char* start = static_cast<const char*>(memory);
  auto block = allocated.upper_bound(start);
  if (bytes && (block-- == allocated.begin() || block->second.card != card ||
                start + bytes > block->first + block->second.bytes))
    Fail("an address is not in the memory of card " + std::to_string(card));
}

void DescribeMemory(C_DeviceInterface& api) {
  api.device_memory_allocate = [](const C_Device card, void** memory, size_t bytes) {
    return Enter({"device_memory_allocate", card->id, bytes}, [&](Entry& entry) { return Allocate(entry, memory); });
  };
  api.device_memory_deallocate = [](const C_Device card, void* memory, size_t bytes) {
    return Enter({"device_memory_deallocate", card->id, bytes}, [&](Entry& entry) { Deallocate(entry, memory); });
  };
  api.device_memory_set = [](const C_Device card, void* memory, unsigned char value, size_t bytes) {
    return Enter({"device_memory_set", card->id}, [&](Entry&) { FinishCard(card->id), memset(memory, value, bytes); });
  };
  api.host_memory_allocate = [](const C_Device, void** memory, size_t bytes) {
    return posix_memalign(memory, 64, bytes) == 0 ? C_SUCCESS : C_FAILED;
  };
  api.host_memory_deallocate = [](const C_Device, void* memory, size_t) { return free(memory), C_SUCCESS; };
  api.device_memory_stats = [](const C_Device card, size_t* total, size_t* free) {
    const std::lock_guard lock(DeviceMutex());
    return *total = CardBytes(), *free = *total - bytes_in_use[card->id], C_SUCCESS;
  };
  api.device_min_chunk_size = [](const C_Device, size_t* bytes) { return *bytes = 256, C_SUCCESS; };
  // Otherwise Paddle starts by reserving nearly all that the card claims to have.
  api.device_max_chunk_size = api.device_init_alloc_size =
      api.device_realloc_size = [](const C_Device, size_t* bytes) { return *bytes = size_t{32} << 20, C_SUCCESS; };
}

}  // namespace sim
