// Attention as fused kernels compute it: one query at a time, with an online softmax over blocks of keys.
#pragma once

#include <functional>

#include "own.h"

namespace sim::attention {

constexpr float kHidden = -INFINITY;

// A tensor of vectors, one for each sequence, token and head, in any layout.
struct Vectors {
  float* data;
  int64_t heads, width, sequence_stride, token_stride, head_stride;

  float* At(int64_t sequence, int64_t token, int64_t head) const {
    return data + sequence * sequence_stride + token * token_stride + head * head_stride;
  }
  // The same layout over other memory, as a gradient has.
  Vectors Over(const float* other) const {
    Vectors moved = *this;
    moved.data = const_cast<float*>(other);
    return moved;
  }
};

inline void Require(bool holds, const char* what) {
  if (!holds) Fail(std::string("attention needs ") + what);
}

// [batch, tokens, heads, width], or [tokens, heads, width] for sequences that lie end to end.
inline Vectors TokensFirst(const DenseTensor& x, const float* data) {
  const int rank = x.dims().size();
  Require(rank == 3 || rank == 4, "tensors of three or four axes");
  const int64_t heads = x.dims()[rank - 2], width = x.dims()[rank - 1];
  return {const_cast<float*>(data), heads, width, rank == 4 ? Extent(x, 1) : 0, heads * width, width};
}

// [batch, heads, tokens, width]
inline Vectors HeadsFirst(const DenseTensor& x, const float* data) {
  Require(x.dims().size() == 4, "tensors of four axes");
  return {const_cast<float*>(data), x.dims()[1], x.dims()[3], Extent(x, 1), x.dims()[3], Extent(x, 2)};
}

inline float Dot(const float* a, const float* b, int64_t width) {
  return Total(width, [&](int64_t i) { return a[i] * b[i]; });
}

// What is added to the score of (sequence, head, query, key).
using Mask = std::function<float(int64_t, int64_t, int64_t, int64_t)>;

// A tensor of [batch, heads, queries, keys], whose first three sizes may be one. Without a tensor, zeros.
inline Mask DenseMask(const OptionalTensor& mask, int64_t batch, int64_t heads, int64_t queries, int64_t keys) {
  if (!mask) return [](int64_t, int64_t, int64_t, int64_t) { return 0.f; };
  const Vectors rows = HeadsFirst(*mask, Read(mask));
  const auto dims = mask->dims();
  Require((dims[0] == 1 || dims[0] >= batch) && (dims[1] == 1 || dims[1] == heads) &&
              (dims[2] == 1 || dims[2] >= queries) && dims[3] >= keys,
          "a mask that covers the scores");
  return [rows, dims](int64_t sequence, int64_t head, int64_t query, int64_t key) {
    return rows.At(sequence % dims[0], query % dims[2], head % dims[1])[key];
  };
}

inline Mask Causal(const Mask& mask, bool causal) {
  if (!causal) return mask;
  return [mask](int64_t sequence, int64_t head, int64_t query, int64_t key) {
    return key > query ? kHidden : mask(sequence, head, query, key);
  };
}

// Writes the mean of value(key) under the softmax of score(key), and returns the logarithm of the softmax's sum.
inline float OnlineSoftmax(int64_t keys, const std::function<float(int64_t)>& score,
                           const std::function<const float*(int64_t)>& value, int64_t width, float* out) {
  constexpr int64_t kBlock = 32;
  float largest = kHidden, sum = 0, scores[kBlock];
  std::fill_n(out, width, 0.f);
  for (int64_t first = 0; first < keys; first += kBlock) {
    const int64_t count = std::min(kBlock, keys - first);
    const float before = largest;
    for (int64_t j = 0; j < count; ++j) largest = std::max(largest, scores[j] = score(first + j));
    const float shrink = largest == before ? 1 : std::exp(before - largest);
    sum *= shrink;
    for (int64_t i = 0; i < width; ++i) out[i] *= shrink;
    for (int64_t j = 0; j < count; ++j) {
      if (scores[j] == kHidden) continue;
      const float weight = std::exp(scores[j] - largest), operand = Stored(weight), *row = value(first + j);
      sum += weight;
      for (int64_t i = 0; i < width; ++i) out[i] += operand * row[i];
    }
  }
  if (sum == 0) return INFINITY;
  for (int64_t i = 0; i < width; ++i) out[i] /= sum;
  return largest + std::log(sum);
}

struct Attention {
  struct Sequence {
    int64_t first_query, queries, first_key, keys;
  };

