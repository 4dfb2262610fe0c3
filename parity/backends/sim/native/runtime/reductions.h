// The arithmetic of a collective.
#pragma once

#include "entry.h"

namespace sim {

using Parts = std::vector<std::string>;  // the bytes of each rank, in order

// As in a ring, each element starts from another rank, and is rounded after each step.
std::string Reduced(const Entry& entry, const Parts& parts, C_DataType dtype, C_CCLReduceOp op, int rank);

}  // namespace sim
