// Attention over whole sequences: flash attention in its several layouts, and its relatives.
#include "attention.h"

namespace sim::attention {
namespace {

using Sequences = std::vector<Attention::Sequence>;

// The query, key and value; or their gradients.
struct Triple {
  Vectors q, k, v;
};

Triple Apart(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v) {
  Require(Extent(k, 0, k.dims().size() - 1) == Extent(v, 0, v.dims().size() - 1), "a value for each key");
  return {TokensFirst(q, Read(q)), TokensFirst(k, Read(k)), TokensFirst(v, Read(v))};
}

// [..., group + 2, heads, width], with `rows` tokens from one sequence to the next.
Triple Packed(const DenseTensor& qkv, const float* data, int64_t rows) {
  const int rank = qkv.dims().size();
  const int64_t group = qkv.dims()[rank - 3] - 2, heads = qkv.dims()[rank - 2], width = qkv.dims()[rank - 1];
  const int64_t token = Extent(qkv, rank - 3);
  const Vectors q{const_cast<float*>(data), group * heads, width, rows * token, token, width};
  Vectors k = q.Over(q.At(0, 0, q.heads));
  k.heads = heads;
  return {q, k, k.Over(k.At(0, 0, heads))};
}

Attention OfBatch(const Triple& x, int64_t batch, int64_t queries, int64_t keys, const OptionalTensor& mask,
                  bool causal) {
  return {x.q, x.k, x.v, Sequences(batch, {0, queries, 0, keys}),
          Causal(DenseMask(mask, batch, x.q.heads, queries, keys), causal), 1 / std::sqrt(float(x.q.width))};
}

Attention OfBatch(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v, const OptionalTensor& mask,
                  bool causal) {
  Require(q.dims()[0] == k.dims()[0], "keys for each sequence of queries");
  return OfBatch(Apart(q, k, v), q.dims()[0], q.dims()[1], k.dims()[1], mask, causal);
}

// Sequences that lie end to end; or, with `rows`, that many tokens apart.
Attention OfLengths(const Triple& x, const DenseTensor& cu_seqlens_q, const DenseTensor& cu_seqlens_k, int64_t queries,
                    int64_t keys, const OptionalTensor& mask, float scale, bool causal, int64_t rows = 0) {
  const int *q = Read<int>(cu_seqlens_q), *k = Read<int>(cu_seqlens_k);
  Require(cu_seqlens_q.numel() == cu_seqlens_k.numel(), "keys for each sequence of queries");
  Require(!mask, "no mask for sequences of several lengths");
  Sequences sequences;
  for (int64_t s = 0; s + 1 < cu_seqlens_q.numel(); ++s) {
    const Attention::Sequence each{rows ? 0 : q[s], q[s + 1] - q[s], rows ? 0 : k[s], k[s + 1] - k[s]};
    Require(q[s] >= 0 && k[s] >= 0 && s * rows + each.first_query + each.queries <= queries &&
                s * rows + each.first_key + each.keys <= keys,
            "sequences that lie within their tensors");
    sequences.push_back(each);
  }
  return {x.q, x.k, x.v, sequences, Causal(DenseMask(mask, 0, 0, 0, 0), causal), scale};
}

// `out` with `rows` tokens from one sequence to the next, where it has no axis for that.
Vectors Result(const DenseTensor& out, const float* data, int64_t rows) {
  Vectors result = TokensFirst(out, data);
  result.sequence_stride += rows * result.token_stride;
  return result;
}

// [batch, heads, tokens], or [heads, tokens].
Vectors Logarithms(const DenseTensor& lse, const float* data, int64_t rows) {
  const int rank = lse.dims().size();
  return {const_cast<float*>(data), lse.dims()[rank - 2], 1, rank == 3 ? Extent(lse, 1) : rows, 1, lse.dims()[rank - 1]};
}

void Forward(const Attention& attention, bool drops, DenseTensor* out, DenseTensor* lse, DenseTensor* seed_offset,
             int64_t rows = 0) {
  if (drops) Fail("dropout inside attention is not implemented");
  const auto dims = out->dims();
  lse->Resize(dims.size() == 4 ? phi::DDim{dims[0], dims[2], dims[1]} : phi::DDim{dims[1], dims[0]});
  if (seed_offset) Write<int64_t>(&seed_offset->Resize({2}));
  attention.Forward(Result(*out, Write(out), rows), Logarithms(*lse, Write(lse), rows));
}

void Backward(const Attention& attention, const DenseTensor& out, const DenseTensor& lse, const DenseTensor& out_grad,
              const Triple& grads, int64_t rows = 0) {
  attention.Backward(Result(out, Read(out), rows), Logarithms(lse, Read(lse), rows), Read(out_grad), grads.q, grads.k,
                     grads.v);
}

void Backward(const Attention& attention, const DenseTensor& out, const DenseTensor& lse, const DenseTensor& out_grad,
              DenseTensor* q_grad, DenseTensor* k_grad, DenseTensor* v_grad) {
  Backward(attention, out, lse, out_grad,
           {attention.q.Over(Write(q_grad)), attention.k.Over(Write(k_grad)), attention.v.Over(Write(v_grad))});
}

void FlashAttnKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                     const OptionalTensor& fixed_seed_offset, const OptionalTensor& attn_mask, float dropout,
                     bool causal, bool return_softmax, bool is_test, const std::string& rng_name, DenseTensor* out,
                     DenseTensor* softmax, DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  Forward(OfBatch(q, k, v, attn_mask, causal), dropout > 0 && !is_test, out, softmax_lse, seed_offset);
}
SIM_KERNEL(flash_attn, FlashAttnKernel, kFloats, "softmax_lse");

void FlashAttnGradKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                         const DenseTensor& out, const DenseTensor& softmax_lse, const DenseTensor& seed_offset,
                         const OptionalTensor& attn_mask, const DenseTensor& out_grad, float dropout, bool causal,
                         DenseTensor* q_grad, DenseTensor* k_grad, DenseTensor* v_grad) {
  Backward(OfBatch(q, k, v, attn_mask, causal), out, softmax_lse, out_grad, q_grad, k_grad, v_grad);
}
SIM_KERNEL(flash_attn_grad, FlashAttnGradKernel, kFloats);

