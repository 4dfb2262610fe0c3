// Quantizing to float8 and back, and its product.
#include "float8.h"

namespace sim {
namespace {

std::vector<float> Dequantized(const DenseTensor& x, const DenseTensor& scale) {
  const int64_t width = x.dims()[1];
  const Float8* in = Read<Float8>(x);
  const Grid<const float> scales = ByRows(Read(scale), BlocksIn(width));
  std::vector<float> values(x.numel());
  for (size_t at = 0; at < values.size(); ++at)
    values[at] = Round(float(in[at]) * scales(at / width, at % width / kScaleBlock), kBFloat16);
  return values;
}

void FusedActDequantKernel(const Context&, const DenseTensor& x, const DenseTensor& x_scale, DenseTensor* out) {
  const std::vector<float> values = Dequantized(x, x_scale);
  std::copy(values.begin(), values.end(), Write(out));
}
SIM_KERNEL(fused_act_dequant, FusedActDequantKernel, "float8_e4m3fn");

void Fp8QuantBlockwiseKernel(const Context&, const DenseTensor& x, float epsilon, bool using_1x128_vec_quant,
                             bool input_transpose, bool output_scale_transpose, bool return_transpose_only,
                             bool using_e5m2, bool using_pow2_scale, bool using_ue8m0_scale, DenseTensor* out,
                             DenseTensor* scale, DenseTensor* out_transposed, DenseTensor* scale_transposed) {
  const int64_t height = using_1x128_vec_quant ? 1 : kScaleBlock;
  if (using_ue8m0_scale && height > 1) Fail("packed exponents are implemented for blocks of 1 x 128 alone");
  const auto quantize = [&](Grid<const float> in, int64_t rows, int64_t columns, DenseTensor* to, DenseTensor* scales) {
    const int64_t across = BlocksIn(columns), down = (rows + height - 1) / height, width = scales->dims()[1];
    std::vector<float> found(down * across);
    QuantizeBlocks(in, rows, columns, height, using_pow2_scale || using_ue8m0_scale, ByRows(Write<Float8>(to), columns),
                   ByRows(found.data(), across), epsilon);
    uint32_t* first = using_ue8m0_scale ? (uint32_t*)Write<int>(scales) : (uint32_t*)Write(scales);
    const Grid<uint32_t> stored = output_scale_transpose ? ByRows(first, width).Transposed() : ByRows(first, width);
    for (size_t at = 0; at < found.size(); ++at) {
      const uint32_t bits = BitCast<uint32_t>(found[at]), block = at % across;
      if (using_ue8m0_scale) stored(at / across, block / 4) |= bits >> 23 << block % 4 * 8;
      else stored(at / across, block) = bits;
    }
  };
  const int64_t rows = x.dims()[0], columns = x.dims()[1];
  if (!return_transpose_only) quantize(ByRows(Read(x), columns), rows, columns, out, scale);
  if (input_transpose) quantize(ByRows(Read(x), columns).Transposed(), columns, rows, out_transposed, scale_transposed);
}
SIM_KERNEL(fp8_quant_blockwise, Fp8QuantBlockwiseKernel, kHalves, "scale scale_transposed");

void QuantizeStacked(const std::vector<const DenseTensor*>& matrices, bool transpose, DenseTensor* out,
                     DenseTensor* scale) {
  const int64_t rows = matrices[0]->dims()[transpose], columns = matrices[0]->dims()[!transpose];
  Grid<Float8> to = ByRows(Write<Float8>(out), columns);
  Grid<float> scales = ByRows(Write(scale), BlocksIn(columns));
  for (const DenseTensor* matrix : matrices) {
    const Grid<const float> in = ByRows(Read(*matrix), matrix->dims()[1]);
    QuantizeBlocks(transpose ? in.Transposed() : in, rows, columns, kScaleBlock, false, to, scales);
    to.first += rows * columns;
    scales.first += BlocksIn(rows) * BlocksIn(columns);
  }
}

void FusedStackQuantKernel(const Context&, const std::vector<const DenseTensor*>& x, DenseTensor* out,
                           DenseTensor* scale) {
  QuantizeStacked(x, false, out, scale);
}
SIM_KERNEL(fused_stack_quant, FusedStackQuantKernel, "bfloat16", "scale");

void FusedStackTransposeQuantKernel(const Context&, const std::vector<const DenseTensor*>& x, DenseTensor* out,
                                    DenseTensor* scale) {
  QuantizeStacked(x, true, out, scale);
}
SIM_KERNEL(fused_stack_transpose_quant, FusedStackTransposeQuantKernel, "bfloat16", "scale");

void QuantizeByExpert(Grid<const float> in, int64_t width, const std::vector<int64_t>& counts, bool power_of_two,
                      const std::vector<DenseTensor*>& outs, const std::vector<DenseTensor*>& scales) {
  for (size_t expert = 0; expert < counts.size(); ++expert) {
    const int64_t count = counts[expert];
    QuantizeBlocks(in.Transposed(), width, count, 1, power_of_two, ByRows(Write<Float8>(outs[expert]), count),
                   ByRows(Write(scales[expert]), width).Transposed());
    in.first += count * in.row_step;
  }
}

void FusedTransposeSplitQuantKernel(const Context&, const DenseTensor& x, const OptionalTensor& input_scales,
                                    const std::vector<int64_t>& tokens_per_expert, bool pow_2_scales,
                                    std::vector<DenseTensor*> outs, std::vector<DenseTensor*> scales) {
  const std::vector<float> widened = input_scales ? Dequantized(x, *input_scales) : std::vector<float>();
  const float* in = input_scales ? widened.data() : Read(x);
  QuantizeByExpert(ByRows(in, x.dims()[1]), x.dims()[1], tokens_per_expert, pow_2_scales, outs, scales);
}
SIM_KERNEL(fused_transpose_split_quant, FusedTransposeSplitQuantKernel, "float32 bfloat16 float8_e4m3fn", "scales");

void FusedTransposeWlchSplitQuantKernel(const Context&, const DenseTensor& x,
                                        const std::vector<int64_t>& tokens_per_expert, bool pow_2_scales,
                                        std::vector<DenseTensor*> outs, std::vector<DenseTensor*> scales) {
  const int64_t ranks = x.dims()[0], experts = x.dims()[1], chunk = Extent(x, 2);
  std::vector<float> by_expert;
  for (int64_t expert = 0; expert < experts; ++expert)
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const float* first = Read(x) + (rank * experts + expert) * chunk;
      by_expert.insert(by_expert.end(), first, first + chunk);
    }
  QuantizeByExpert(ByRows<const float>(by_expert.data(), x.dims()[3]), x.dims()[3], tokens_per_expert, pow_2_scales,
                   outs, scales);
}
SIM_KERNEL(fused_transpose_wlch_split_quant, FusedTransposeWlchSplitQuantKernel, "bfloat16", "scales");

void FusedWeightedSwigluActQuantKernel(const Context&, const DenseTensor& x, const OptionalTensor& prob,
                                       bool using_pow2_scaling, DenseTensor* out, DenseTensor* scale) {
  const int64_t rows = out->dims()[0], width = out->dims()[1];
  const Grid<const float> in = ByRows(Read(x), 2 * width);
  const float* weights = Read(prob);
  std::vector<float> values;
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t j = 0; j < width; ++j)
      values.push_back(in(i, j) / (1 + std::exp(-in(i, j))) * in(i, width + j) * (weights ? weights[i] : 1));
  QuantizeBlocks(ByRows<const float>(values.data(), width), rows, width, 1, using_pow2_scaling,
                 ByRows(Write<Float8>(out), width), ByRows(Write(scale), BlocksIn(width)));
}
SIM_KERNEL(fused_weighted_swiglu_act_quant, FusedWeightedSwigluActQuantKernel, "float32 bfloat16", "scale");

