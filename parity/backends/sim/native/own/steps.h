// The steps that fused kernels are made of. A matrix is its rows, one after another.
#pragma once

#include <random>

#include "own.h"

namespace sim::fused {

using Floats = std::vector<float>;

// An input that must have so many elements, if it is given.
template <typename T = float, typename Input>
const T* Sized(const Input& input, int64_t count) {
  const OptionalTensor tensor(input);
  if (tensor && tensor->numel() != count) Fail("an input's size does not go with that of the others");
  return Read<T>(tensor);
}

inline int64_t LastSize(const DenseTensor& x) { return Extent(x, std::max(x.dims().size() - 1, 0)); }

inline void Put(const Floats& values, DenseTensor* output) {
  if (!output) return;
  const int64_t count = values.size();
  if (output->numel() != count) output->Resize({count});  // Paddle infers no shape for some that are only saved
  std::copy(values.begin(), values.end(), Write(output));
}

inline void AddToRows(Floats& matrix, const float* bias, int64_t width) {
  for (size_t i = 0; bias && i < matrix.size(); ++i) matrix[i] += bias[i % width];
}

inline Floats ColumnSums(const float* matrix, int64_t rows, int64_t width) {
  Floats sums(width);
  for (int64_t i = 0; i < width; ++i) sums[i] = Total(rows, [&](int64_t row) { return matrix[row * width + i]; });
  return sums;
}

struct Matrix {
  const float* elements;
  int64_t rows, columns, row_stride = columns, column_stride = 1;

  Matrix T(bool transposed = true) const {
    return transposed ? Matrix{elements, columns, rows, column_stride, row_stride} : *this;
  }
  float At(int64_t row, int64_t column) const { return elements[row * row_stride + column * column_stride]; }
};

// With all axes but the last as its rows.
inline Matrix AsMatrix(const DenseTensor& x) { return {Read(x), Extent(x, 0, x.dims().size() - 1), LastSize(x)}; }

inline Floats Product(const Matrix& a, const Matrix& b) {
  if (a.columns != b.rows) Fail("the factors of a product do not go together");
  Floats product;
  for (int64_t i = 0; i < a.rows; ++i)
    for (int64_t j = 0; j < b.columns; ++j)
      product.push_back(Total(a.columns, [&](int64_t k) { return a.At(i, k) * b.At(k, j); }));
  return product;
}

inline float Relu(float x) { return x <= 0 ? 0 : x; }
inline float Gelu(float x) { return x / 2 * std::erfc(-x * float(M_SQRT1_2)); }

// A layer norm if it is centred, and otherwise an RMS norm. The weight and the bias may be null.
struct Norm {
  bool centred;
  int64_t width;
  float epsilon;
  const float *weight, *bias;
  Floats means, variances, inverses, units;  // for each row; and the input after it is normalized

  Floats Apply(const float* x, int64_t count) {
    Floats y;
    for (const float* row = x; row < x + count; row += width) {
      const float mean = centred ? Total(width, [&](int64_t i) { return row[i]; }) / width : 0;
      means.push_back(mean);
      variances.push_back(Total(width, [&](int64_t i) { return (row[i] - mean) * (row[i] - mean); }) / width);
      inverses.push_back(1 / std::sqrt(variances.back() + epsilon));
      for (int64_t i = 0; i < width; ++i) {
        units.push_back((row[i] - mean) * inverses.back());
        y.push_back(weight ? units.back() * weight[i] : units.back());
      }
    }
    AddToRows(y, bias, width);
    return y;
  }

  // Gives the gradient of `x`, and writes those of the parameters.
  Floats Reverse(const float* x, int64_t count, const float* upstream, DenseTensor* weight_grad,
                 DenseTensor* bias_grad = nullptr) {
    Apply(x, count);
    Floats x_grad, by_weight;
    for (size_t row = 0; row < inverses.size(); ++row) {
      const float *unit = &units[row * width], *given = upstream + row * width;
      const auto weighted = [&](int64_t i) { return weight ? given[i] * weight[i] : given[i]; };
      const float level = centred ? Total(width, weighted) / width : 0;
      const float along = Total(width, [&](int64_t i) { return weighted(i) * unit[i]; }) / width;
      for (int64_t i = 0; i < width; ++i) {
        x_grad.push_back((weighted(i) - level - along * unit[i]) * inverses[row]);
        by_weight.push_back(given[i] * unit[i]);
      }
    }
    Put(ColumnSums(by_weight.data(), inverses.size(), width), weight_grad);
    Put(ColumnSums(upstream, inverses.size(), width), bias_grad);
    return x_grad;
  }
};

struct Dropout {
  float rate;
  bool is_test;
  std::string mode;

  std::vector<uint8_t> Draw(int64_t count, uint64_t seed = Host().GetGenerator()->Random64()) const {
    std::mt19937_64 engine(seed);
    std::vector<uint8_t> kept(count);
    for (uint8_t& each : kept) each = is_test || (engine() >> 11) * 0x1p-53 >= rate;
    return kept;
  }

  // The same serves for a gradient.
  Floats Apply(Floats values, const uint8_t* kept) const {
    const float factor = mode == "upscale_in_train" ? (is_test ? 1 : 1 / (1 - rate)) : (is_test ? 1 - rate : 1);
    for (size_t i = 0; i < values.size(); ++i) values[i] = is_test || kept[i] ? values[i] * factor : 0;
    return values;
  }

  Floats Apply(Floats values, DenseTensor* mask) const {
    const auto kept = Draw(values.size());
    if (mask) std::copy(kept.begin(), kept.end(), Write<uint8_t>(&mask->Resize({int64_t(kept.size())})));
    return Apply(std::move(values), kept.data());
  }
};

inline Floats Copied(const DenseTensor& x) { return Floats(Read(x), Read(x) + x.numel()); }

inline Floats Sum(Floats a, const float* b, float factor = 1) {
  for (size_t i = 0; b && i < a.size(); ++i) a[i] += b[i] * factor;
  return a;
}

// With a positive scale, a result is written as int8.
struct Quantizer {
  float scale;
  int round_type;
  float most, least;

  void Put(const Floats& values, DenseTensor* output) const {
    if (scale <= 0) return fused::Put(values, output);
    if (output->dtype() != DataType::INT8) Fail("only int8 results are implemented");
    std::transform(values.begin(), values.end(), Write<int8_t>(output), [&](float value) {
      const float scaled = most * scale * value;
      return std::fmin(std::fmax(round_type ? std::round(scaled) : std::rint(scaled), least), most);
    });
  }
};

}  // namespace sim::fused