Attention OfPackedBatch(const DenseTensor& qkv, const OptionalTensor& mask, bool causal) {
  const int64_t length = qkv.dims()[1];
  return OfBatch(Packed(qkv, Read(qkv), length), qkv.dims()[0], length, length, mask, causal);
}

void FlashAttnQkvpackedKernel(const Context&, const DenseTensor& qkv, const OptionalTensor& fixed_seed_offset,
                              const OptionalTensor& attn_mask, float dropout, bool causal, bool return_softmax,
                              bool is_test, const std::string& rng_name, DenseTensor* out, DenseTensor* softmax,
                              DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  Forward(OfPackedBatch(qkv, attn_mask, causal), dropout > 0 && !is_test, out, softmax_lse, seed_offset);
}
SIM_KERNEL(flash_attn_qkvpacked, FlashAttnQkvpackedKernel, kFloats, "softmax_lse");

void FlashAttnQkvpackedGradKernel(const Context&, const DenseTensor& qkv, const DenseTensor& out,
                                  const DenseTensor& softmax_lse, const DenseTensor& seed_offset,
                                  const OptionalTensor& attn_mask, const DenseTensor& out_grad, float dropout,
                                  bool causal, DenseTensor* qkv_grad) {
  Backward(OfPackedBatch(qkv, attn_mask, causal), out, softmax_lse, out_grad,
           Packed(qkv, Write(qkv_grad), qkv.dims()[1]));
}
SIM_KERNEL(flash_attn_qkvpacked_grad, FlashAttnQkvpackedGradKernel, kFloats);

void FlashAttnUnpaddedKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                             const DenseTensor& cu_seqlens_q, const DenseTensor& cu_seqlens_k,
                             const OptionalTensor& fixed_seed_offset, const OptionalTensor& attn_mask,
                             const phi::Scalar& max_seqlen_q, const phi::Scalar& max_seqlen_k, float scale,
                             float dropout, bool causal, bool return_softmax, bool is_test, const std::string& rng_name,
                             DenseTensor* out, DenseTensor* softmax, DenseTensor* softmax_lse,
                             DenseTensor* seed_offset) {
  Forward(OfLengths(Apart(q, k, v), cu_seqlens_q, cu_seqlens_k, q.dims()[0], k.dims()[0], attn_mask, scale, causal),
          dropout > 0 && !is_test, out, softmax_lse, seed_offset);
}
SIM_KERNEL(flash_attn_unpadded, FlashAttnUnpaddedKernel, kFloats, "softmax_lse");

void FlashAttnUnpaddedGradKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                                 const DenseTensor& cu_seqlens_q, const DenseTensor& cu_seqlens_k,
                                 const DenseTensor& out, const DenseTensor& softmax_lse, const DenseTensor& seed_offset,
                                 const OptionalTensor& attn_mask, const DenseTensor& out_grad,
                                 const phi::Scalar& max_seqlen_q, const phi::Scalar& max_seqlen_k, float scale,
                                 float dropout, bool causal, DenseTensor* q_grad, DenseTensor* k_grad,
                                 DenseTensor* v_grad) {
  Backward(OfLengths(Apart(q, k, v), cu_seqlens_q, cu_seqlens_k, q.dims()[0], k.dims()[0], attn_mask, scale, causal),
           out, softmax_lse, out_grad, q_grad, k_grad, v_grad);
}
SIM_KERNEL(flash_attn_unpadded_grad, FlashAttnUnpaddedGradKernel, kFloats);

void FlashAttnVarlenQkvpackedKernel(const Context&, const DenseTensor& qkv, const DenseTensor& cu_seqlens_q,
                                    const DenseTensor& cu_seqlens_k, const OptionalTensor& fixed_seed_offset,
                                    const OptionalTensor& attn_mask, const phi::Scalar& max_seqlen_q,
                                    const phi::Scalar& max_seqlen_k, float scale, float dropout, bool causal,
                                    bool return_softmax, bool is_test, const std::string& rng_name, bool varlen_padded,
                                    DenseTensor* out, DenseTensor* softmax, DenseTensor* softmax_lse,
                                    DenseTensor* seed_offset) {
  const int64_t rows = varlen_padded ? max_seqlen_q.to<int64_t>() : 0, tokens = qkv.dims()[0];
  Forward(OfLengths(Packed(qkv, Read(qkv), rows), cu_seqlens_q, cu_seqlens_k, tokens, tokens, attn_mask, scale, causal,
                    rows),
          dropout > 0 && !is_test, out, softmax_lse, seed_offset, rows);
}
SIM_KERNEL(flash_attn_varlen_qkvpacked, FlashAttnVarlenQkvpackedKernel, kFloats, "softmax_lse");

void FlashAttnVarlenQkvpackedGradKernel(const Context&, const DenseTensor& qkv, const DenseTensor& cu_seqlens_q,
                                        const DenseTensor& cu_seqlens_k, const DenseTensor& out,
                                        const DenseTensor& softmax_lse, const DenseTensor& seed_offset,
                                        const OptionalTensor& attn_mask, const DenseTensor& out_grad,
                                        const phi::Scalar& max_seqlen_q, const phi::Scalar& max_seqlen_k, float scale,
                                        float dropout, bool causal, bool varlen_padded, DenseTensor* qkv_grad) {
  const int64_t rows = varlen_padded ? max_seqlen_q.to<int64_t>() : 0, tokens = qkv.dims()[0];
  Backward(OfLengths(Packed(qkv, Read(qkv), rows), cu_seqlens_q, cu_seqlens_k, tokens, tokens, attn_mask, scale, causal,
                     rows),
           out, softmax_lse, out_grad, Packed(qkv, Write(qkv_grad), rows), rows);
}
SIM_KERNEL(flash_attn_varlen_qkvpacked_grad, FlashAttnVarlenQkvpackedGradKernel, kFloats);

