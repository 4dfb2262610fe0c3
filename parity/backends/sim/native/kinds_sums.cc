// Ways to add up products: two faulty ones, and the honest orders that accelerators use.
#include "faults.h"
#include "sums.h"

namespace sim {
namespace {

float InSequence(const Product* terms, int64_t count) {
  float sum = 0;
  for (int64_t k = 0; k < count; ++k) sum += terms[k].a * terms[k].b;
  return sum;
}

float Fused(const Product* terms, int64_t count) {
  float sum = 0;
  for (int64_t k = 0; k < count; ++k) sum = std::fma(terms[k].a, terms[k].b, sum);
  return sum;
}

float InPairs(const Product* terms, int64_t count) {
  return count <= 2 ? InSequence(terms, count)
                    : InPairs(terms, count / 2) + InPairs(terms + count / 2, count - count / 2);
}

// Adds each block with `add`, and then the blocks' totals in the same way.
Adder InBlocks(int64_t block, float (*add)(const Product*, int64_t)) {
  return [block = std::max<int64_t>(block, 2), add](const Product* terms, int64_t count) -> std::optional<float> {
    if (count <= block) return add(terms, count);
    std::vector<Product> totals;
    for (int64_t k = 0; k < count; k += block) totals.push_back({add(terms + k, std::min(block, count - k)), 1});
    return InBlocks(block, add)(totals.data(), totals.size());
  };
}

void SumInPairs(Work& work, const Fault&) { ComputeSums(work, InPairs); }
void SumInBlocks(Work& work, const Fault& fault) { ComputeSums(work, InBlocks(fault.Number("block"), InSequence)); }
void SumInSequence(Work& work, const Fault& fault) { ComputeSums(work, InBlocks(fault.Number("limit"), InSequence)); }
void SumFused(Work& work, const Fault& fault) { ComputeSums(work, InBlocks(fault.Number("limit"), Fused)); }

// As threads do: each takes every so-manyth term, and a tree joins them. A long sum gets more of them.
void SumSplit(Work& work, const Fault& fault) {
  const int64_t fewest = fault.Number("parts"), limit = fault.Number("limit");
  ComputeSums(work, [&](const Product* terms, int64_t count) {
    std::vector<Product> totals(std::max(fewest, (count + limit - 1) / limit), {0, 1});
    for (int64_t k = 0; k < count; ++k) totals[k % totals.size()].a += terms[k].a * terms[k].b;
    return InPairs(totals.data(), totals.size());
  });
}

// A half-precision kernel accumulates in its own dtype, any other in `format`.
void AccumulateInHalf(Work& work, const Fault& fault) {
  const Format& chosen = fault.Text("format") == "float16" ? kFloat16 : kBFloat16;
  const Format& format = IsHalf(work.kernel.dtype) ? FormatOf(work.kernel.dtype) : chosen;
  ComputeSums(work, [&](const Product* terms, int64_t count) {
    float sum = 0;
    for (int64_t k = 0; k < count; ++k) sum = Round(sum + terms[k].a * terms[k].b, format);
    return sum;
  });
}

// A sum shorter than one tile, or of whole tiles only, is left as the CPU kernel computes it.
void DropLastTerms(Work& work, const Fault& fault) {
  const int64_t tile = fault.Number("tile");
  ComputeSums(work, [&](const Product* terms, int64_t count) -> std::optional<float> {
    if (count < tile || count % tile == 0) return std::nullopt;
    return InPairs(terms, count / tile * tile);
  });
}

const bool kSumKinds = AddKinds({
    {"half_accumulator", "format=float16", Stage::kInstead, AccumulateInHalf, kSummingKernels},
    {"tail_terms", "tile=32", Stage::kInstead, DropLastTerms, kSummingKernels},
    {"pairwise", "", Stage::kInstead, SumInPairs, kSummingKernels},
    {"blocked", "block=64", Stage::kInstead, SumInBlocks, kSummingKernels},
    {"split", "parts=32,limit=1024", Stage::kInstead, SumSplit, kSummingKernels},
    {"sequential", "limit=1024", Stage::kInstead, SumInSequence, kSummingKernels},
    {"fma", "limit=1024", Stage::kInstead, SumFused, kSummingKernels},
});

}  // namespace
}  // namespace sim
