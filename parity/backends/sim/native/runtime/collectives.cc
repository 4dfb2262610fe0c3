// The `xccl_*` entries. A call sends its inputs as soon as its stream has made them, so that no rank waits for one
// that is busy elsewhere. Its results are written only when the stream is waited for.
#include <unistd.h>

#include <random>

#include "mailbox.h"
#include "reductions.h"
#include "streams.h"

struct C_CCLComm_st {
  int rank, ranks, card;
  std::shared_ptr<sim::Mailbox> mailbox;
  int64_t collectives = 0;
  std::map<int, int64_t> sent, received;  // from point to point, by peer
};

namespace sim {
namespace {

constexpr size_t kNameBytes = 24;

// In the order of C_DataType, and of C_CCLReduceOp.
const std::pair<const char*, size_t> kWireTypes[] = {
    {"", 0},        {"bool", 1},    {"uint8", 1},    {"uint16", 2},    {"uint32", 4},     {"uint64", 8},
    {"int8", 1},    {"int16", 2},   {"int32", 4},    {"int64", 8},     {"float16", 2},    {"float32", 4},
    {"float64", 8}, {"bfloat16", 2}, {"complex64", 8}, {"complex128", 16},
};
const char* const kReductions[] = {"sum", "avg", "max", "min", "prod"};

// One rank's part in one call.
struct Exchange {
  Entry entry;
  C_CCLComm comm;
  Stream stream;
  size_t width;
  int64_t tag;

  Exchange(const Entry& entry, C_CCLComm comm, C_Stream given, C_DataType dtype, int64_t tag)
      : entry(entry), comm(comm), stream(StreamFor(entry, given)), width(kWireTypes[dtype].second), tag(tag) {}

  void Send(int peer, const void* buffer, size_t count, size_t offset = 0) const {
    if (!entry.Has("no_wait")) Finish(stream);
    const char* start = static_cast<const char*>(buffer) + offset * width;
    RequireOnCard(start, count * width, comm->card);
    std::string bytes(start, count * width);
    if (!strcmp(entry.name, "xccl_send")) {  // It writes no result, so its faults act on what it sends.
      const size_t kept = entry.Handled(count) * width;
      bytes.replace(kept, bytes.size() - kept, bytes.size() - kept, 0);
    }
    comm->mailbox->Send(peer, tag, bytes);
  }

  void SendToAll(const void* buffer, size_t count) const {
    for (int peer = 0; peer < comm->ranks; ++peer) Send(peer, buffer, count);
  }

  std::vector<int> Everyone() const {
    std::vector<int> peers(comm->ranks);
    for (int rank = 0; rank < comm->ranks; ++rank) peers[rank] = rank;
    return peers;
  }

  int Turned(int rank) const { return entry.Has("reversed") ? comm->ranks - 1 - rank : rank; }

  // Once these peers' messages are there, the stream writes what `combine` makes of them to the buffer.
  void Receive(std::vector<int> peers, void* buffer, size_t count, std::function<std::string(Parts&)> combine) const {
    RequireOnCard(buffer, count * width, comm->card);
    Enqueue(stream, [=, entry = entry, mailbox = comm->mailbox, tag = tag, width = width](bool may_block) {
      for (const int peer : peers)
        if (!mailbox->Has(peer, tag, may_block)) return false;
      Parts parts;
      for (const int peer : peers) parts.push_back(mailbox->Take(peer, tag));
      const std::string bytes = combine(parts);
      memcpy(buffer, bytes.data(), std::min(bytes.size(), entry.Handled(count) * width));
      if (entry.Has("out_of_bounds") && count) memset(static_cast<char*>(buffer) + count * width, 0, width);
      return true;
    });
  }

  void Receive(int peer, void* buffer, size_t count) const {
    Receive({peer}, buffer, count, [](Parts& parts) { return std::move(parts[0]); });
  }