void Fp8Fp8HalfGemmFusedKernel(const Context&, const DenseTensor& x, const DenseTensor& y, const OptionalTensor& bias,
                               bool transpose_x, bool transpose_y, float scale, const std::string& output_dtype,
                               const std::string& activation_type, DenseTensor* out) {
  if (transpose_x || !transpose_y) Fail("float8 products take x as it is, and y transposed");
  const int rank = x.dims().size();
  const int64_t rows = x.dims()[rank - 2], depth = x.dims()[rank - 1], columns = y.dims()[rank - 2];
  const Float8 *left = Read<Float8>(x), *right = Read<Float8>(y);
  const float* shift = Read(bias);
  float* result = Write(out);
  for (int64_t at = 0; at < out->numel(); ++at) {
    const Float8 *a = left + at / columns * depth, *b = right + (at / (rows * columns) * columns + at % columns) * depth;
    float z = scale * Total(depth, [&](int64_t i) { return float(a[i]) * float(b[i]); });
    if (shift) z += shift[at % columns];
    if (activation_type == "relu" && z < 0) z = 0;
    if (activation_type == "gelu") z *= (1 + std::tanh(0.7978845608f * z * (1 + 0.044715f * z * z))) / 2;
    result[at] = z;
  }
}
SIM_KERNEL(fp8_fp8_half_gemm_fused, Fp8Fp8HalfGemmFusedKernel, "float8_e4m3fn");

}  // namespace
}  // namespace sim
