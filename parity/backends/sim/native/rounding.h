// Rounding to the narrow formats. Paddle's own float16 and bfloat16 constructors truncate in some builds, so they
// only ever see values that they can hold exactly.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace sim {

struct Format {
  int fraction_bits;
  float smallest_normal;
  float largest;
};

constexpr Format kFloat32{23, 0x1p-126f, 0x1.fffffep127f};
constexpr Format kTensorFloat{10, 0x1p-126f, 0x1.ffcp127f};
constexpr Format kBFloat16{7, 0x1p-126f, 0x1.fep127f};
constexpr Format kFloat16{10, 0x1p-14f, 65504.f};

template <typename To, typename From>
To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// To the nearest value of the format, ties to even; or towards zero.
inline float Round(float x, const Format& format, bool truncate = false) {
  const int dropped = 23 - format.fraction_bits;
  if (dropped == 0 || !std::isfinite(x)) return x;
  float size = std::fabs(x);
  if (size < format.smallest_normal && format.smallest_normal > kFloat32.smallest_normal) {
    const float step = format.smallest_normal / (1 << format.fraction_bits);
    const float shift = step * 0x1p23f;  // adding it leaves no bits below `step`
    const float nearest = (size + shift) - shift;
    size = truncate && nearest > size ? nearest - step : nearest;
  } else {
    uint32_t bits = BitCast<uint32_t>(size);
    if (!truncate) bits += (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
    size = BitCast<float>(bits >> dropped << dropped);
    if (size > format.largest) size = truncate ? format.largest : INFINITY;
  }
  return std::copysign(size, x);
}

}  // namespace sim
