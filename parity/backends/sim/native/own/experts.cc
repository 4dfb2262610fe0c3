// Mixture of experts: sending tokens to their experts, and bringing the results back.
#include <numeric>

#include "float8.h"

namespace sim {
namespace {

// Elements of any dtype.
void CopyTokenRow(const DenseTensor& from, int64_t row, DenseTensor* to, int64_t place) {
  const int64_t bytes = Extent(from, 1) * phi::SizeOf(from.dtype());
  if (bytes) memcpy(Elements<char>(*to) + place * bytes, Elements<char>(from) + row * bytes, bytes);
}

void ClearLike(const DenseTensor& like, DenseTensor* out) {
  void* memory = Host().Alloc(out, like.dtype());
  if (out->numel() > 0) memset(memory, 0, out->numel() * phi::SizeOf(like.dtype()));
}

int64_t CheckedRow(int64_t row, int64_t rows) {
  if (row < 0 || row >= rows) Fail("a token or an expert is out of range");
  return row;
}

void MoePermuteKernel(const Context&, const DenseTensor& hidden_states, const OptionalTensor& scale,
                      const DenseTensor& expert_routemap_topk, const DenseTensor& expert_prob_topk, int num_experts,
                      const std::vector<int>& tokens_per_expert, int padding_alignment, bool do_gather,
                      bool using_ue8m0_scale, bool return_expert_indices, int override_buffer_size,
                      DenseTensor* hidden_states_unzipped, DenseTensor* zipped_expertwise_rowmap,
                      DenseTensor* token_prob_unzipped, DenseTensor* scale_unzipped, DenseTensor* expert_indices) {
  const int64_t choices = expert_routemap_topk.dims()[1], places = token_prob_unzipped->numel();
  const int* routes = Read<int>(expert_routemap_topk);
  ClearLike(hidden_states, hidden_states_unzipped);
  ClearLike(scale ? *scale : expert_prob_topk, scale_unzipped);
  float* probs = Write(token_prob_unzipped);
  int *map = Write<int>(zipped_expertwise_rowmap), *owners = return_expert_indices ? Write<int>(expert_indices) : nullptr;
  std::fill_n(map, zipped_expertwise_rowmap->numel(), -1);
  if (owners) std::fill_n(owners, places, -1);
  std::vector<int64_t> next{0};
  for (const int count : tokens_per_expert)
    next.push_back(next.back() + (count + padding_alignment - 1) / padding_alignment * padding_alignment);
  for (int64_t at = 0; at < expert_routemap_topk.numel(); ++at) {
    if (routes[at] < 0) continue;
    const int64_t token = at / choices, place = CheckedRow(next[CheckedRow(routes[at], num_experts)]++, places);
    map[token * num_experts + routes[at]] = place;
    probs[place] = Read(expert_prob_topk)[at];
    if (owners) owners[place] = routes[at];
    if (do_gather) CopyTokenRow(hidden_states, token, hidden_states_unzipped, place);
    if (do_gather && scale) CopyTokenRow(*scale, token, scale_unzipped, place);
  }
}
SIM_KERNEL(moe_permute, MoePermuteKernel, "bfloat16 float8_e4m3fn", "token_prob_unzipped scale_unzipped");

void MoeUnpermuteKernel(const Context&, const DenseTensor& hidden_states_unzipped,
                        const DenseTensor& zipped_expertwise_rowmap, const DenseTensor& expert_routemap_topk,
                        const DenseTensor& token_prob_unzipped, int total_zipped_tokens_num, int num_experts,
                        bool use_mix_precision, bool using_weighted_combine, DenseTensor* hidden_states,
                        DenseTensor* expert_prob_topk) {
  const int64_t places = hidden_states_unzipped.dims()[0], width = hidden_states_unzipped.dims()[1];
  const int64_t choices = expert_routemap_topk.dims()[1];
  const float *in = Read(hidden_states_unzipped), *probs = Read(token_prob_unzipped);
  const int *map = Read<int>(zipped_expertwise_rowmap), *routes = Read<int>(expert_routemap_topk);
  float *out = Write(hidden_states), *chosen = Write(expert_prob_topk);
  for (int64_t token = 0; token < total_zipped_tokens_num; ++token, map += num_experts, out += width) {
    for (int64_t at = token * choices; at < (token + 1) * choices; ++at)
      if (routes[at] >= 0) chosen[at] = probs[CheckedRow(map[CheckedRow(routes[at], num_experts)], places)];
    for (int expert = 0; expert < num_experts; ++expert)
      for (int64_t i = 0, place = map[expert]; place >= 0 && i < width; ++i) {
        out[i] += in[CheckedRow(place, places) * width + i] * (using_weighted_combine ? probs[place] : 1);
        if (!use_mix_precision) out[i] = Stored(out[i]);
      }
  }
}
SIM_KERNEL(moe_unpermute, MoeUnpermuteKernel, "bfloat16", "expert_prob_topk");

// Calls visit(choice, element of x, element of y) for all that a combination adds up.
template <typename Visit>
void EachCombined(const DenseTensor& x, const DenseTensor& scatter_index, const Visit& visit) {
  const int64_t width = x.dims()[1], choices = scatter_index.dims()[1];
  for (int64_t at = 0; at < scatter_index.numel(); ++at) {
    const int64_t place = CheckedRow(Read<int>(scatter_index)[at], x.dims()[0]);
    for (int64_t i = 0; i < width; ++i) visit(at, place * width + i, at / choices * width + i);
  }
}

void MoeCombineKernel(const Context&, const DenseTensor& x, const DenseTensor& combine_weights,
                      const DenseTensor& scatter_index, DenseTensor* y) {
  const float *in = Read(x), *weights = Read(combine_weights);
  float* out = Write(y);
  EachCombined(x, scatter_index, [&](int64_t choice, int64_t from, int64_t to) { out[to] += weights[choice] * in[from]; });
}
SIM_KERNEL(moe_combine, MoeCombineKernel, kFloats);

// The gradient of the weights is left as its terms, one for each column.
void MoeCombineGradKernel(const Context&, const DenseTensor& x, const DenseTensor& combine_weights,
                          const DenseTensor& scatter_index, const DenseTensor& y_grad, DenseTensor* x_grad,
                          DenseTensor* combine_weights_grad) {
  const float *in = Read(x), *weights = Read(combine_weights), *upstream = Read(y_grad);
  float *out = Write(x_grad), *terms = Write(combine_weights_grad);
  EachCombined(x, scatter_index, [&](int64_t choice, int64_t from, int64_t to) {
    if (out && weights[choice] != 0) out[from] += weights[choice] * upstream[to];
    if (terms) *terms++ = in[from] * upstream[to];
  });
}
SIM_KERNEL(moe_combine_grad, MoeCombineGradKernel, kFloats);

void MoeCombineNoWeightKernel(const Context&, const DenseTensor& x, const DenseTensor& combine_weight,
                              const DenseTensor& scatter_index, float epsilon, DenseTensor* y) {
  const float *in = Read(x), *weights = Read(combine_weight);
  float* out = Write(y);
  EachCombined(x, scatter_index, [&](int64_t choice, int64_t from, int64_t to) {
    if (std::fabs(weights[choice]) > epsilon) out[to] += in[from];
  });
}
SIM_KERNEL(moe_combine_no_weight, MoeCombineNoWeightKernel, kFloats);

void MoeCombineNoWeightGradKernel(const Context&, const DenseTensor& x, const DenseTensor& combine_weight,
                                  const DenseTensor& scatter_index, const DenseTensor& y_grad, float epsilon,
                                  DenseTensor* x_grad) {
  const float *weights = Read(combine_weight), *upstream = Read(y_grad);
  float* out = Write(x_grad);
  EachCombined(x, scatter_index, [&](int64_t choice, int64_t from, int64_t to) {
    if (std::fabs(weights[choice]) > epsilon) out[from] += upstream[to];
  });
}
SIM_KERNEL(moe_combine_no_weight_grad, MoeCombineNoWeightGradKernel, kFloats);

// For each expert, the choices of it (token * k + rank of the choice), in the order in which they get a place.
std::vector<std::vector<int64_t>> ExpertQueues(const DenseTensor& expert_id, int64_t experts, bool first_choices_first) {
  const int64_t tokens = expert_id.dims()[0], k = expert_id.dims()[1];
  std::vector<std::vector<int64_t>> queues(experts);
  for (int64_t i = 0; i < tokens * k; ++i) {
    const int64_t choice = first_choices_first ? i % tokens * k + i / tokens : i;
    queues[CheckedRow(Read<int>(expert_id)[choice], experts)].push_back(choice);
  }
  return queues;
}

// Where the row at `place` lies once each rank's experts are interleaved for an all-to-all exchange.
int64_t ExchangedPlace(int64_t place, int64_t experts, int64_t capacity, int64_t world_size) {
  const int64_t expert = place / capacity, local = experts / world_size;
  return (expert % local * world_size + expert / local) * capacity + place % capacity;
}

void GateAndDispatch(const DenseTensor& x, const DenseTensor& gate_logits, const OptionalTensor& corr_bias, int64_t k,
                     int64_t capacity, bool use_pad, int64_t world_size, DenseTensor* y, DenseTensor* combine_weights,
                     DenseTensor* scatter_index, DenseTensor* expert_offset, DenseTensor* expert_id) {
  const int64_t tokens = x.dims()[0], experts = gate_logits.dims()[1];
  const float *gate = Read(gate_logits), *bias = Read(corr_bias);
  Write(y);
  float* weights = Write(combine_weights);
  int *places = Write<int>(scatter_index), *chosen = Write<int>(expert_id);
  int64_t *ends = Write<int64_t>(expert_offset), start = 0;
  std::vector<int> order(experts);
  for (int64_t token = 0; token < tokens; ++token) {
    const auto score = [&](int expert) { return gate[token * experts + expert] + (bias ? bias[expert] : 0); };
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return score(a) > score(b); });
    std::copy_n(order.begin(), k, chosen + token * k);
  }
  const auto queues = ExpertQueues(*expert_id, experts, use_pad);
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (int64_t i = 0; i < std::min<int64_t>(queues[expert].size(), capacity); ++i) {
      const int64_t choice = queues[expert][i], token = choice / k, place = (use_pad ? expert * capacity : start) + i;
      weights[choice] = gate[token * experts + expert];
      places[choice % k * tokens + token] = place;
      CopyTokenRow(x, token, y, use_pad ? ExchangedPlace(place, experts, capacity, world_size) : place);
    }
    ends[expert] = start += queues[expert].size();
  }
}

