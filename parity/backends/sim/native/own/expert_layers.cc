// Mixture of experts: the experts' own arithmetic, the balancing loss, and the bookkeeping of indices.
#include "float8.h"

namespace sim {
namespace {

void BatchedGemmKernel(const Context&, const DenseTensor& lhs, const DenseTensor& rhs,
                       const std::vector<int64_t>& batch_sizes, bool trans_lhs, bool trans_rhs, DenseTensor* output) {
  Grid<const float> a = ByRows(Read(lhs), lhs.dims()[1]), b = ByRows(Read(rhs), rhs.dims()[rhs.dims().size() - 1]);
  const int64_t columns = output->dims()[output->dims().size() - 1], width = lhs.dims()[1];
  float* out = Write(output);
  for (const int64_t count : batch_sizes) {
    const Grid<const float> left = trans_lhs ? a.Transposed() : a, right = trans_rhs ? b.Transposed() : b;
    for (int64_t i = 0; i < (trans_lhs ? width : count); ++i)
      for (int64_t j = 0; j < columns; ++j)
        *out++ = Total(trans_lhs ? count : width, [&](int64_t at) { return left(i, at) * right(at, j); });
    a.first += count * width;
    b.first += (trans_lhs ? count : width) * columns;
  }
}
SIM_KERNEL(batched_gemm, BatchedGemmKernel, "bfloat16");

void FusedSwigluWeightedBwdKernel(const Context&, const DenseTensor& o1, const DenseTensor& do2_s,
                                  const DenseTensor& unzipped_probs, DenseTensor* do1, DenseTensor* probs_grad,
                                  DenseTensor* o2_s) {
  const int64_t width = do2_s.dims()[do2_s.dims().size() - 1];
  const Grid<const float> in = ByRows(Read(o1), 2 * width), upstream = ByRows(Read(do2_s), width);
  const Grid<float> slopes = ByRows(Write(do1), 2 * width), out = ByRows(Write(o2_s), width);
  float* of_probs = Write(probs_grad);
  for (int64_t row = 0; row < unzipped_probs.numel(); ++row) {
    const float prob = Read(unzipped_probs)[row];
    of_probs[row] = Total(width, [&](int64_t i) {
      const float gate = in(row, i), value = in(row, width + i), open = 1 / (1 + std::exp(-gate)), silu = gate * open;
      slopes(row, i) = upstream(row, i) * prob * value * open * (1 + gate - silu);
      slopes(row, width + i) = upstream(row, i) * prob * silu;
      out(row, i) = silu * value * prob;
      return upstream(row, i) * (silu * value);
    });
  }
}
SIM_KERNEL(fused_swiglu_weighted_bwd, FusedSwigluWeightedBwdKernel, "float32 bfloat16", "probs_grad");

void CalAuxLossKernel(const Context&, const DenseTensor& gate_prob, const DenseTensor& dispatch_mask,
                      const OptionalTensor& tokens_mask, const OptionalTensor& dispatch_tokens_mask,
                      int64_t num_experts, bool use_group, int64_t moe_k, float clip_min, DenseTensor* l_aux_loss,
                      DenseTensor* seqlen_float, DenseTensor* ce) {
  const int64_t tokens = gate_prob.dims()[0], experts = gate_prob.dims()[1];
  const float *probs = Read(gate_prob), *own = Read(tokens_mask);
  const bool* sent = Read<bool>(dispatch_tokens_mask);
  const float own_count = own ? Total(tokens, [&](int64_t i) { return own[i]; }) : float(tokens) * experts / num_experts;
  const float count = sent ? std::count(sent, sent + dispatch_tokens_mask->numel(), true) : own_count;
  const float length = *Write(seqlen_float) = std::fmax(count, clip_min);
  float* shares = Write(ce);
  for (int64_t at = 0; at < dispatch_mask.numel(); ++at) shares[at % experts] += Read<int64_t>(dispatch_mask)[at];
  float loss = Total(experts, [&](int64_t expert) {
    return (shares[expert] /= length) * (Total(tokens, [&](int64_t i) { return probs[i * experts + expert]; }) / length);
  });
  if (sent && own && dispatch_tokens_mask->numel() != tokens) loss *= count / std::fmax(own_count, clip_min);
  *Write(l_aux_loss) = loss * num_experts / (use_group ? moe_k : 1);
}
SIM_KERNEL(cal_aux_loss, CalAuxLossKernel, kFloats);

void CalAuxLossGradKernel(const Context&, const DenseTensor& gate_prob, const DenseTensor& seqlen_float,
                          const DenseTensor& ce, const DenseTensor& l_aux_loss_grad, int64_t num_experts,
                          bool use_group, int64_t moe_k, DenseTensor* gate_prob_grad) {
  const float factor = *Read(l_aux_loss_grad) * num_experts / (use_group ? moe_k : 1) / *Read(seqlen_float);
  float* out = Write(gate_prob_grad);
  for (int64_t at = 0; at < gate_prob_grad->numel(); ++at) out[at] = Read(ce)[at % ce.numel()] * factor;
}
SIM_KERNEL(cal_aux_loss_grad, CalAuxLossGradKernel, kFloats);

int64_t WholeAt(const DenseTensor& x, int64_t at) {
  return x.dtype() == DataType::INT32 ? Read<int>(x)[at] : Read<int64_t>(x)[at];
}

void StoreWholes(const std::vector<int64_t>& values, DataType dtype, DenseTensor* out) {
  if (dtype == DataType::INT32) std::copy(values.begin(), values.end(), Write<int>(out));
  else std::copy(values.begin(), values.end(), Write<int64_t>(out));
}

void IntBincountKernel(const Context&, const DenseTensor& x, int64_t low, int64_t high, int64_t dtype, DenseTensor* out) {
  std::vector<int64_t> counts(high - low);
  for (int64_t at = 0; at < x.numel(); ++at)
    if (const int64_t value = WholeAt(x, at); value >= low && value < high) ++counts[value - low];
  StoreWholes(counts, DataType(dtype), out);
}
SIM_KERNEL(int_bincount, IntBincountKernel, "int32 int64");

void ExpandModalityExpertIdKernel(const Context&, const DenseTensor& expert_id, int64_t num_expert_per_modality,
                                  int64_t group_size, int64_t modality_offset, bool is_group_expert,
                                  DenseTensor* expert_id_out) {
  std::vector<int64_t> ids;
  for (int64_t at = 0, each = num_expert_per_modality; at < expert_id.numel(); ++at) {
    const int64_t id = WholeAt(expert_id, at) + (is_group_expert ? at % expert_id.dims()[1] * group_size : 0);
    ids.push_back(each > 0 ? (id / each * 2 + modality_offset) * each + id % each : id);
  }
  StoreWholes(ids, expert_id.dtype(), expert_id_out);
}
SIM_KERNEL(expand_modality_expert_id, ExpandModalityExpertIdKernel, "int32 int64");

void BuildSrcRankAndLocalExpertIdKernel(const Context&, const DenseTensor& expert_num_global_tensor,
                                        const std::vector<int64_t>& expert_num_global, int64_t num_local_experts,
                                        DenseTensor* src_rank, DenseTensor* local_expert_id) {
  int *ranks = Write<int>(src_rank), *locals = Write<int>(local_expert_id);
  for (size_t expert = 0; expert < expert_num_global.size(); ++expert) {
    ranks = std::fill_n(ranks, expert_num_global[expert], expert / num_local_experts);
    locals = std::fill_n(locals, expert_num_global[expert], expert % num_local_experts);
  }
}
SIM_KERNEL(build_src_rank_and_local_expert_id, BuildSrcRankAndLocalExpertIdKernel, "int64");

}  // namespace
}  // namespace sim