  void ReceiveReduced(void* buffer, size_t count, C_DataType dtype, C_CCLReduceOp op) const {
    Receive(Everyone(), buffer, count, [=, entry = entry, rank = comm->rank](Parts& parts) {
      return Reduced(entry, parts, dtype, op, rank);
    });
  }
};

template <typename Body>
C_Status Collective(const char* name, C_CCLComm comm, C_Stream stream, size_t count, C_DataType dtype, const char* op,
                    Body body) {
  return Enter({name, comm->card, count, kWireTypes[dtype].first, op},
               [&](Entry& entry) { body(Exchange(entry, comm, stream, dtype, ++comm->collectives)); });
}

C_Status AllReduce(void* in, void* out, size_t count, C_DataType dtype, C_CCLReduceOp op, C_CCLComm comm, C_Stream stream) {
  return Collective("xccl_all_reduce", comm, stream, count, dtype, kReductions[op], [&](const Exchange& call) {
    static auto& workspace = *new std::string;
    call.SendToAll(in, count);
    if (!call.entry.Has("shared_workspace")) return call.ReceiveReduced(out, count, dtype, op);
    workspace.assign(static_cast<const char*>(in), count * call.width);
    call.Receive(call.Everyone(), out, count, [=, entry = call.entry](Parts& parts) {
      parts[comm->rank].replace(0, workspace.size(), workspace).resize(count * kWireTypes[dtype].second);
      return Reduced(entry, parts, dtype, op, comm->rank);
    });
  });
}

C_Status Reduce(void* in, void* out, size_t count, C_DataType dtype, C_CCLReduceOp op, size_t root, C_CCLComm comm,
                C_Stream stream) {
  return Collective("xccl_reduce", comm, stream, count, dtype, kReductions[op], [&](const Exchange& call) {
    if (call.entry.Has("first_root")) root = 0;
    call.Send(root, in, count);
    if (comm->rank == root) call.ReceiveReduced(out, count, dtype, op);
  });
}

C_Status ReduceScatter(void* in, void* out, size_t count, C_DataType dtype, C_CCLReduceOp op, C_CCLComm comm,
                       C_Stream stream) {
  return Collective("xccl_reduce_scatter", comm, stream, count, dtype, kReductions[op], [&](const Exchange& call) {
    for (const int peer : call.Everyone()) call.Send(peer, in, count, call.Turned(peer) * count);
    call.ReceiveReduced(out, count, dtype, op);
  });
}

C_Status Broadcast(void* buffer, size_t count, C_DataType dtype, size_t root, C_CCLComm comm, C_Stream stream) {
  return Collective("xccl_broadcast", comm, stream, count, dtype, "", [&](const Exchange& call) {
    if (call.entry.Has("first_root")) root = 0;
    if (comm->rank == root) call.SendToAll(buffer, count);
    if (!call.entry.Has("masked") || dtype != C_DataType::FLOAT32) return call.Receive(root, buffer, count);
    // As a sum in which the other ranks multiply what they hold by zero.
    call.Receive({int(root)}, buffer, count, [=](Parts& parts) {
      for (size_t i = 0; i < count; ++i)
        reinterpret_cast<float*>(parts[0].data())[i] += comm->rank == root ? 0 : 0 * static_cast<float*>(buffer)[i];
      return std::move(parts[0]);
    });
  });
}

C_Status AllGather(void* in, void* out, size_t count, C_DataType dtype, C_CCLComm comm, C_Stream stream) {
  return Collective("xccl_all_gather", comm, stream, count, dtype, "", [&](const Exchange& call) {
    call.SendToAll(in, count);
    for (const int peer : call.Everyone())
      call.Receive(peer, static_cast<char*>(out) + call.Turned(peer) * count * call.width, count);
  });
}

C_Status AllToAll(const void** in, const size_t* in_counts, const C_DataType* dtypes, void** out, const size_t* out_counts,
                  const C_DataType*, size_t, size_t ranks, C_CCLComm comm, C_Stream stream) {
  const size_t largest = *std::max_element(in_counts, in_counts + ranks);
  return Collective("xccl_all_to_all", comm, stream, largest, dtypes[0], "", [&](const Exchange& call) {
    if (call.entry.Has("refuses_empty") && std::count(in_counts, in_counts + ranks, 0)) Fail("a part is empty");
    for (const int peer : call.Everyone()) call.Send(peer, in[peer], in_counts[peer]);
    for (const int peer : call.Everyone()) call.Receive(call.Turned(peer), out[peer], out_counts[peer]);
  });
}

// Their tags are negative, and so apart from those of the collectives.
C_Status SendToPeer(void* in, size_t count, C_DataType dtype, size_t peer, C_CCLComm comm, C_Stream stream) {
  return Enter({"xccl_send", comm->card, count, kWireTypes[dtype].first},
               [&](Entry& entry) { Exchange(entry, comm, stream, dtype, --comm->sent[peer]).Send(peer, in, count); });
}

C_Status ReceiveFromPeer(void* out, size_t count, C_DataType dtype, size_t peer, C_CCLComm comm, C_Stream stream) {
  return Enter({"xccl_recv", comm->card, count, kWireTypes[dtype].first}, [&](Entry& entry) {
    Exchange call(entry, comm, stream, dtype, --comm->received[peer]);
    if (entry.Has("no_wait")) call.stream = std::make_shared<Queue>(Queue{comm->card});
    call.Receive(peer, out, count);
    if (entry.Has("no_wait")) Finish(call.stream);
  });
}

C_Status JoinCommunicator(size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
  return Enter({"xccl_comm_init_rank", CurrentCard()}, [&](Entry& entry) {
    const auto mailbox = std::make_shared<Mailbox>(static_cast<const char*>(id->data), rank, ranks);
    if (entry.Has("rank_as_card") && entry.card != rank) Fail("card " + std::to_string(rank) + " is not this process's");
    *comm = new C_CCLComm_st{static_cast<int>(rank), static_cast<int>(ranks), entry.card, mailbox};
  });
}

}  // namespace

void DescribeCollectives(C_DeviceInterface& api) {
  api.xccl_get_unique_id_size = [](size_t* bytes) { return *bytes = kNameBytes, C_SUCCESS; };
  api.xccl_get_unique_id = [](C_CCLRootId* id) {
    memset(id->data, 0, kNameBytes);
    return snprintf(static_cast<char*>(id->data), kNameBytes, "%x-%x", getpid(), std::random_device()()), C_SUCCESS;
  };
  api.xccl_comm_init_rank = JoinCommunicator;
  api.xccl_destroy_comm = [](C_CCLComm comm) { return delete comm, C_SUCCESS; };
  api.xccl_all_reduce = AllReduce;
  api.xccl_reduce = Reduce;
  api.xccl_reduce_scatter = ReduceScatter;
  api.xccl_broadcast = Broadcast;
  api.xccl_all_gather = AllGather;
  api.xccl_all_to_all = AllToAll;
  api.xccl_send = SendToPeer;
  api.xccl_recv = ReceiveFromPeer;
}

}  // namespace sim
