// The sockets have abstract names, and each message is an anonymous file, so a killed rank leaves nothing behind.
#include "mailbox.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "../text.h"

namespace sim {
namespace {

sockaddr_un AddressOf(const std::string& name, int rank) {
  sockaddr_un address{AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "parity-sim-%s-%d", name.c_str(), rank);
  return address;
}

// A tag, with the descriptor of the file that holds the message.
struct Envelope {
  int64_t tag;
  iovec data{&tag, sizeof tag};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{nullptr, 0, &data, 1, control, sizeof control};

  int& File() { return *reinterpret_cast<int*>(CMSG_DATA(CMSG_FIRSTHDR(&header))); }
};

}  // namespace

Mailbox::Mailbox(const std::string& name, int rank, int ranks) : sockets_(ranks, -1), rank_(rank) {
  const auto open = [] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0); };
  const int listener = open();
  const sockaddr_un own = AddressOf(name, rank);
  if (bind(listener, reinterpret_cast<const sockaddr*>(&own), sizeof own) || listen(listener, ranks))
    Fail("cannot listen for the other ranks");
  for (int peer = 0; peer < rank; ++peer) {
    const sockaddr_un theirs = AddressOf(name, peer);
    sockets_[peer] = open();
    while (connect(sockets_[peer], reinterpret_cast<const sockaddr*>(&theirs), sizeof theirs)) usleep(500);
    send(sockets_[peer], &rank, sizeof rank, MSG_NOSIGNAL);
  }
  for (int waiting = ranks - rank - 1, peer; waiting > 0; --waiting) {
    const int connection = TEMP_FAILURE_RETRY(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    if (TEMP_FAILURE_RETRY(recv(connection, &peer, sizeof peer, 0)) != sizeof peer) Fail("a rank did not say its number");
    sockets_.at(peer) = connection;
  }
  close(listener);
}

Mailbox::~Mailbox() {
  for (const int connection : sockets_) close(connection);
}

void Mailbox::Send(int peer, int64_t tag, const std::string& bytes) {
  if (peer == rank_) return void(arrived_[{peer, tag}] = bytes);
  Envelope envelope{tag};
  *CMSG_FIRSTHDR(&envelope.header) = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  const int file = envelope.File() = memfd_create("sim", MFD_CLOEXEC);
  const bool is_sent = write(file, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size()) &&
                       TEMP_FAILURE_RETRY(sendmsg(sockets_.at(peer), &envelope.header, MSG_NOSIGNAL)) > 0;
  close(file);
  if (!is_sent) Fail("rank " + std::to_string(peer) + " cannot be reached");
}

bool Mailbox::Has(int peer, int64_t tag, bool may_block) {
  while (!arrived_.count({peer, tag})) {
    Envelope envelope;
    if (TEMP_FAILURE_RETRY(recvmsg(sockets_.at(peer), &envelope.header, may_block ? 0 : MSG_DONTWAIT)) <= 0) {
      if (!may_block) return false;
      Fail("rank " + std::to_string(peer) + " has gone");
    }
    std::string& bytes = arrived_[{peer, envelope.tag}] = std::string(lseek(envelope.File(), 0, SEEK_END), 0);
    const bool is_read = pread(envelope.File(), bytes.data(), bytes.size(), 0) == static_cast<ssize_t>(bytes.size());
    close(envelope.File());
    if (!is_read) Fail("a message is too long");
  }
  return true;
}

std::string Mailbox::Take(int peer, int64_t tag) { return std::move(arrived_.extract({peer, tag}).mapped()); }

}  // namespace sim
