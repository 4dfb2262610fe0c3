// The snake activation, y = x + sin²(αx) / α, as a Paddle extension for the CPU.
#include <cmath>
#include <vector>

#include "paddle/extension.h"

// Eager tensors may be views, and these loops know nothing of strides.
static paddle::Tensor Dense(paddle::Tensor tensor) { return tensor.contiguous(); }

std::vector<paddle::Tensor> Forward(const paddle::Tensor& input, float alpha) {
  paddle::Tensor x = Dense(input), y = paddle::empty_like(x);
  PD_DISPATCH_FLOATING_TYPES(x.type(), "snake", ([&] {
    for (int64_t i = 0; i < x.numel(); ++i) {
      data_t value = x.data<data_t>()[i], sine = std::sin(alpha * value);
      y.data<data_t>()[i] = value + sine * sine / alpha;
    }
  }));
  return {y};
}

std::vector<paddle::Tensor> Backward(const paddle::Tensor& input, const paddle::Tensor& upstream, float alpha) {
  paddle::Tensor x = Dense(input), dy = Dense(upstream), dx = paddle::empty_like(x);
  PD_DISPATCH_FLOATING_TYPES(x.type(), "snake_grad", ([&] {
    for (int64_t i = 0; i < x.numel(); ++i) {
      dx.data<data_t>()[i] = dy.data<data_t>()[i] * (1 + std::sin(2 * alpha * x.data<data_t>()[i]));
    }
  }));
  return {dx};
}

PD_BUILD_OP(snake).Inputs({"X"}).Outputs({"Y"}).Attrs({"alpha: float"}).SetKernelFn(PD_KERNEL(Forward));

PD_BUILD_GRAD_OP(snake)
    .Inputs({"X", paddle::Grad("Y")})
    .Outputs({paddle::Grad("X")})
    .Attrs({"alpha: float"})
    .SetKernelFn(PD_KERNEL(Backward));
