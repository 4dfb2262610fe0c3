// Rotary position embeddings. The last axis is taken in pairs, and each member has a sine and a cosine of its own.
#include "steps.h"

namespace sim::fused {
namespace {

struct Angle {
  float sine, cosine;
};

// The gradient is the transposed map, in which the two sines change places.
void Turn(float a, float b, Angle first, Angle second, bool transposed, float& a_out, float& b_out) {
  a_out = a * first.cosine + b * (transposed ? second.sine : -first.sine);
  b_out = b * second.cosine + a * (transposed ? -first.sine : second.sine);
}

struct Rotary {
  const OptionalTensor &sines, &cosines, &positions;
  bool neighbours, time_major;
  float base;
  bool transposed;

  Angle At(int64_t position, int64_t i, int64_t width) const {
    if (sines && cosines) {
      const int64_t at = position * width + i;
      if (at < 0 || at >= sines->numel() || at >= cosines->numel()) Fail("a position is not in the table of sines");
      return {Read(sines)[at], Read(cosines)[at]};
    }
    const float angle = position / std::pow(base, float(i - i % 2) / width);
    return {std::sin(angle), std::cos(angle)};
  }

  void Apply(const OptionalTensor& x, DenseTensor* output) const {
    if (!x || !output) return;
    const float* in = Read(x);
    float* out = Write(&output->Resize(x->dims()));
    if (!in) return;
    const int64_t outer = x->dims()[0], inner = x->dims()[1], heads = x->dims()[2], width = x->dims()[3];
    if (width % 2 || (sines && LastSize(*sines) != width)) Fail("a head must be even, and as wide as the sines");
    const int64_t* ids = Sized<int64_t>(positions, outer * inner);
    for (int64_t token = 0; token < outer * inner; ++token) {
      const int64_t step = time_major ? token / inner : token % inner;
      const int64_t position = ids ? ids[time_major ? token % inner * outer + step : token] : step;
      for (int64_t pair = 0; pair < width / 2; ++pair) {
        const int64_t i = neighbours ? 2 * pair : pair, j = neighbours ? i + 1 : i + width / 2;
        const Angle first = At(position, i, width), second = At(position, j, width);
        for (int64_t head = token * heads * width; head < (token + 1) * heads * width; head += width)
          Turn(in[head + i], in[head + j], first, second, transposed, out[head + i], out[head + j]);
      }
    }
  }
};

void FusedRotaryPositionEmbeddingKernel(const Context&, const DenseTensor& q, const OptionalTensor& k,
                                        const OptionalTensor& v, const OptionalTensor& sin, const OptionalTensor& cos,
                                        const OptionalTensor& position_ids, bool use_neox_rotary_style, bool time_major,
                                        float rotary_emb_base, DenseTensor* out_q, DenseTensor* out_k,
                                        DenseTensor* out_v) {
  const Rotary rotary{sin, cos, position_ids, use_neox_rotary_style, time_major, rotary_emb_base, false};
  rotary.Apply(q, out_q);
  rotary.Apply(k, out_k);
  rotary.Apply(v, out_v);
}
SIM_KERNEL(fused_rotary_position_embedding, FusedRotaryPositionEmbeddingKernel, kFloats);

void FusedRotaryPositionEmbeddingGradKernel(const Context&, const OptionalTensor& sin, const OptionalTensor& cos,
                                            const OptionalTensor& position_ids, const DenseTensor& out_q_grad,
                                            const OptionalTensor& out_k_grad, const OptionalTensor& out_v_grad,
                                            bool use_neox_rotary_style, bool time_major, float rotary_emb_base,
                                            DenseTensor* q_grad, DenseTensor* k_grad, DenseTensor* v_grad) {
  const Rotary rotary{sin, cos, position_ids, use_neox_rotary_style, time_major, rotary_emb_base, true};
  rotary.Apply(out_q_grad, q_grad);
  rotary.Apply(out_k_grad, k_grad);
  rotary.Apply(out_v_grad, v_grad);
}
SIM_KERNEL(fused_rotary_position_embedding_grad, FusedRotaryPositionEmbeddingGradKernel, kFloats);

// The end of each head is read as neighbours and written as halves. The gradient goes the other way.
void TurnEnds(const DenseTensor& x, const DenseTensor& cos, const DenseTensor& sin, bool transposed, DenseTensor* out) {
  const int64_t steps = x.dims()[1], heads = x.dims()[2], width = x.dims()[3], half = LastSize(cos) / 2;
  const float *in = Read(x), *sines = Sized(sin, steps * 2 * half), *cosines = Sized(cos, steps * 2 * half);
  Floats y = Copied(x);
  for (int64_t head = 0; head * width < x.numel(); ++head)
    for (int64_t pair = 0; pair < half; ++pair) {
      const int64_t start = (head + 1) * width - 2 * half, at = head / heads % steps * 2 * half + pair;
      std::array<int64_t, 2> from{start + 2 * pair, start + 2 * pair + 1}, to{start + pair, start + pair + half};
      if (transposed) std::swap(from, to);
      Turn(in[from[0]], in[from[1]], {sines[at], cosines[at]}, {sines[at + half], cosines[at + half]}, transposed,
           y[to[0]], y[to[1]]);
    }
  Put(y, out);
}

void FusedPartialRopeKernel(const Context&, const DenseTensor& x, const DenseTensor& cos, const DenseTensor& sin,
                            DenseTensor* out) {
  TurnEnds(x, cos, sin, false, out);
}
SIM_KERNEL(fused_partial_rope, FusedPartialRopeKernel, kFloats);

void FusedPartialRopeGradKernel(const Context&, const DenseTensor& cos, const DenseTensor& sin,
                                const DenseTensor& out_grad, DenseTensor* x_grad) {
  TurnEnds(out_grad, cos, sin, true, x_grad);
}
SIM_KERNEL(fused_partial_rope_grad, FusedPartialRopeGradKernel, kFloats);

}  // namespace
}  // namespace sim::fused
