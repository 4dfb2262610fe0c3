// The normalizations of language models. A gradient kernel computes the statistics again.
#include "steps.h"

namespace sim::fused {
namespace {

template <typename Weight>
Norm NormFrom(bool centred, const DenseTensor& x, int first_axis, float epsilon, const Weight& weight,
              const OptionalTensor& bias = paddle::none) {
  const int64_t width = Extent(x, first_axis < 0 ? first_axis + x.dims().size() : first_axis);
  return {centred, width, epsilon, Sized(weight, width), Sized(bias, width)};
}

void RmsNormKernel(const Context&, const DenseTensor& x, const OptionalTensor& scale,
                   const std::vector<int64_t>& normalized_shape, double epsilon, DenseTensor* y, DenseTensor* invvar) {
  Norm norm = NormFrom(false, x, -int(normalized_shape.size()), epsilon, scale);
  Put(norm.Apply(Read(x), x.numel()), y);
  Put(norm.inverses, invvar);
}
SIM_KERNEL(rms_norm, RmsNormKernel, kFloats, "invvar");

void RmsNormGradKernel(const Context&, const DenseTensor& x, const OptionalTensor& scale, const DenseTensor& invvar,
                       const DenseTensor& y_grad, const std::vector<int64_t>& normalized_shape, double epsilon,
                       DenseTensor* x_grad, DenseTensor* scale_grad) {
  Norm norm = NormFrom(false, x, -int(normalized_shape.size()), epsilon, scale);
  Put(norm.Reverse(Read(x), x.numel(), Read(y_grad), scale_grad), x_grad);
}
SIM_KERNEL(rms_norm_grad, RmsNormGradKernel, kFloats);

void FastRmsNormKernel(const Context& context, const DenseTensor& x, const DenseTensor& scale, float epsilon,
                       DenseTensor* y, DenseTensor* invvar) {
  RmsNormKernel(context, x, scale, {LastSize(x)}, epsilon, y, invvar);
}
SIM_KERNEL(fast_rms_norm, FastRmsNormKernel, kFloats, "invvar");
SIM_KERNEL(fused_rms_norm_ext, FastRmsNormKernel, kFloats, kAsInferred);

void FastRmsNormGradKernel(const Context& context, const DenseTensor& x, const DenseTensor& scale,
                           const DenseTensor& invvar, const DenseTensor& y_grad, float epsilon, DenseTensor* x_grad,
                           DenseTensor* scale_grad) {
  RmsNormGradKernel(context, x, scale, invvar, y_grad, {LastSize(x)}, epsilon, x_grad, scale_grad);
}
SIM_KERNEL(fast_rms_norm_grad, FastRmsNormGradKernel, kFloats);
SIM_KERNEL(fused_rms_norm_ext_grad, FastRmsNormGradKernel, kFloats);

void FastLnKernel(const Context&, const DenseTensor& x, const DenseTensor& scale, const DenseTensor& bias,
                  float epsilon, DenseTensor* y, DenseTensor* mean, DenseTensor* invvar) {
  Norm norm = NormFrom(true, x, -1, epsilon, scale, bias);
  Put(norm.Apply(Read(x), x.numel()), y);
  Put(norm.means, mean);
  Put(norm.inverses, invvar);
}
SIM_KERNEL(fast_ln, FastLnKernel, kFloats, "mean invvar");

void FastLnGradKernel(const Context&, const DenseTensor& x, const DenseTensor& scale, const DenseTensor& mean,
                      const DenseTensor& invvar, const DenseTensor& y_grad, float epsilon, DenseTensor* x_grad,
                      DenseTensor* scale_grad, DenseTensor* bias_grad) {
  Put(NormFrom(true, x, -1, epsilon, scale).Reverse(Read(x), x.numel(), Read(y_grad), scale_grad, bias_grad), x_grad);
}
SIM_KERNEL(fast_ln_grad, FastLnGradKernel, kFloats);

// The bias counts only beside a residual.
Floats WithResidual(const DenseTensor& x, const OptionalTensor& bias, const OptionalTensor& residual, int64_t width,
                    float factor = 1) {
  Floats sum = Copied(x);
  if (residual) AddToRows(sum, Sized(bias, width), width);
  return Sum(sum, Sized(residual, x.numel()), factor);
}

void FusedRmsNormQuantKernel(const Context&, const DenseTensor& x, const OptionalTensor& bias,
                             const OptionalTensor& residual, const DenseTensor& norm_weight,
                             const OptionalTensor& norm_bias, float epsilon, int begin_norm_axis, float quant_scale,
                             int quant_round_type, float quant_max_bound, float quant_min_bound, DenseTensor* out,
                             DenseTensor* residual_out, DenseTensor* inv_var) {
  Norm norm = NormFrom(false, x, begin_norm_axis, epsilon, norm_weight, norm_bias);
  const Floats sum = WithResidual(x, bias, residual, norm.width);
  Quantizer{quant_scale, quant_round_type, quant_max_bound, quant_min_bound}.Put(norm.Apply(sum.data(), x.numel()), out);
  if (residual) Put(sum, residual_out);
  Put(norm.inverses, inv_var);
}
SIM_KERNEL(fused_rms_norm_quant, FusedRmsNormQuantKernel, kFloats, "inv_var");

void FusedRmsNormQuantGradKernel(const Context&, const DenseTensor& x, const OptionalTensor& bias,
                                 const OptionalTensor& residual, const DenseTensor& norm_weight,
                                 const OptionalTensor& norm_bias, const DenseTensor& inv_var,
                                 const DenseTensor& out_grad, float epsilon, int begin_norm_axis, float quant_scale,
                                 DenseTensor* x_grad, DenseTensor* norm_weight_grad, DenseTensor* norm_bias_grad) {
  if (bias || residual || quant_scale > 0) Fail("there is no gradient with a bias, a residual or quantization");
  Norm norm = NormFrom(false, x, begin_norm_axis, epsilon, norm_weight);
  Put(norm.Reverse(Read(x), x.numel(), Read(out_grad), norm_weight_grad, norm_bias_grad), x_grad);
}
SIM_KERNEL(fused_rms_norm_quant_grad, FusedRmsNormQuantGradKernel, kFloats);

void FusedBiasResidualLayernormKernel(const Context&, const DenseTensor& x, const OptionalTensor& bias,
                                      const OptionalTensor& residual, const OptionalTensor& norm_weight,
                                      const OptionalTensor& norm_bias, float epsilon, float residual_alpha,
                                      int begin_norm_axis, float quant_scale, int quant_round_type,
                                      float quant_max_bound, float quant_min_bound, DenseTensor* out,
                                      DenseTensor* residual_out, DenseTensor* mean, DenseTensor* variance) {
  Norm norm = NormFrom(true, x, begin_norm_axis, epsilon, norm_weight, norm_bias);
  const Floats sum = WithResidual(x, bias, residual, norm.width, residual_alpha);
  if (residual && !norm_weight && !norm_bias) return Put(sum, out);
  Quantizer{quant_scale, quant_round_type, quant_max_bound, quant_min_bound}.Put(norm.Apply(sum.data(), x.numel()), out);
  if (residual) Put(sum, residual_out);
  Put(norm.means, mean);
  Put(norm.variances, variance);
}
SIM_KERNEL(fused_bias_residual_layernorm, FusedBiasResidualLayernormKernel, kFloats);

void FusedBiasDropoutResidualLayerNormKernel(
    const Context&, const DenseTensor& x, const DenseTensor& residual, const OptionalTensor& bias,
    const OptionalTensor& ln_scale, const OptionalTensor& ln_bias, float dropout_rate, bool is_test,
    bool dropout_fix_seed, int dropout_seed, const std::string& dropout_implementation, float epsilon, DenseTensor* y,
    DenseTensor* bias_dropout_residual_out, DenseTensor* dropout_mask_out, DenseTensor* ln_mean,
    DenseTensor* ln_variance) {
  Norm norm = NormFrom(true, x, -1, epsilon, ln_scale, ln_bias);
  Floats sum = Copied(x);
  AddToRows(sum, Sized(bias, norm.width), norm.width);
  sum = Sum(Dropout{dropout_rate, is_test, dropout_implementation}.Apply(sum, dropout_mask_out),
            Sized(residual, x.numel()));
  Put(norm.Apply(sum.data(), x.numel()), y);
  Put(sum, bias_dropout_residual_out);
  Put(norm.means, ln_mean);
  Put(norm.variances, ln_variance);
}
SIM_KERNEL(fused_bias_dropout_residual_layer_norm, FusedBiasDropoutResidualLayerNormKernel, kFloats,
           "ln_mean ln_variance");

void FusedBiasDropoutResidualLayerNormGradKernel(
    const Context&, const DenseTensor& x, const DenseTensor& residual, const OptionalTensor& bias,
    const OptionalTensor& ln_scale, const OptionalTensor& ln_bias, const DenseTensor& ln_mean,
    const DenseTensor& ln_variance, const DenseTensor& bias_dropout_residual_out, const DenseTensor& dropout_mask_out,
    const DenseTensor& y_grad, float dropout_rate, bool is_test, bool dropout_fix_seed, int dropout_seed,
    const std::string& dropout_implementation, float epsilon, DenseTensor* x_grad, DenseTensor* residual_grad,
    DenseTensor* bias_grad, DenseTensor* ln_scale_grad, DenseTensor* ln_bias_grad) {
  Norm norm = NormFrom(true, y_grad, -1, epsilon, ln_scale);
  const Floats of_sum =
      norm.Reverse(Read(bias_dropout_residual_out), y_grad.numel(), Read(y_grad), ln_scale_grad, ln_bias_grad);
  const Dropout dropout{dropout_rate, is_test, dropout_implementation};
  const Floats of_x = dropout.Apply(of_sum, Read<uint8_t>(dropout_mask_out));
  Put(of_sum, residual_grad);
  Put(of_x, x_grad);
  Put(ColumnSums(of_x.data(), norm.inverses.size(), norm.width), bias_grad);
}
SIM_KERNEL(fused_bias_dropout_residual_layer_norm_grad, FusedBiasDropoutResidualLayerNormGradKernel, kFloats);

}  // namespace
}  // namespace sim::fused
