// Drawing the next token.
#include <numeric>
#include <random>

#include "own.h"

namespace sim {
namespace {

void TopPSamplingKernel(const Context&, const DenseTensor& x, const DenseTensor& ps, const OptionalTensor& threshold,
                        const OptionalTensor& topp_seed, int64_t seed, int k, const std::string& mode,
                        DenseTensor* out, DenseTensor* ids, DenseTensor* topk_scores, DenseTensor* topk_ids) {
  const int64_t rows = x.dims()[0], tokens = x.dims()[1];
  if (!tokens || k > tokens) Fail("there are too few tokens to choose from");
  const float *in = Read(x), *limits = Read(ps), *floors = Read(threshold);
  const int64_t* seeds = Read<int64_t>(topp_seed);
  float *scores = Write(out), *top_scores = k > 0 ? Write(topk_scores) : nullptr;
  int64_t *chosen = Write<int64_t>(ids), *top_ids = k > 0 ? Write<int64_t>(topk_ids) : nullptr;
  std::mt19937_64 engine(seed < 0 ? Host().GetGenerator()->Random64() : seed);
  std::vector<int64_t> order(tokens);
  for (int64_t row = 0; row < rows; ++row, in += tokens) {
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return in[a] > in[b]; });
    int64_t size = 0, rank = 0;
    double mass = 0;
    do mass += in[order[size++]];
    while (size < tokens && mass < limits[row]);
    if (mode == "truncated") mass = std::fmin(mass, limits[row]);
    double left = mass * ((seeds ? std::mt19937_64(engine() ^ seeds[row])() : engine()) >> 11) * 0x1p-53;
    while (rank + 1 < size && (left -= in[order[rank]]) >= 0) ++rank;
    while (rank > 0 && floors && in[order[rank]] < floors[row]) --rank;
    scores[row] = in[chosen[row] = order[rank]];
    for (int i = 0; i < k; ++i) *top_scores++ = in[*top_ids++ = order[i]];
  }
}
SIM_KERNEL(top_p_sampling, TopPSamplingKernel, kFloats);

}  // namespace
}  // namespace sim
