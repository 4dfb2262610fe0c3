// The normalizations of language models.
#include "own.h"

namespace sim {
namespace {

int64_t WidthOf(const std::vector<int64_t>& shape) {
  int64_t width = 1;
  for (const int64_t size : shape) width *= size;
  return width;
}

void RmsNormKernel(const Context&, const DenseTensor& x, const OptionalTensor& scale,
                   const std::vector<int64_t>& normalized_shape, double epsilon, DenseTensor* y, DenseTensor* invvar) {
  const int64_t width = WidthOf(normalized_shape);
  const float *in = Read(x), *weight = Read(scale);
  float *out = Write(y), *inverse = Write(invvar);
  for (int64_t row = 0; row * width < x.numel(); ++row, in += width, out += width) {
    inverse[row] = 1 / std::sqrt(Total(width, [&](int64_t i) { return in[i] * in[i]; }) / width + float(epsilon));
    for (int64_t i = 0; i < width; ++i) out[i] = in[i] * inverse[row] * (weight ? weight[i] : 1);
  }
}
SIM_KERNEL(rms_norm, RmsNormKernel, kFloats, "invvar");

void RmsNormGradKernel(const Context&, const DenseTensor& x, const OptionalTensor& scale, const DenseTensor& invvar,
                       const DenseTensor& y_grad, const std::vector<int64_t>& normalized_shape, double epsilon,
                       DenseTensor* x_grad, DenseTensor* scale_grad) {
  const int64_t width = WidthOf(normalized_shape), rows = width ? x.numel() / width : 0;
  const float *in = Read(x), *weight = Read(scale), *inverse = Read(invvar), *upstream = Read(y_grad);
  const auto unit = [&](int64_t row, int64_t i) { return in[row * width + i] * inverse[row]; };
  const auto weighted = [&](int64_t row, int64_t i) { return upstream[row * width + i] * (weight ? weight[i] : 1); };
  if (float* out = Write(x_grad))
    for (int64_t row = 0; row < rows; ++row) {
      const float along = Total(width, [&](int64_t i) { return weighted(row, i) * unit(row, i); }) / width;
      for (int64_t i = 0; i < width; ++i) *out++ = (weighted(row, i) - along * unit(row, i)) * inverse[row];
    }
  if (float* out = scale ? Write(scale_grad) : nullptr)
    for (int64_t i = 0; i < width; ++i)
      out[i] = Total(rows, [&](int64_t row) { return upstream[row * width + i] * unit(row, i); });
}
SIM_KERNEL(rms_norm_grad, RmsNormGradKernel, kFloats);

}  // namespace
}  // namespace sim
