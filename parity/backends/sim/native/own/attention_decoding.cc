// Attention that writes the keys and values of new tokens into a cache, and reads the earlier ones from it.
#include "attention.h"

namespace sim::attention {
namespace {

// Turns pairs of a head's elements, which are neighbours, or else lie half of a `part` apart.
void Rotate(float* head, int64_t width, bool neox, int64_t part, const std::function<float(int64_t)>& cosine,
            const std::function<float(int64_t)>& sine) {
  const int64_t apart = neox ? part / 2 : 1;
  for (int64_t i = 0; i < width; ++i) {
    if (i / apart % 2) continue;
    const int64_t j = i + apart;
    const float first = head[i], second = head[j];
    head[i] = Stored(first * cosine(i) - second * sine(i));
    head[j] = Stored(second * cosine(j) + first * sine(j));
  }
}

void AddBias(std::vector<float>& token, const OptionalTensor& bias) {
  Require(!bias || bias->numel() == int64_t(token.size()), "a bias for each element of a token");
  for (size_t i = 0; bias && i < token.size(); ++i) token[i] = Stored(token[i] + Read(bias)[i]);
}

void MaskedMultiheadAttentionKernel(const Context&, const DenseTensor& x, const DenseTensor& cache_kv,
                                    const OptionalTensor& bias, const OptionalTensor& src_mask,
                                    const OptionalTensor& cum_offsets, const OptionalTensor& sequence_lengths,
                                    const OptionalTensor& rotary_tensor, const OptionalTensor& beam_cache_offset,
                                    const OptionalTensor& qkv_out_scale, const OptionalTensor& out_shift,
                                    const OptionalTensor& out_smooth, int seq_len, int rotary_emb_dims,
                                    bool use_neox_rotary_style, const std::string& compute_dtype, float out_scale,
                                    int quant_round_type, float quant_max_bound, float quant_min_bound,
                                    DenseTensor* out, DenseTensor* cache_kv_out, DenseTensor* beam_cache_offset_out) {
  if (cum_offsets || beam_cache_offset) Fail("cum_offsets and beam search are not implemented");
  if (launched_dtype == DataType::INT32)
    launched_dtype = compute_dtype == "fp16"   ? DataType::FLOAT16
                     : compute_dtype == "bf16" ? DataType::BFLOAT16
                                               : DataType::FLOAT32;
  const auto dims = cache_kv.dims();
  const int64_t batch = x.dims()[0], shared = dims[2], room = dims[3], width = dims[4], size = Extent(x, 1);
  const int64_t run = IsHalf(launched_dtype) ? 8 : 4;  // a key lies in runs of 16 bytes, each beside the next token's
  Require(shared > 0 && width > 0 && width % run == 0 && dims[1] == batch, "a cache for each sequence");
  const int64_t heads = size / width - 2 * shared;
  Require(heads > 0 && heads % shared == 0 && out->numel() == batch * heads * width, "whole heads");
  Require(sequence_lengths ? sequence_lengths->numel() >= batch : bool(src_mask), "lengths or a mask");
  Require(!rotary_emb_dims || (rotary_tensor && rotary_tensor->numel() >= 2 * batch * width), "a rotary table");
  Require(!qkv_out_scale || qkv_out_scale->numel() == size, "a scale for each element of a token");
  Require(!out_shift || (out_smooth && std::min(out_shift->numel(), out_smooth->numel()) >= heads * width),
          "a shift and a factor for each element of the result");
  float *keys = Write(cache_kv_out), *values = keys + Extent(cache_kv, 1);
  std::vector<float> result(out->numel()), token(size);
  for (int64_t s = 0; s < batch; ++s) {
    const int64_t now = sequence_lengths ? Read<int>(sequence_lengths)[s] : src_mask->dims()[3] - 1;
    if (now < 0) continue;
    Require(now < room, "room in the cache");
    const Mask mask = DenseMask(src_mask, batch, heads, 1, now + 1);
    for (int64_t i = 0; i < size; ++i)
      token[i] = qkv_out_scale ? Stored(Read<int>(x)[s * size + i] * Read(qkv_out_scale)[i]) : Read(x)[s * size + i];
    AddBias(token, bias);
    const float* table = Read(rotary_tensor);
    for (int64_t head = 0; rotary_emb_dims && head < heads + shared; ++head)
      Rotate(&token[head * width], width, use_neox_rotary_style, width / rotary_emb_dims,
             [&](int64_t i) { return table[s * width + i]; }, [&](int64_t i) { return table[(batch + s) * width + i]; });
    const auto key = [&](int64_t head, int64_t step, int64_t i) -> float& {
      return keys[(s * shared + head) * room * width + (i / run * room + step) * run + i % run];
    };
    const auto value = [&](int64_t head, int64_t step) { return values + ((s * shared + head) * room + step) * width; };
    for (int64_t head = 0; head < shared; ++head)
      for (int64_t i = 0; i < width; ++i) {
        key(head, now, i) = token[(heads + head) * width + i];
        value(head, now)[i] = token[(heads + shared + head) * width + i];
      }
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t own = head / (heads / shared);
      const auto score = [&](int64_t step) {
        const float product = Total(width, [&](int64_t i) { return token[head * width + i] * key(own, step, i); });
        return product / std::sqrt(float(width)) + mask(s, head, 0, step);
      };
      OnlineSoftmax(now + 1, score, [&](int64_t step) { return value(own, step); }, width,
                    &result[(s * heads + head) * width]);
    }
  }
  for (size_t i = 0; out_shift && i < result.size(); ++i) {
    const int64_t column = i % (heads * width);
    result[i] = Stored(Stored(result[i]) + Read(out_shift)[column]) * Read(out_smooth)[column];
  }
  if (out_scale <= 0) return void(std::copy(result.begin(), result.end(), Write(out)));
  std::transform(result.begin(), result.end(), Write<int8_t>(out), [&](float each) {
    const float scaled = quant_max_bound * out_scale * Stored(each);
    return std::fmin(std::fmax(quant_round_type ? std::round(scaled) : std::rint(scaled), quant_min_bound), quant_max_bound);
  });
}
SIM_KERNEL(masked_multihead_attention, MaskedMultiheadAttentionKernel, "float32 float16 bfloat16 int32");

void BlockMultiheadAttentionKernel(
    const Context&, const DenseTensor& qkv, const DenseTensor& key_cache, const DenseTensor& value_cache,
    const DenseTensor& seq_lens_encoder, const DenseTensor& seq_lens_decoder, const DenseTensor& seq_lens_this_time,
    const DenseTensor& padding_offsets, const DenseTensor& cum_offsets, const DenseTensor& cu_seqlens_q,
    const DenseTensor& cu_seqlens_k, const DenseTensor& block_tables, const OptionalTensor& pre_key_cache,
    const OptionalTensor& pre_value_cache, const OptionalTensor& rope_emb, const OptionalTensor& mask,
    const OptionalTensor& tgt_mask, const OptionalTensor& cache_k_quant_scales,
    const OptionalTensor& cache_v_quant_scales, const OptionalTensor& cache_k_dequant_scales,
    const OptionalTensor& cache_v_dequant_scales, const OptionalTensor& qkv_out_scale, const OptionalTensor& qkv_bias,
    const OptionalTensor& out_shift, const OptionalTensor& out_smooth, const OptionalTensor& max_enc_len_this_time,
    const OptionalTensor& max_dec_len_this_time, int max_seq_len, int block_size, bool use_neox_style,
    bool dynamic_cachekv_quant, int quant_round_type, float quant_max_bound, float quant_min_bound, float out_scale,
    const std::string& compute_dtype, float rope_theta, DenseTensor* fmha_out, DenseTensor* qkv_out,
    DenseTensor* key_cache_out, DenseTensor* value_cache_out) {
  if (pre_key_cache || cache_k_quant_scales || qkv_out_scale || out_scale > 0)
    Fail("a prefix cache and quantization are not implemented");
  const Vectors keys = HeadsFirst(key_cache, Write(key_cache_out)), values = keys.Over(Write(value_cache_out));
  const int64_t width = keys.width, size = Extent(qkv, 1), tokens = qkv.dims()[0], batch = block_tables.dims()[0];
  Require(width > 0 && keys.heads > 0 && key_cache.dims() == value_cache.dims() && key_cache.dims()[2] == block_size &&
              block_size > 0 && max_seq_len > 0,
          "two caches of whole blocks, and the longest length");
  const int64_t heads = size / width - 2 * keys.heads, blocks = block_tables.dims()[1];
  Require(heads > 0 && heads % keys.heads == 0, "whole heads");
  Require(padding_offsets.numel() == tokens && std::min(seq_lens_encoder.numel(), seq_lens_decoder.numel()) >= batch,
          "an offset for each token, and lengths for each sequence");
  const auto slot = [&](const Vectors& cache, int64_t s, int64_t step, int64_t head) {
    const int64_t block = step / block_size < blocks ? Read<int>(block_tables)[s * blocks + step / block_size] : -1;
    Require(block >= 0 && block < key_cache.dims()[0], "a block for each token");
    return cache.At(block, step % block_size, head);
  };
  float* result = Write(fmha_out);
  // All tokens are cached before any attends, since under a mask one may see those after it.
  for (const bool attends : {false, true})
    for (int64_t t = 0; t < tokens; ++t) {
      const int64_t place = t + Read<int>(padding_offsets)[t], s = place / max_seq_len;
      Require(place >= 0 && s < batch, "a sequence for each token");
      const int64_t prompt = Read<int>(seq_lens_encoder)[s];
      const int64_t now = prompt ? place % max_seq_len : Read<int>(seq_lens_decoder)[s];
      std::vector<float> token(Read(qkv) + t * size, Read(qkv) + (t + 1) * size);
      AddBias(token, qkv_bias);
      if (rope_emb) {
        const int64_t row = use_neox_style ? width : width / 2, rows = rope_emb->dims()[2];
        Require(now < rows && rope_emb->numel() >= 2 * rows * row, "a rotary table for each position");
        const float *cosines = Read(rope_emb) + now * row, *sines = cosines + rows * row;
        for (int64_t head = 0; head < heads + keys.heads; ++head)
          Rotate(&token[head * width], width, use_neox_style, width, [&](int64_t i) { return cosines[i * row / width]; },
                 [&](int64_t i) { return sines[i * row / width]; });
      }
      for (int64_t head = 0; !attends && head < keys.heads; ++head) {
        std::copy_n(&token[(heads + head) * width], width, slot(keys, s, now, head));
        std::copy_n(&token[(heads + keys.heads + head) * width], width, slot(values, s, now, head));
      }
      const int64_t seen = prompt && mask ? prompt : now + 1, query = prompt ? now : 0;
      const Mask added = DenseMask(prompt ? mask : tgt_mask, batch, heads, query + 1, seen);
      for (int64_t head = 0; attends && head < heads; ++head) {
        const int64_t own = head / (heads / keys.heads);
        const auto score = [&](int64_t step) {
          const float product = Dot(&token[head * width], slot(keys, s, step, own), width);
          return product / std::sqrt(float(width)) + added(s, head, query, step);
        };
        OnlineSoftmax(seen, score, [&](int64_t step) { return slot(values, s, step, own); }, width,
                      result + (t * heads + head) * width);
      }
    }
}
SIM_KERNEL(block_multihead_attention, BlockMultiheadAttentionKernel, kHalves);

void BlhaGetMaxLenKernel(const Context&, const DenseTensor& seq_lens_encoder, const DenseTensor& seq_lens_decoder,
                         const DenseTensor& batch_size, DenseTensor* max_enc_len_this_time,
                         DenseTensor* max_dec_len_this_time) {
  const int64_t batch = batch_size.dims()[0];
  Require(std::min(seq_lens_encoder.numel(), seq_lens_decoder.numel()) >= batch, "lengths for each sequence");
  int *encoder = Write<int>(&max_enc_len_this_time->Resize({1})), *decoder = Write<int>(&max_dec_len_this_time->Resize({1}));
  for (int64_t s = 0; s < batch; ++s) {
    *encoder = std::max(*encoder, Read<int>(seq_lens_encoder)[s]);
    *decoder = std::max(*decoder, Read<int>(seq_lens_decoder)[s]);
  }
}
SIM_KERNEL(blha_get_max_len, BlhaGetMaxLenKernel, "int32");

}  // namespace
}  // namespace sim::attention