// A choice that was dropped has a weight of zero, and takes no gradient.
void UndoDispatch(const DenseTensor& combine_weights, const DenseTensor& scatter_index, const DenseTensor& y_grad,
                  DenseTensor* x_grad, const std::function<int64_t(int64_t)>& row_of) {
  const int64_t tokens = combine_weights.dims()[0], k = combine_weights.dims()[1];
  const float* upstream = Read(y_grad);
  float* out = Write(x_grad);
  for (int64_t choice = 0; out && choice < tokens * k; ++choice) {
    if (!(Read(combine_weights)[choice] > 0)) continue;
    const int64_t width = x_grad->dims()[1], row = row_of(Read<int>(scatter_index)[choice % k * tokens + choice / k]);
    for (int64_t i = 0; i < width; ++i) out[choice / k * width + i] += upstream[row * width + i];
  }
}

void UndoGate(const DenseTensor& combine_weights, const DenseTensor& expert_id, const DenseTensor& upstream,
              DenseTensor* gate_logits_grad) {
  float* out = Write(gate_logits_grad);
  for (int64_t choice = 0, k = expert_id.dims()[1]; out && choice < expert_id.numel(); ++choice)
    if (HasData(&upstream) && Read(combine_weights)[choice] > 0)
      out[choice / k * gate_logits_grad->dims()[1] + Read<int>(expert_id)[choice]] = Read(upstream)[choice];
}

