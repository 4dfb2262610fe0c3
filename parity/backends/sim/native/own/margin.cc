// The cross-entropy of face recognition, with a margin on the angle of the true class.
#include "own.h"

namespace sim {
namespace {

int64_t TrueClass(const DenseTensor& label, int64_t row, int64_t classes) {
  const int64_t found = label.dtype() == DataType::INT32 ? Read<int>(label)[row] : Read<int64_t>(label)[row];
  if (found < 0 || found >= classes) Fail("a label is not one of the classes");
  return found;
}

void MarginCrossEntropyKernel(const Context&, const DenseTensor& logits, const DenseTensor& label, bool return_softmax,
                              int ring_id, int rank, int nranks, float margin1, float margin2, float margin3,
                              float scale, DenseTensor* softmax, DenseTensor* loss) {
  const int64_t classes = logits.dims()[logits.dims().size() - 1];
  const float* in = Read(logits);
  float *losses = Write(loss), *out = Write(softmax);
  for (int64_t row = 0; row < label.numel(); ++row, in += classes, out += classes) {
    const int64_t target = TrueClass(label, row, classes);
    for (int64_t i = 0; i < classes; ++i) out[i] = in[i] * scale;
    const bool turns = margin1 != 1 || margin2 != 0;
    out[target] = ((turns ? std::cos(margin1 * std::acos(in[target]) + margin2) : in[target]) - margin3) * scale;
    const float top = *std::max_element(out, out + classes);
    const float total = Total(classes, [&](int64_t i) { return std::exp(out[i] - top); });
    losses[row] = std::log(total) - (out[target] - top);
    for (int64_t i = 0; i < classes; ++i) out[i] = std::exp(out[i] - top) / total;
  }
}
SIM_KERNEL(margin_cross_entropy, MarginCrossEntropyKernel, kFloats);

void MarginCrossEntropyGradKernel(const Context&, const DenseTensor& logits, const DenseTensor& label,
                                  const DenseTensor& softmax, const DenseTensor& loss_grad, bool return_softmax,
                                  int ring_id, int rank, int nranks, float margin1, float margin2, float margin3,
                                  float scale, DenseTensor* logits_grad) {
  const int64_t classes = logits.dims()[logits.dims().size() - 1];
  const float *in = Read(logits), *shares = Read(softmax), *upstream = Read(loss_grad);
  float* out = Write(logits_grad);
  for (int64_t row = 0; row < label.numel(); ++row, in += classes, shares += classes, out += classes) {
    const int64_t target = TrueClass(label, row, classes);
    for (int64_t i = 0; i < classes; ++i) out[i] = (shares[i] - (i == target)) * upstream[row] * scale;
    if (const float x = in[target]; margin1 != 1 || margin2 != 0)
      out[target] *= margin1 * std::sin(margin1 * std::acos(x) + margin2) / std::sqrt((1 - x) * (1 + x));
  }
}
SIM_KERNEL(margin_cross_entropy_grad, MarginCrossEntropyGradKernel, kFloats);

}  // namespace
}  // namespace sim
