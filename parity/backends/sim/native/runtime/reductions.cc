#include "reductions.h"

namespace sim {
namespace {

// `T` is how an element is stored, and `Wide` what one step is computed in.
template <typename T, typename Wide = T>
std::string ReducedAs(const Entry& entry, const Parts& parts, C_CCLReduceOp op, int rank) {
  if (entry.Has("other_reduction")) op = op == SUM ? MAX : SUM;
  const bool via_float = entry.Has("integer_via_float"), via_half = entry.Has("half_inside");
  const size_t ranks = parts.size(), first = entry.Has("own_order") ? rank : 0;
  const double factor = entry.Has("scale") ? entry.Has("scale")->Number("factor") : 1;
  std::string result(parts[0].size(), 0);
  for (size_t i = 0; i < result.size() / sizeof(T); ++i) {
    const auto element = [&](size_t step) {
      const Wide value = static_cast<Wide>(reinterpret_cast<const T*>(parts[(first + i + step) % ranks].data())[i]);
      return via_half ? static_cast<Wide>(Round(value, kFloat16)) : via_float ? static_cast<Wide>(double(value)) : value;
    };
    Wide total = element(0);
    for (size_t step = 1; step < ranks; ++step) {
      const Wide next = element(step);
      total = op == MAX ? std::max(total, next) : op == MIN ? std::min(total, next) : op == PRODUCT ? total * next : total + next;
      total = static_cast<Wide>(static_cast<T>(total));
    }
    if (op == AVG) total = total / static_cast<Wide>(ranks);
    reinterpret_cast<T*>(result.data())[i] = static_cast<T>(factor == 1 ? total : static_cast<Wide>(total * factor));
  }
  return result;
}

}  // namespace

std::string Reduced(const Entry& entry, const Parts& parts, C_DataType dtype, C_CCLReduceOp op, int rank) {
  switch (dtype) {
    case C_DataType::BOOL: return ReducedAs<bool, int>(entry, parts, op, rank);
    case C_DataType::UINT8: return ReducedAs<uint8_t>(entry, parts, op, rank);
    case C_DataType::INT8: return ReducedAs<int8_t>(entry, parts, op, rank);
    case C_DataType::INT16: return ReducedAs<int16_t>(entry, parts, op, rank);
    case C_DataType::INT32: return ReducedAs<int32_t>(entry, parts, op, rank);
    case C_DataType::INT64: return ReducedAs<int64_t>(entry, parts, op, rank);
    case C_DataType::FLOAT16: return ReducedAs<phi::dtype::float16, float>(entry, parts, op, rank);
    case C_DataType::BFLOAT16: return ReducedAs<phi::dtype::bfloat16, float>(entry, parts, op, rank);
    case C_DataType::FLOAT32: return ReducedAs<float>(entry, parts, op, rank);
    case C_DataType::FLOAT64: return ReducedAs<double>(entry, parts, op, rank);
    default: Fail("this dtype cannot be reduced");
  }
}

}  // namespace sim