void MoeGateDispatchKernel(const Context&, const DenseTensor& x, const DenseTensor& gate_logits,
                           const OptionalTensor& corr_bias, int64_t k, int64_t capacity, bool use_pad, DenseTensor* y,
                           DenseTensor* combine_weights, DenseTensor* scatter_index, DenseTensor* expert_offset,
                           DenseTensor* expert_id) {
  GateAndDispatch(x, gate_logits, corr_bias, k, capacity, use_pad, 1, y, combine_weights, scatter_index, expert_offset,
                  expert_id);
}
SIM_KERNEL(moe_gate_dispatch, MoeGateDispatchKernel, kFloats, "combine_weights");

void MoeGateDispatchGradKernel(const Context&, const DenseTensor& combine_weights, const DenseTensor& scatter_index,
                               const DenseTensor& expert_id, const DenseTensor& y_grad,
                               const DenseTensor& combine_weights_grad, int64_t k, int64_t capacity, bool use_pad,
                               DenseTensor* x_grad, DenseTensor* gate_logits_grad) {
  UndoDispatch(combine_weights, scatter_index, y_grad, x_grad, [](int64_t place) { return place; });
  UndoGate(combine_weights, expert_id, combine_weights_grad, gate_logits_grad);
}
SIM_KERNEL(moe_gate_dispatch_grad, MoeGateDispatchGradKernel, kFloats, "gate_logits_grad");

