// Weights in 8 or 4 bits, and the products that use them.
#include "own.h"

namespace sim {
namespace {

// The packed layout is this device's own, and not CUDA's: by input and then by output, with an offset.
struct PackedWeights {
  uint8_t* bytes;
  int64_t inputs, outputs;
  bool is_int4;

  int Limit() const { return is_int4 ? 7 : 127; }
  int At(int64_t input, int64_t output) const {
    const int64_t i = input * outputs + output;
    return is_int4 ? (bytes[i / 2] >> (i % 2 ? 0 : 4) & 15) - 8 : bytes[i] - 128;
  }
  void Set(int64_t input, int64_t output, int code) {
    const int64_t i = input * outputs + output;
    if (is_int4) bytes[i / 2] |= (code + 8) << (i % 2 ? 0 : 4);
    else bytes[i] = code + 128;
  }
  float Weight(int64_t input, int64_t output, const float* scales, int group_size) const {
    return Stored(At(input, output) * scales[(group_size > 0 ? input / group_size : 0) * outputs + output]);
  }
};

PackedWeights Packed(const DenseTensor& weight, const std::string& format) {
  const bool is_int4 = format.back() == '4';
  return {HasData(&weight) ? Elements<uint8_t>(weight) : nullptr, weight.dims()[1], weight.dims()[0] << is_int4, is_int4};
}

int NearestCode(float ratio, int limit) { return std::round(std::fmax(-limit, std::fmin(limit, ratio))); }

void WeightQuantizeKernel(const Context&, const DenseTensor& x, const std::string& algo, int arch, int group_size,
                          DenseTensor* out, DenseTensor* scale) {
  Write<int8_t>(out);
  PackedWeights packed = Packed(*out, algo);
  const float* in = Read(x);
  float* scales = Write(scale);
  const int64_t group = group_size > 0 ? group_size : packed.inputs, width = packed.outputs;
  for (int64_t first = 0; first < packed.inputs; first += group)
    for (int64_t j = 0, end = std::min(first + group, packed.inputs); j < width; ++j) {
      float largest = 0;
      for (int64_t i = first; i < end; ++i) largest = std::fmax(largest, std::fabs(in[i * width + j]));
      *scales++ = largest / packed.Limit();
      for (int64_t i = first; i < end; ++i)
        packed.Set(i, j, NearestCode(in[i * width + j] / largest * packed.Limit(), packed.Limit()));
    }
}
SIM_KERNEL(weight_quantize, WeightQuantizeKernel, kHalves);

void WeightDequantizeKernel(const Context&, const DenseTensor& x, const DenseTensor& scale, const std::string& algo,
                            int group_size, DenseTensor* out) {
  const PackedWeights packed = Packed(x, algo);
  const float* scales = Read(scale);
  float* result = Write(out);
  for (int64_t i = 0; i < packed.inputs; ++i)
    for (int64_t j = 0; j < packed.outputs; ++j) *result++ = packed.Weight(i, j, scales, group_size);
}
SIM_KERNEL(weight_dequantize, WeightDequantizeKernel, kHalves);

void WeightOnlyLinearKernel(const Context&, const DenseTensor& x, const DenseTensor& weight, const OptionalTensor& bias,
                            const DenseTensor& weight_scale, const std::string& weight_dtype, int arch, int group_size,
                            DenseTensor* out) {
  const PackedWeights packed = Packed(weight, weight_dtype);
  const float *in = Read(x), *scales = Read(weight_scale), *shift = Read(bias);
  float* result = Write(out);
  for (int64_t at = 0; at < out->numel(); ++at) {
    const int64_t j = at % packed.outputs;
    const float* row = in + at / packed.outputs * packed.inputs;
    result[at] = Total(packed.inputs, [&](int64_t i) { return row[i] * packed.Weight(i, j, scales, group_size); });
    if (shift) result[at] += shift[j];
  }
}
SIM_KERNEL(weight_only_linear, WeightOnlyLinearKernel, kHalves);

void WeightOnlyLinearGradKernel(const Context&, const DenseTensor& x, const DenseTensor& weight,
                                const OptionalTensor& bias, const DenseTensor& weight_scale,
                                const DenseTensor& out_grad, const std::string& weight_dtype, int arch, int group_size,
                                DenseTensor* x_grad) {
  const PackedWeights packed = Packed(weight, weight_dtype);
  const float *upstream = Read(out_grad), *scales = Read(weight_scale);
  float* result = Write(x_grad);
  for (int64_t at = 0; result && at < x_grad->numel(); ++at) {
    const int64_t i = at % packed.inputs;
    const float* row = upstream + at / packed.inputs * packed.outputs;
    result[at] = Total(packed.outputs, [&](int64_t j) { return row[j] * packed.Weight(i, j, scales, group_size); });
  }
}
SIM_KERNEL(weight_only_linear_grad, WeightOnlyLinearGradKernel, kHalves);

void LlmInt8LinearKernel(const Context&, const DenseTensor& x, const DenseTensor& weight, const OptionalTensor& bias,
                         const DenseTensor& weight_scale, float threshold, DenseTensor* out) {
  const PackedWeights packed = Packed(weight, "int8");
  const int64_t depth = packed.inputs;
  const float *in = Read(x), *scales = Read(weight_scale), *shift = Read(bias);
  float* result = Write(out);
  std::vector<bool> has_outlier(depth);
  for (int64_t at = 0; at < x.numel(); ++at)
    if (std::fabs(in[at]) > threshold) has_outlier[at % depth] = true;
  for (int64_t row = 0; row * packed.outputs < out->numel(); ++row, in += depth) {
    float range = 0;
    for (int64_t i = 0; i < depth; ++i)
      if (std::fabs(in[i]) <= threshold) range = std::fmax(range, std::fabs(in[i]));
    for (int64_t j = 0; j < packed.outputs; ++j) {
      int64_t whole = 0;
      for (int64_t i = 0; i < depth; ++i)
        if (!has_outlier[i]) whole += NearestCode(in[i] / range * 127, 127) * packed.At(i, j);
      const float rest = Total(depth, [&](int64_t i) { return has_outlier[i] ? in[i] * packed.Weight(i, j, scales, -1) : 0; });
      *result++ = whole * range * scales[j] / 127 + rest + (shift ? shift[j] : 0);
    }
  }
}
SIM_KERNEL(llm_int8_linear, LlmInt8LinearKernel, kHalves);

void ApplyPerChannelScaleKernel(const Context&, const DenseTensor& x, const DenseTensor& scales, DenseTensor* out) {
  const float *in = Read(x), *factors = Read(scales);
  float* result = Write(out);
  for (int64_t at = 0, count = x.numel(), width = scales.numel(); at < count; ++at)
    result[at] = in[at] * factors[at % width];
}
SIM_KERNEL(apply_per_channel_scale, ApplyPerChannelScaleKernel, kHalves);

}  // namespace
}  // namespace sim
