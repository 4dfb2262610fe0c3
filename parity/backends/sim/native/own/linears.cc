// Linear layers that are fused with their bias, their activation, or the accumulation of their gradients.
#include "steps.h"

namespace sim::fused {
namespace {

float TanhGelu(float x) { return x / 2 * (1 + std::tanh(0.7978845608f * (x + 0.044715f * x * x * x))); }
float GeluSlope(float x) { return std::erfc(-x * float(M_SQRT1_2)) / 2 + x * std::exp(-x * x / 2) * 0.3989422804f; }

Floats Linear(const Matrix& x, const Matrix& weight, const OptionalTensor& bias) {
  Floats y = Product(x, weight);
  AddToRows(y, Sized(bias, weight.columns), weight.columns);
  return y;
}

void FusedGemmEpilogueKernel(const Context&, const DenseTensor& x, const DenseTensor& y, const DenseTensor& bias,
                             bool trans_x, bool trans_y, const std::string& activation, DenseTensor* out,
                             DenseTensor* reserve_space) {
  Floats result = Linear(AsMatrix(x).T(trans_x), AsMatrix(y).T(trans_y), bias);
  if (activation != "none") {
    Put(result, reserve_space);
    for (float& each : result) each = activation == "relu" ? Relu(each) : TanhGelu(each);
  }
  Put(result, out);
}
SIM_KERNEL(fused_gemm_epilogue, FusedGemmEpilogueKernel, kFloats);

void FusedGemmEpilogueGradKernel(const Context&, const DenseTensor& x, const DenseTensor& y,
                                 const OptionalTensor& reserve_space, const DenseTensor& out_grad, bool trans_x,
                                 bool trans_y, const std::string& activation_grad, DenseTensor* x_grad,
                                 DenseTensor* y_grad, DenseTensor* bias_grad) {
  if (activation_grad != "none") Fail("there is no gradient through an activation");
  const Matrix left = AsMatrix(x).T(trans_x), right = AsMatrix(y).T(trans_y), upstream = AsMatrix(out_grad);
  if (x_grad) Put(trans_x ? Product(right, upstream.T()) : Product(upstream, right.T()), x_grad);
  if (y_grad) Put(trans_y ? Product(upstream.T(), left) : Product(left.T(), upstream), y_grad);
  Put(ColumnSums(upstream.elements, upstream.rows, upstream.columns), bias_grad);
}
SIM_KERNEL(fused_gemm_epilogue_grad, FusedGemmEpilogueGradKernel, kFloats);

void FusedLinearParamGradAddKernel(const Context&, const DenseTensor& x, const DenseTensor& dout,
                                   const OptionalTensor& dweight, const OptionalTensor& dbias, bool multi_precision,
                                   bool has_bias, DenseTensor* dweight_out, DenseTensor* dbias_out) {
  const Matrix upstream = AsMatrix(dout);
  const Floats of_weight = Product(AsMatrix(x).T(), upstream);
  Put(Sum(of_weight, Sized(dweight, of_weight.size())), dweight_out);
  if (has_bias)
    Put(Sum(ColumnSums(upstream.elements, upstream.rows, upstream.columns), Sized(dbias, upstream.columns)), dbias_out);
}
SIM_KERNEL(fused_linear_param_grad_add, FusedLinearParamGradAddKernel, kFloats, kAsInferred);

void EmbeddingGradAddToKernel(const Context&, const DenseTensor& token_indices, const DenseTensor& main_grad,
                              const DenseTensor& out_grad, DenseTensor* main_grad_out) {
  const int64_t width = LastSize(main_grad);
  const float* upstream = Sized(out_grad, token_indices.numel() * width);
  Floats table = Copied(main_grad);
  for (int64_t i = 0; i < token_indices.numel(); ++i) {
    const bool is_narrow = token_indices.dtype() == DataType::INT32;
    const int64_t row = is_narrow ? Read<int>(token_indices)[i] : Read<int64_t>(token_indices)[i];
    if (row < 0 || row >= main_grad.dims()[0]) Fail("a token is not in the table");
    for (int64_t j = 0; j < width; ++j) table[row * width + j] += upstream[i * width + j];
  }
  Put(table, main_grad_out);
}
SIM_KERNEL(embedding_grad_add_to, EmbeddingGradAddToKernel, kFloats);

void FusedFeedforwardKernel(
    const Context&, const DenseTensor& x, const OptionalTensor& dropout1_seed, const OptionalTensor& dropout2_seed,
    const DenseTensor& linear1_weight, const OptionalTensor& linear1_bias, const DenseTensor& linear2_weight,
    const OptionalTensor& linear2_bias, const OptionalTensor& ln1_scale, const OptionalTensor& ln1_bias,
    const OptionalTensor& ln2_scale, const OptionalTensor& ln2_bias, bool pre_layer_norm, float ln1_epsilon,
    float ln2_epsilon, const std::string& act_method, float dropout1_prob, float dropout2_prob,
    const std::string& dropout1_implementation, const std::string& dropout2_implementation, bool is_test,
    bool dropout1_fix_seed, bool dropout2_fix_seed, int dropout1_seed_val, int dropout2_seed_val, bool add_residual,
    int ring_id, DenseTensor* out, DenseTensor* dropout1_mask, DenseTensor* dropout2_mask, DenseTensor* ln1_mean,
    DenseTensor* ln1_variance, DenseTensor* ln2_mean, DenseTensor* ln2_variance, DenseTensor* linear1_out,
    DenseTensor* ln1_out, DenseTensor* dropout1_out, DenseTensor* dropout2_out) {
  const int64_t rows = AsMatrix(x).rows, width = LastSize(x), hidden = LastSize(linear1_weight);
  Norm norm{true, width, pre_layer_norm ? ln1_epsilon : ln2_epsilon, Sized(pre_layer_norm ? ln1_scale : ln2_scale, width),
            Sized(pre_layer_norm ? ln1_bias : ln2_bias, width)};
  const Floats input = pre_layer_norm ? norm.Apply(Read(x), x.numel()) : Copied(x);
  Floats inner = Product({input.data(), rows, width}, AsMatrix(linear1_weight));
  Put(inner, linear1_out);
  AddToRows(inner, Sized(linear1_bias, hidden), hidden);
  for (float& each : inner) each = act_method == "relu" ? Relu(each) : Gelu(each);
  inner = Dropout{dropout1_prob, is_test, dropout1_implementation}.Apply(inner, dropout1_mask);
  Put(inner, dropout1_out);
  Floats outer = Linear({inner.data(), rows, hidden}, AsMatrix(linear2_weight), linear2_bias);
  if (LastSize(linear2_weight) != width) Fail("the second layer must give the width of the input");
  outer = Dropout{dropout2_prob, is_test, dropout2_implementation}.Apply(outer, dropout2_mask);
  outer = Sum(outer, add_residual ? Read(x) : nullptr);
  Put(outer, dropout2_out);
  Put(pre_layer_norm ? outer : norm.Apply(outer.data(), x.numel()), out);
  Put(input, ln1_out);
  Put(norm.means, pre_layer_norm ? ln1_mean : ln2_mean);
  Put(norm.variances, pre_layer_norm ? ln1_variance : ln2_variance);
}
SIM_KERNEL(fused_feedforward, FusedFeedforwardKernel, kFloats, "ln1_mean ln1_variance ln2_mean ln2_variance");

void FusedFeedforwardGradKernel(
    const Context&, const DenseTensor& out_grad, const DenseTensor& x, const DenseTensor& linear1_weight,
    const OptionalTensor& linear1_bias, const DenseTensor& linear2_weight, const DenseTensor& dropout1_mask,
    const DenseTensor& dropout2_mask, const DenseTensor& linear1_out, const DenseTensor& dropout1_out,
    const OptionalTensor& dropout2_out, const OptionalTensor& ln1_scale, const OptionalTensor& ln1_bias,
    const OptionalTensor& ln1_out, const OptionalTensor& ln1_mean, const OptionalTensor& ln1_variance,
    const OptionalTensor& ln2_scale, const OptionalTensor& ln2_bias, const OptionalTensor& ln2_mean,
    const OptionalTensor& ln2_variance, const OptionalTensor& linear2_bias, bool pre_layer_norm, float ln1_epsilon,
    float ln2_epsilon, const std::string& act_method, float dropout1_prob, float dropout2_prob,
    const std::string& dropout1_implementation, const std::string& dropout2_implementation, bool is_test,
    bool dropout1_fix_seed, bool dropout2_fix_seed, int dropout1_seed_val, int dropout2_seed_val, bool add_residual,
    int ring_id, DenseTensor* x_grad, DenseTensor* linear1_weight_grad, DenseTensor* linear1_bias_grad,
    DenseTensor* linear2_weight_grad, DenseTensor* linear2_bias_grad, DenseTensor* ln1_scale_grad,
    DenseTensor* ln1_bias_grad, DenseTensor* ln2_scale_grad, DenseTensor* ln2_bias_grad) {
  const int64_t rows = AsMatrix(x).rows, width = LastSize(x), hidden = LastSize(linear1_weight);
  Norm norm{true, width, pre_layer_norm ? ln1_epsilon : ln2_epsilon, Read(pre_layer_norm ? ln1_scale : ln2_scale)};
  const Floats of_sum = pre_layer_norm
                            ? Copied(out_grad)
                            : norm.Reverse(Read(dropout2_out), x.numel(), Read(out_grad), ln2_scale_grad, ln2_bias_grad);
  const Floats of_outer = Dropout{dropout2_prob, is_test, dropout2_implementation}.Apply(of_sum, Read<uint8_t>(dropout2_mask));
  Put(ColumnSums(of_outer.data(), rows, width), linear2_bias_grad);
  Put(Product(Matrix{Read(dropout1_out), rows, hidden}.T(), {of_outer.data(), rows, width}), linear2_weight_grad);

  Floats of_inner = Product({of_outer.data(), rows, width}, AsMatrix(linear2_weight).T()), inner = Copied(linear1_out);
  of_inner = Dropout{dropout1_prob, is_test, dropout1_implementation}.Apply(of_inner, Read<uint8_t>(dropout1_mask));
  AddToRows(inner, Read(linear1_bias), hidden);
  for (size_t i = 0; i < inner.size(); ++i) of_inner[i] *= act_method == "relu" ? inner[i] > 0 : GeluSlope(inner[i]);
  Put(ColumnSums(of_inner.data(), rows, hidden), linear1_bias_grad);
  const Matrix input{pre_layer_norm ? Read(ln1_out) : Read(x), rows, width};
  Put(Product(input.T(), {of_inner.data(), rows, hidden}), linear1_weight_grad);

  Floats of_x = Product({of_inner.data(), rows, hidden}, AsMatrix(linear1_weight).T());
  if (pre_layer_norm) of_x = norm.Reverse(Read(x), x.numel(), of_x.data(), ln1_scale_grad, ln1_bias_grad);
  Put(Sum(of_x, add_residual ? of_sum.data() : nullptr), x_grad);
}
SIM_KERNEL(fused_feedforward_grad, FusedFeedforwardGradKernel, kFloats);

}  // namespace
}  // namespace sim::fused