  Vectors q, k, v;
  std::vector<Sequence> sequences;
  Mask mask;
  float scale, softcap = 0;

  // `lse` takes the logarithm of each softmax's sum, if it has memory.
  void Forward(const Vectors& out, const Vectors& lse = {}) const;
  // A gradient without memory is not wanted.
  void Backward(const Vectors& out, const Vectors& lse, const float* out_grad, const Vectors& q_grad,
                const Vectors& k_grad, const Vectors& v_grad) const;

 private:
  struct Row {
    int64_t sequence, head, query, token, shared_head, first_key, keys;
  };

  void ForEachRow(const std::function<void(const Row&)>& visit) const {
    Require(k.heads > 0 && q.heads % k.heads == 0 && k.heads == v.heads && q.width == k.width,
            "heads of one width, and a whole number of query heads for each of the key");
    for (int64_t s = 0; s < int64_t(sequences.size()); ++s)
      for (int64_t head = 0; head < q.heads; ++head)
        for (int64_t i = 0; i < sequences[s].queries; ++i)
          visit({s, head, i, sequences[s].first_query + i, head / (q.heads / k.heads), sequences[s].first_key,
                 sequences[s].keys});
  }
  static float* OfQuery(const Vectors& x, const Row& row) { return x.At(row.sequence, row.token, row.head); }
  static float* OfKey(const Vectors& x, const Row& row, int64_t key) {
    return x.At(row.sequence, row.first_key + key, row.shared_head);
  }
  float Product(const Row& row, int64_t key) const {
    const float product = Dot(OfQuery(q, row), OfKey(k, row, key), q.width) * scale;
    return softcap > 0 ? softcap * std::tanh(product / softcap) : product;
  }
  float Score(const Row& row, int64_t key) const {
    const float added = mask(row.sequence, row.head, row.query, key);
    return added == kHidden ? kHidden : Product(row, key) + added;
  }
};

inline void Attention::Forward(const Vectors& out, const Vectors& lse) const {
  ForEachRow([&](const Row& row) {
    const float logarithm = OnlineSoftmax(
        row.keys, [&](int64_t key) { return Score(row, key); }, [&](int64_t key) { return OfKey(v, row, key); },
        v.width, OfQuery(out, row));
    if (lse.data) *OfQuery(lse, row) = logarithm;
  });
}

inline void Attention::Backward(const Vectors& out, const Vectors& lse, const float* out_grad, const Vectors& q_grad,
                                const Vectors& k_grad, const Vectors& v_grad) const {
  const auto add = [](float* total, float factor, const float* terms, int64_t width) {
    for (int64_t i = 0; i < width; ++i) total[i] += factor * terms[i];
  };
  ForEachRow([&](const Row& row) {
    const float *upstream = OfQuery(out.Over(out_grad), row), mean = Dot(upstream, OfQuery(out, row), v.width);
    for (int64_t key = 0; key < row.keys; ++key) {
      const float score = Score(row, key);
      if (score == kHidden) continue;
      const float weight = std::exp(score - *OfQuery(lse, row)), capped = softcap > 0 ? Product(row, key) / softcap : 0;
      const float slope = Stored(weight * (Dot(upstream, OfKey(v, row, key), v.width) - mean) * (1 - capped * capped));
      if (q_grad.data) add(OfQuery(q_grad, row), slope * scale, OfKey(k, row, key), q.width);
      if (k_grad.data) add(OfKey(k_grad, row, key), slope * scale, OfQuery(q, row), q.width);
      if (v_grad.data) add(OfKey(v_grad, row, key), Stored(weight), upstream, v.width);
    }
  });
}

}  // namespace sim::attention
