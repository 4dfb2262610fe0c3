// The kernels that are sums of products, written out so that the order and precision of the additions can be chosen.
#pragma once

#include <functional>
#include <optional>

#include "work.h"

namespace sim {

struct Product {
  float a, b;
};

// Adds up `count` products, or declines, which leaves the CPU kernel's result.
using Adder = std::function<std::optional<float>(const Product* terms, int64_t count)>;

inline constexpr char kSummingKernels[] =
    "add_grad bmm bmm_grad conv2d depthwise_conv2d dot linear_v2 matmul matmul_grad mean mean_all mv squared_l2_norm "
    "sum";

// Runs the CPU kernel for its checks and shapes, then computes its float32 outputs again with `add`.
void ComputeSums(Work& work, const Adder& add);

}  // namespace sim