// Version 3 counts a window from the end of the keys. A negative side has no limit.
Attention Windowed(Attention attention, float scale, int left, int right, float softcap) {
  attention.scale = scale;
  attention.softcap = softcap;
  attention.mask = [=, sequences = attention.sequences](int64_t s, int64_t, int64_t query, int64_t key) {
    const int64_t centre = sequences[s].keys - (sequences[s].queries - query);
    return (left >= 0 && key < centre - left) || (right >= 0 && key > centre + right) ? kHidden : 0;
  };
  return attention;
}

void FlashAttnV3Kernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                       const OptionalTensor& qv, const OptionalTensor& q_descale, const OptionalTensor& k_descale,
                       const OptionalTensor& v_descale, float softmax_scale, bool causal, int window_size_left,
                       int window_size_right, float softcap, int num_splits, bool manual_set_pack_gqa, bool pack_gqa,
                       int sm_margin, DenseTensor* out, DenseTensor* softmax_lse) {
  if (qv || q_descale || k_descale || v_descale) Fail("no optional input is implemented");
  Forward(Windowed(OfBatch(q, k, v, paddle::none, false), softmax_scale, window_size_left,
                   causal ? 0 : window_size_right, softcap),
          false, out, softmax_lse, nullptr);
}
SIM_KERNEL(flash_attn_v3, FlashAttnV3Kernel, kFloats, "softmax_lse");

void FlashAttnV3GradKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                           const DenseTensor& out, const DenseTensor& softmax_lse, const DenseTensor& out_grad,
                           float softmax_scale, bool causal, int window_size_left, int window_size_right, float softcap,
                           int sm_margin, DenseTensor* q_grad, DenseTensor* k_grad, DenseTensor* v_grad) {
  Backward(Windowed(OfBatch(q, k, v, paddle::none, false), softmax_scale, window_size_left,
                    causal ? 0 : window_size_right, softcap),
           out, softmax_lse, out_grad, q_grad, k_grad, v_grad);
}
SIM_KERNEL(flash_attn_v3_grad, FlashAttnV3GradKernel, kFloats);

Attention Windowed(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v, const DenseTensor& cu_seqlens_q,
                   const DenseTensor& cu_seqlens_k, float scale, int left, int right, float softcap) {
  return Windowed(
      OfLengths(Apart(q, k, v), cu_seqlens_q, cu_seqlens_k, q.dims()[0], k.dims()[0], paddle::none, scale, false),
      scale, left, right, softcap);
}

void FlashAttnV3VarlenKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                             const DenseTensor& cu_seqlens_q, const DenseTensor& cu_seqlens_k,
                             const OptionalTensor& seqused_q, const OptionalTensor& seqused_k, const OptionalTensor& qv,
                             const OptionalTensor& q_descale, const OptionalTensor& k_descale,
                             const OptionalTensor& v_descale, const phi::Scalar& max_seqlen_q,
                             const phi::Scalar& max_seqlen_k, float softmax_scale, bool causal, int window_size_left,
                             int window_size_right, float softcap, int num_splits, bool manual_set_pack_gqa,
                             bool pack_gqa, int sm_margin, DenseTensor* out, DenseTensor* softmax_lse) {
  if (seqused_q || seqused_k || qv || q_descale || k_descale || v_descale) Fail("no optional input is implemented");
  Forward(Windowed(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, window_size_left,
                   causal ? 0 : window_size_right, softcap),
          false, out, softmax_lse, nullptr);
}
SIM_KERNEL(flash_attn_v3_varlen, FlashAttnV3VarlenKernel, kFloats, "softmax_lse");

void FlashAttnV3VarlenGradKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                                 const DenseTensor& out, const DenseTensor& softmax_lse,
                                 const DenseTensor& cu_seqlens_q, const DenseTensor& cu_seqlens_k,
                                 const OptionalTensor& seqused_q, const OptionalTensor& seqused_k,
                                 const DenseTensor& out_grad, float softmax_scale, const phi::Scalar& max_seqlen_q,
                                 const phi::Scalar& max_seqlen_k, bool causal, int window_size_left,
                                 int window_size_right, float softcap, int sm_margin, DenseTensor* q_grad,
                                 DenseTensor* k_grad, DenseTensor* v_grad) {
  Backward(Windowed(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, window_size_left,
                    causal ? 0 : window_size_right, softcap),
           out, softmax_lse, out_grad, q_grad, k_grad, v_grad);
}
SIM_KERNEL(flash_attn_v3_varlen_grad, FlashAttnV3VarlenGradKernel, kFloats);