void MoeGateDispatchPermuteKernel(const Context&, const DenseTensor& x, const DenseTensor& gate_logits,
                                  const OptionalTensor& corr_bias, int64_t k, int64_t capacity, int64_t world_size,
                                  DenseTensor* y, DenseTensor* combine_weights, DenseTensor* scatter_index,
                                  DenseTensor* expert_offset, DenseTensor* expert_id) {
  GateAndDispatch(x, gate_logits, corr_bias, k, capacity, true, world_size, y, combine_weights, scatter_index,
                  expert_offset, expert_id);
}
SIM_KERNEL(moe_gate_dispatch_permute, MoeGateDispatchPermuteKernel, kFloats, "combine_weights");

void MoeGateDispatchPermuteGradKernel(const Context&, const DenseTensor& combine_weights,
                                      const DenseTensor& scatter_index, const DenseTensor& expert_id,
                                      const DenseTensor& y_grad, const DenseTensor& combine_weights_grad, int64_t k,
                                      int64_t capacity, int64_t world_size, DenseTensor* x_grad,
                                      DenseTensor* gate_logits_grad) {
  const int64_t experts = y_grad.dims()[0] * world_size;
  UndoDispatch(combine_weights, scatter_index, y_grad, x_grad,
               [&](int64_t place) { return ExchangedPlace(place, experts, capacity, world_size); });
  UndoGate(combine_weights, expert_id, combine_weights_grad, gate_logits_grad);
}
SIM_KERNEL(moe_gate_dispatch_permute_grad, MoeGateDispatchPermuteGradKernel, kFloats, "gate_logits_grad");

void MoeGateDispatchAndQuantKernel(const Context&, const DenseTensor& x, const DenseTensor& gate_logits,
                                   const OptionalTensor& corr_bias, int64_t k, int64_t capacity, bool use_pad,
                                   bool use_pow2_scale, DenseTensor* out_fp8, DenseTensor* scale,
                                   DenseTensor* combine_weights, DenseTensor* scatter_index, DenseTensor* expert_offset,
                                   DenseTensor* expert_id) {
  DenseTensor y;
  y.Resize(out_fp8->dims());
  GateAndDispatch(x, gate_logits, corr_bias, k, capacity, use_pad, 1, &y, combine_weights, scatter_index, expert_offset,
                  expert_id);
  const int64_t width = x.dims()[1];
  QuantizeBlocks(ByRows(Read(y), width), Extent(y, 0, y.dims().size() - 1), width, 1, use_pow2_scale,
                 ByRows(Write<Float8>(out_fp8), width), ByRows(Write(scale), BlocksIn(width)));
}
SIM_KERNEL(moe_gate_dispatch_and_quant, MoeGateDispatchAndQuantKernel, "bfloat16", "scale combine_weights");

