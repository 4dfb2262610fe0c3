// Activations, softmaxes and dropout, each fused with a step beside it.
#include "steps.h"

namespace sim::fused {
namespace {

void FusedBiasActKernel(const Context&, const DenseTensor& x, const OptionalTensor& bias,
                        const OptionalTensor& dequant_scales, const OptionalTensor& shift, const OptionalTensor& smooth,
                        const std::string& act_method, const std::string& compute_dtype, float quant_scale,
                        int quant_round_type, float quant_max_bound, float quant_min_bound, DenseTensor* out) {
  if (!OneOf(act_method, "gelu relu geglu swiglu")) Fail("there is no activation '" + act_method + "'");
  const bool gated = OneOf(act_method, "geglu swiglu");
  const int64_t width = LastSize(x), kept = gated ? width / 2 : width;
  const float *scales = Sized(dequant_scales, width), *shifts = Sized(shift, kept), *factors = Sized(smooth, kept);
  Floats in = scales ? Floats(x.numel()) : Copied(x), y;
  for (int64_t i = 0; scales && i < x.numel(); ++i) in[i] = Read<int>(x)[i] * scales[i % width];
  AddToRows(in, Sized(bias, width), width);
  const auto swish = [](float x) { return x / (1 + std::exp(-x)); };
  float (*activation)(float) = act_method == "swiglu" ? +swish : act_method == "relu" ? Relu : Gelu;
  for (int64_t row = 0; row < x.numel(); row += width)
    for (int64_t i = 0; i < kept; ++i) {
      const float value = activation(in[row + i]) * (gated ? in[row + kept + i] : 1);
      y.push_back(shifts && factors ? (value + shifts[i]) * factors[i] : value);
    }
  Quantizer{quant_scale, quant_round_type, quant_max_bound, quant_min_bound}.Put(y, out);
}
SIM_KERNEL(fused_bias_act, FusedBiasActKernel, "float32 float16 bfloat16 int32");

void FusedSoftmaxMaskUpperTriangleKernel(const Context&, const DenseTensor& x, DenseTensor* out) {
  const int64_t width = LastSize(x);
  float* y = Write(out);
  for (int64_t row = 0; row * width < x.numel(); ++row, y += width) {
    const float* in = Read(x) + row * width;
    const int64_t seen = row % width + 1;
    const float top = *std::max_element(in, in + seen);
    for (int64_t i = 0; i < seen; ++i) y[i] = std::exp(in[i] - top);
    const float total = Total(seen, [&](int64_t i) { return y[i]; });
    for (int64_t i = 0; i < seen; ++i) y[i] /= total;
  }
}
SIM_KERNEL(fused_softmax_mask_upper_triangle, FusedSoftmaxMaskUpperTriangleKernel, kFloats);

void FusedSoftmaxMaskUpperTriangleGradKernel(const Context&, const DenseTensor& out, const DenseTensor& out_grad,
                                             DenseTensor* x_grad) {
  const int64_t width = LastSize(out);
  float* result = Write(x_grad);
  for (int64_t row = 0; row * width < out.numel(); ++row, result += width) {
    const float *y = Read(out) + row * width, *upstream = Read(out_grad) + row * width;
    const int64_t seen = row % width + 1;
    const float mean = Total(seen, [&](int64_t i) { return y[i] * upstream[i]; });
    for (int64_t i = 0; i < seen; ++i) result[i] = y[i] * (upstream[i] - mean);
  }
}
SIM_KERNEL(fused_softmax_mask_upper_triangle_grad, FusedSoftmaxMaskUpperTriangleGradKernel, kFloats);

// No mask is saved. The gradient kernel draws it again from the seed.
void FusedDropoutAddKernel(const Context&, const DenseTensor& x, const DenseTensor& y, const OptionalTensor& seed_tensor,
                           const phi::Scalar& p, bool is_test, const std::string& mode, int seed, bool fix_seed,
                           DenseTensor* out, DenseTensor* seed_offset) {
  const Dropout dropout{p.to<float>(), is_test, mode};
  const uint64_t drawn = fix_seed ? seed : Host().GetGenerator()->Random64();
  if (seed_offset) *Write<int64_t>(&seed_offset->Resize({2})) = drawn;
  Put(Sum(dropout.Apply(Copied(x), dropout.Draw(x.numel(), drawn).data()), Sized(y, x.numel())), out);
}
SIM_KERNEL(fused_dropout_add, FusedDropoutAddKernel, kFloats);

void FusedDropoutAddGradKernel(const Context&, const DenseTensor& seed_offset, const DenseTensor& out_grad,
                               const phi::Scalar& p, bool is_test, const std::string& mode, bool fix_seed,
                               DenseTensor* x_grad, DenseTensor* y_grad) {
  const Dropout dropout{p.to<float>(), is_test, mode};
  Put(dropout.Apply(Copied(out_grad), dropout.Draw(out_grad.numel(), *Read<int64_t>(seed_offset)).data()), x_grad);
  Put(Copied(out_grad), y_grad);
}
SIM_KERNEL(fused_dropout_add_grad, FusedDropoutAddGradKernel, kFloats);

void CrossEntropyWithSoftmaxBwdWDowncastKernel(const Context&, const DenseTensor& label, const DenseTensor& softmax,
                                               const DenseTensor& loss_grad, DenseTensor* input_grad) {
  const Matrix shares = AsMatrix(softmax);
  const int64_t* labels = Sized<int64_t>(label, shares.rows);
  const float* upstream = Sized(loss_grad, shares.rows);
  Floats result;
  for (int64_t row = 0; row < shares.rows; ++row)
    for (int64_t i = 0; i < shares.columns; ++i)
      result.push_back(labels[row] == -100 ? 0 : (shares.At(row, i) - (i == labels[row])) * upstream[row]);
  Put(result, input_grad);
}
SIM_KERNEL(cross_entropy_with_softmax_bwd_w_downcast, CrossEntropyWithSoftmaxBwdWDowncastKernel, "float32");

}  // namespace
}  // namespace sim::fused