Attention ColumnMasked(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v, const DenseTensor& indices,
                       bool causal) {
  Attention attention = OfBatch(q, k, v, paddle::none, false);
  const int* all = Read<int>(indices);
  const int64_t heads = indices.dims()[1], keys = indices.dims()[2], count = indices.dims()[3];
  Require(heads > 0 && attention.q.heads % heads == 0 && keys == k.dims()[1], "row indices for each head and key");
  const int64_t group = attention.q.heads / heads;
  const auto ranges = [=](int64_t s, int64_t head, int64_t query, int64_t key) {
    const int* at = all + ((s * heads + head / group) * keys + key) * count;
    bool hidden = query >= at[0];
    if (count == 2) hidden = causal ? hidden && query < at[1] : hidden || query < at[1];
    if (count == 4) hidden = (hidden && query < at[1]) || (query >= at[2] && query < at[3]);
    return hidden ? kHidden : 0;
  };
  attention.mask = Causal(ranges, causal);
  return attention;
}

void FlashmaskAttentionKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                              const DenseTensor& startend_row_indices, const OptionalTensor& fixed_seed_offset,
                              float dropout, bool causal, bool return_softmax, bool is_test,
                              const std::string& rng_name, DenseTensor* out, DenseTensor* softmax,
                              DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  Forward(ColumnMasked(q, k, v, startend_row_indices, causal), dropout > 0 && !is_test, out, softmax_lse, seed_offset);
}
SIM_KERNEL(flashmask_attention, FlashmaskAttentionKernel, kFloats, "softmax_lse");

void FlashmaskAttentionGradKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                                  const DenseTensor& startend_row_indices, const DenseTensor& out,
                                  const DenseTensor& softmax_lse, const DenseTensor& seed_offset,
                                  const DenseTensor& out_grad, float dropout, bool causal, DenseTensor* q_grad,
                                  DenseTensor* k_grad, DenseTensor* v_grad) {
  Backward(ColumnMasked(q, k, v, startend_row_indices, causal), out, softmax_lse, out_grad, q_grad, k_grad, v_grad);
}
SIM_KERNEL(flashmask_attention_grad, FlashmaskAttentionGradKernel, kFloats);

Attention OfHeadsFirst(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v) {
  Require(q.dims()[0] == k.dims()[0] && Extent(k, 0, 3) == Extent(v, 0, 3), "keys and values for each sequence");
  const Triple x{HeadsFirst(q, Read(q)), HeadsFirst(k, Read(k)), HeadsFirst(v, Read(v))};
  return OfBatch(x, q.dims()[0], q.dims()[2], k.dims()[2], paddle::none, false);
}

void VariableLengthMemoryEfficientAttentionKernel(const Context&, const DenseTensor& query, const DenseTensor& key,
                                                  const DenseTensor& value, const DenseTensor& seq_lens,
                                                  const DenseTensor& kv_seq_lens, const OptionalTensor& mask,
                                                  float scale, bool causal, int pre_cache_length, DenseTensor* out) {
  const Vectors result = HeadsFirst(*out, Write(out));
  if (out->numel() == 0) return;
  Attention attention = OfHeadsFirst(query, key, value);
  const int64_t batch = attention.sequences.size();
  Require(seq_lens.numel() >= batch && kv_seq_lens.numel() >= batch, "lengths for each sequence");
  int64_t queries = 0, keys = 0;
  for (int64_t s = 0; s < batch; ++s) {
    queries = std::max(queries, attention.sequences[s].queries = Read<int>(seq_lens)[s]);
    keys = std::max(keys, attention.sequences[s].keys = Read<int>(kv_seq_lens)[s] + pre_cache_length);
  }
  Require(queries <= query.dims()[2] && keys <= key.dims()[2], "sequences that lie within their tensors");
  attention.mask = Causal(DenseMask(mask, batch, attention.q.heads, queries, keys), causal);
  attention.scale = scale;
  attention.Forward(result);
}
SIM_KERNEL(variable_length_memory_efficient_attention, VariableLengthMemoryEfficientAttentionKernel, kFloats);

