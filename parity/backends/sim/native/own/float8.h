// Matrices in float8 with a scale for each block, as the kernels of float8 training make them.
#pragma once

#include "own.h"

namespace sim {

using Float8 = phi::dtype::float8_e4m3fn;
constexpr Format kFloat8{3, 0x1p-6f, 448.f};
constexpr int64_t kScaleBlock = 128;

// Where element (row, column) of a matrix lies.
template <typename T>
struct Grid {
  T* first;
  int64_t row_step, column_step;

  T& operator()(int64_t row, int64_t column) const { return first[row * row_step + column * column_step]; }
  Grid Transposed() const { return {first, column_step, row_step}; }
};

template <typename T>
Grid<T> ByRows(T* first, int64_t width) {
  return {first, width, 1};
}

inline int64_t BlocksIn(int64_t size) { return (size + kScaleBlock - 1) / kScaleBlock; }

// Each block of `height` rows and 128 columns is stretched to fill float8's range. Its scale undoes that.
inline void QuantizeBlocks(Grid<const float> in, int64_t rows, int64_t columns, int64_t height, bool power_of_two,
                           Grid<Float8> out, Grid<float> scales, float epsilon = 0) {
  for (int64_t top = 0; top < rows; top += height)
    for (int64_t left = 0; left < columns; left += kScaleBlock) {
      const int64_t bottom = std::min(top + height, rows), right = std::min(left + kScaleBlock, columns);
      float largest = epsilon;
      for (int64_t i = top; i < bottom; ++i)
        for (int64_t j = left; j < right; ++j) largest = std::fmax(largest, std::fabs(in(i, j)));
      float factor = largest == 0 ? 1 : std::fmin(kFloat8.largest / largest, kFloat32.largest);
      if (power_of_two) factor = BitCast<float>(BitCast<uint32_t>(factor) >> 23 << 23);
      scales(top / height, left / kScaleBlock) = 1 / factor;
      for (int64_t i = top; i < bottom; ++i)
        for (int64_t j = left; j < right; ++j)
          out(i, j) = Float8(Round(std::clamp(in(i, j) * factor, -kFloat8.largest, kFloat8.largest), kFloat8));
    }
}

}  // namespace sim