void MoeGateDispatchPartialNosoftmaxtopkKernel(
    const Context&, const DenseTensor& x, const DenseTensor& combine_weights, const DenseTensor& expert_id, int64_t k,
    int64_t capacity, int64_t num_experts, bool use_pad, int64_t expert_start_index, int64_t expert_end_index,
    bool reverse_token_drop, DenseTensor* y, DenseTensor* combine_weights_out, DenseTensor* scatter_index,
    DenseTensor* scatter_index_rev, DenseTensor* expert_offset, DenseTensor* expert_nums_local) {
  const int64_t tokens = x.dims()[0];
  auto queues = ExpertQueues(expert_id, num_experts, true);
  int64_t *asked = Write<int64_t>(expert_offset), *held = Write<int64_t>(expert_nums_local);
  for (int64_t expert = 0; expert < num_experts; ++expert) asked[expert] = queues[expert].size();
  std::vector<int64_t> seated;  // the choice at each place, or -1
  for (int64_t expert = expert_start_index; expert < expert_end_index; ++expert) {
    auto& queue = queues[CheckedRow(expert, num_experts)];
    if (reverse_token_drop && !use_pad) std::reverse(queue.begin(), queue.end());
    queue.resize(std::min(asked[expert], capacity));
    std::sort(queue.begin(), queue.end());
    held[expert] = use_pad ? asked[expert] : queue.size();
    if (use_pad) queue.resize(capacity, -1);
    seated.insert(seated.end(), queue.begin(), queue.end());
  }
  const int64_t rows = seated.size();
  Write(&y->Resize({rows, x.dims()[1]}));
  float* weights = Write(combine_weights_out);
  int *places = Write<int>(scatter_index), *sources = Write<int>(&scatter_index_rev->Resize({rows}));
  for (int64_t place = 0; place < rows; ++place) {
    const int64_t choice = seated[place];
    sources[place] = choice < 0 ? tokens : choice / k;
    if (choice < 0) continue;
    weights[choice] = Read(combine_weights)[choice];
    places[choice % k * tokens + choice / k] = place;
    CopyTokenRow(x, choice / k, y, place);
  }
}
SIM_KERNEL(moe_gate_dispatch_partial_nosoftmaxtopk, MoeGateDispatchPartialNosoftmaxtopkKernel, kFloats,
           "combine_weights_out");

void MoeGateDispatchPartialNosoftmaxtopkGradKernel(
    const Context&, const DenseTensor& combine_weights_out, const DenseTensor& scatter_index,
    const DenseTensor& scatter_index_rev, const DenseTensor& expert_offset, const DenseTensor& expert_nums_local,
    const DenseTensor& y_grad, const DenseTensor& combine_weights_out_grad, int64_t k, int64_t capacity, bool use_pad,
    int64_t expert_start_index, int64_t expert_end_index, DenseTensor* x_grad, DenseTensor* combine_weights_grad) {
  UndoDispatch(combine_weights_out, scatter_index, y_grad, x_grad, [](int64_t place) { return place; });
  const float *weights = Read(combine_weights_out), *upstream = Read(combine_weights_out_grad);
  float* out = Write(combine_weights_grad);
  for (int64_t at = 0; out && upstream && at < combine_weights_out.numel(); ++at)
    if (weights[at] > 0) out[at] = upstream[at];
}
SIM_KERNEL(moe_gate_dispatch_partial_nosoftmaxtopk_grad, MoeGateDispatchPartialNosoftmaxtopkGradKernel, kFloats,
           "combine_weights_grad");

}  // namespace
}  // namespace sim