// Where the pair of a query and a key is in the CSR arrays, or -1.
auto PairFinder(const DenseTensor& q, const DenseTensor& offset, const DenseTensor& columns) {
  const int64_t heads = q.dims()[1], length = q.dims()[2], pairs = columns.dims()[2];
  Require(offset.numel() == Extent(q, 0, 2) * (length + 1) && columns.numel() == Extent(q, 0, 2) * pairs,
          "CSR arrays for each head");
  return [=, starts = Read<int>(offset), keys = Read<int>(columns)](int64_t s, int64_t head, int64_t query, int64_t key) {
    const int64_t matrix = s * heads + head;
    const int* range = starts + matrix * (length + 1) + query;
    Require(range[0] >= 0 && range[1] <= pairs, "CSR offsets that lie within the columns");
    for (int64_t at = matrix * pairs + range[0]; at < matrix * pairs + range[1]; ++at)
      if (keys[at] == key) return at;
    return int64_t{-1};
  };
}

// The gradient kernel gets no masks. So `sparse_dot_sdd`, which is for it alone, keeps what they add to each pair.
Attention Sparse(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v, const DenseTensor& offset,
                 const DenseTensor& columns, const float* added) {
  Attention attention = OfHeadsFirst(q, k, v);
  attention.mask = [added, find = PairFinder(q, offset, columns)](int64_t s, int64_t head, int64_t query, int64_t key) {
    const int64_t pair = find(s, head, query, key);
    return pair < 0 ? kHidden : added[pair];
  };
  return attention;
}

void SparseAttentionKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                           const DenseTensor& offset, const DenseTensor& columns, const OptionalTensor& key_padding_mask,
                           const OptionalTensor& attn_mask, DenseTensor* out, DenseTensor* sparse_dot_sdd,
                           DenseTensor* softmax) {
  const int64_t length = q.dims()[2];
  const auto find = PairFinder(q, offset, columns);
  const float *padding = Read(key_padding_mask), *allowed = Read(attn_mask);
  Require((!padding || key_padding_mask->numel() == q.dims()[0] * length) &&
              (!allowed || attn_mask->numel() == length * length),
          "masks that cover the scores");
  float* added = Write(&sparse_dot_sdd->Resize(columns.dims()));
  Write(&softmax->Resize(columns.dims()));
  for (int64_t s = 0; s < q.dims()[0]; ++s)
    for (int64_t cell = 0; cell < length * length; ++cell)
      if ((padding && !padding[s * length + cell % length]) || (allowed && !allowed[cell]))
        for (int64_t head = 0; head < q.dims()[1]; ++head)
          if (const int64_t pair = find(s, head, cell / length, cell % length); pair >= 0) added[pair] = kHidden;
  Sparse(q, k, v, offset, columns, added).Forward(HeadsFirst(*out, Write(out)));
}
SIM_KERNEL(sparse_attention, SparseAttentionKernel, "float32");

void SparseAttentionGradKernel(const Context&, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                               const DenseTensor& offset, const DenseTensor& columns, const DenseTensor& sparse_dot_sdd,
                               const DenseTensor& softmax, const DenseTensor& out_grad, DenseTensor* q_grad,
                               DenseTensor* k_grad, DenseTensor* v_grad) {
  const Attention attention = Sparse(q, k, v, offset, columns, Read(sparse_dot_sdd));
  std::vector<float> again(out_grad.numel()), logarithms(Extent(q, 0, 3));
  const Vectors out = HeadsFirst(out_grad, again.data());
  const Vectors lse{logarithms.data(), q.dims()[1], 1, Extent(q, 1, 3), 1, q.dims()[2]};
  attention.Forward(out, lse);
  attention.Backward(out, lse, Read(out_grad), attention.q.Over(Write(q_grad)), attention.k.Over(Write(k_grad)),
                     attention.v.Over(Write(v_grad)));
}
SIM_KERNEL(sparse_attention_grad, SparseAttentionGradKernel, "float32");

}  // namespace
}  // namespace sim::attention
