// Messages between the ranks of a communicator, which are processes on this machine. Sending never waits.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace sim {

class Mailbox {
 public:
  // Returns once all the ranks that were given this name have met.
  Mailbox(const std::string& name, int rank, int ranks);
  ~Mailbox();

  void Send(int peer, int64_t tag, const std::string& bytes);
  bool Has(int peer, int64_t tag, bool may_block);
  std::string Take(int peer, int64_t tag);

 private:
  std::vector<int> sockets_;  // by rank
  std::map<std::pair<int, int64_t>, std::string> arrived_;
  int rank_;
};

}  // namespace sim
