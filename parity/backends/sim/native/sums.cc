#include "sums.h"

#include <array>

namespace sim {
namespace {

// One axis of out = Σ x·y, with its stride in x, y and out. The stride is 0 in a tensor that lacks the axis.
struct Axis {
  int64_t size;
  std::array<int64_t, 3> strides;
};
using Axes = std::vector<Axis>;
using Offsets = std::array<int64_t, 3>;
enum Role { kX, kY, kOut };

std::vector<Offsets> Enumerate(const Axes& axes) {
  std::vector<Offsets> all{{0, 0, 0}};
  for (const Axis& axis : axes) {
    std::vector<Offsets> longer;
    longer.reserve(all.size() * axis.size);
    for (const Offsets& at : all)
      for (int64_t i = 0; i < axis.size; ++i)
        longer.push_back({at[0] + i * axis.strides[0], at[1] + i * axis.strides[1], at[2] + i * axis.strides[2]});
    all.swap(longer);
  }
  return all;
}

// Computes the tensor in role `result` from the other two, summing over the axes that it lacks. With x or y as the
// result and the output's gradient as out, this is the gradient. A null factor counts as ones. Tells whether it did so.
bool Contract(const Axes& axes, const std::array<const DenseTensor*, 3>& tensors, Role result, const Adder& add) {
  if (!HasFloats(tensors[result])) return false;
  const int a = result == kX ? kY : kX, b = result == kOut ? kY : kOut;
  for (const int factor : {a, b})
    if (tensors[factor] && !HasFloats(tensors[factor])) return false;
  Axes kept, summed;
  for (const Axis& axis : axes) (axis.strides[result] ? kept : summed).push_back(axis);
  const std::vector<Offsets> steps = Enumerate(summed);
  const float* first = tensors[a] ? Elements<float>(*tensors[a]) : nullptr;
  const float* second = tensors[b] ? Elements<float>(*tensors[b]) : nullptr;
  std::vector<Product> terms(steps.size());
  for (const Offsets& at : Enumerate(kept)) {
    for (size_t k = 0; k < steps.size(); ++k)
      terms[k] = {first ? first[at[a] + steps[k][a]] : 1, second ? second[at[b] + steps[k][b]] : 1};
    const auto sum = add(terms.data(), terms.size());
    if (!sum) return false;
    Elements<float>(*tensors[result])[at[result]] = *sum;
  }
  return true;
}

using Shape = std::vector<int64_t>;

Shape ShapeOf(const DenseTensor& tensor) { return common::vectorize(tensor.dims()); }

// Prepends the axes of three shapes that broadcast; `strides` are those of their last axes.
Axes Broadcast(std::array<Shape, 3> shapes, Offsets strides, Axes axes = {}) {
  while (!shapes[kX].empty() || !shapes[kY].empty() || !shapes[kOut].empty()) {
    Axis axis{1, {0, 0, 0}};
    for (const Role role : {kX, kY, kOut}) {
      if (shapes[role].empty()) continue;
      if (const int64_t size = shapes[role].back(); size != 1) {
        axis.size = size;
        axis.strides[role] = std::exchange(strides[role], strides[role] * size);
      }
      shapes[role].pop_back();
    }
    axes.insert(axes.begin(), axis);
  }
  return axes;
}

Axes MatmulAxes(Shape x, Shape y, bool transpose_x, bool transpose_y) {
  if (x.size() == 1) x = {1, x[0]}, transpose_x = false;
  if (y.size() == 1) y = {y[0], 1}, transpose_y = false;
  const int64_t m = x.end()[transpose_x ? -1 : -2], k = x.end()[transpose_x ? -2 : -1],
                n = y.end()[transpose_y ? -2 : -1];
  x.resize(x.size() - 2), y.resize(y.size() - 2);
  Shape batch;
  for (const Axis& axis : Broadcast({x, y, {}}, {1, 1, 1})) batch.push_back(axis.size);
  return Broadcast({x, y, batch}, {m * k, k * n, m * n},
                   {{m, {transpose_x ? 1 : k, 0, n}},
                    {n, {0, transpose_y ? k : 1, 1}},
                    {k, {transpose_x ? m : 1, transpose_y ? 1 : n, 0}}});
}

void Matmul(Work& work, const std::vector<DenseTensor>& in, const Adder& add) {
  const Axes axes = MatmulAxes(ShapeOf(in[0]), ShapeOf(in[1]), work.Number("transpose_x"),
                               work.Number("transpose_y transpose_weight"));
  if (work.kernel.IsGradient()) {
    Contract(axes, {work.outputs[0][0], &in[1], &in[2]}, kX, add);
    Contract(axes, {&in[0], work.outputs[1][0], &in[2]}, kY, add);
    return;
  }
  DenseTensor* out = work.outputs[0][0];
  if (Contract(axes, {&in[0], &in[1], out}, kOut, add) && work.kernel.op == "linear_v2" && HasFloats(&in[2]))
    for (int64_t i = 0; i < out->numel(); ++i) Elements<float>(*out)[i] += Elements<float>(in[2])[i % in[2].numel()];
}

void Reduce(Work& work, const std::vector<DenseTensor>& in, const Adder& add) {
  const std::string& op = work.kernel.op;
  const Shape shape = ShapeOf(in[0]), axes = op == "dot" ? Shape{-1} : work.Integers("dims axis");
  Shape kept = shape;
  if (axes.empty() || shape.empty() || work.Number("reduce_all")) kept.clear();
  else
    for (const int64_t axis : axes) kept[(axis + shape.size()) % shape.size()] = 1;
  DenseTensor* out = work.outputs[0][0];
  const DenseTensor* other = op == "dot" ? &in[1] : op == "squared_l2_norm" ? &in[0] : nullptr;
  if (Contract(Broadcast({shape, shape, kept}, {1, 1, 1}), {&in[0], other, out}, kOut, add) &&
      OneOf(op, "mean mean_all"))
    for (int64_t i = 0; i < out->numel(); ++i) Elements<float>(*out)[i] /= in[0].numel() / out->numel();
}

void AddGradient(Work& work, const std::vector<DenseTensor>& in, const Adder& add) {
  if (work.Number("axis", -1) != -1) return;
  const Axes axes = Broadcast({ShapeOf(in[0]), ShapeOf(in[1]), ShapeOf(in[2])}, {1, 1, 1});
  if (in[0].numel() != in[2].numel()) Contract(axes, {work.outputs[0][0], nullptr, &in[2]}, kX, add);
  if (in[1].numel() != in[2].numel()) Contract(axes, {nullptr, work.outputs[1][0], &in[2]}, kY, add);
}

void Convolve(Work& work, const std::vector<DenseTensor>& in, const Adder& add) {
  const DenseTensor &image = in[0], &filter = in[1], &out = *work.outputs[0][0];
  if (!HasFloats(&out) || !HasFloats(&image) || !HasFloats(&filter)) return;
  const Shape order = work.Text("data_format") == "NHWC" ? Shape{0, 3, 1, 2} : Shape{0, 1, 2, 3};
  const auto size = [&](const DenseTensor& tensor, int axis) { return tensor.dims()[order[axis]]; };
  const auto stride = [&](const DenseTensor& tensor, int axis) { return Extent(tensor, order[axis] + 1); };
  const Shape steps = work.Integers("strides"), paddings = work.Integers("paddings paddings_t");
  Shape gaps = work.Integers("dilations dilations_t"), before(2);
  for (const int i : {0, 1}) {
    const std::string algorithm = work.Text("padding_algorithm");
    const int64_t lacking = (size(out, 2 + i) - 1) * steps[i] + filter.dims()[2 + i] - size(image, 2 + i);
    if (algorithm == "SAME") before[i] = std::max<int64_t>(lacking, 0) / 2, gaps[i] = 1;
    else if (algorithm != "VALID") before[i] = paddings[paddings.size() == 4 ? 2 * i : i];
  }
  const int64_t depth = filter.dims()[1], height = filter.dims()[2], width = filter.dims()[3];
  const int64_t per_group = size(out, 1) / (size(image, 1) / depth), rows = size(image, 2), columns = size(image, 3);
  const Shape along{stride(image, 0), stride(image, 1), stride(image, 2), stride(image, 3)};
  const float *pixels = Elements<float>(image), *weights = Elements<float>(filter);
  std::vector<Product> terms(depth * height * width);
  for (int64_t i = 0; i < out.numel(); ++i) {
    const auto at = [&](int axis) { return i / stride(out, axis) % size(out, axis); };
    const int64_t top = at(2) * steps[0] - before[0], left = at(3) * steps[1] - before[1];
    const float* group = pixels + at(0) * along[0] + at(1) / per_group * depth * along[1];
    const float* weight = weights + at(1) * terms.size();
    for (size_t k = 0; k < terms.size(); ++k) {
      const int64_t row = top + k / width % height * gaps[0], column = left + k % width * gaps[1];
      const bool inside = row >= 0 && row < rows && column >= 0 && column < columns;
      terms[k] = {inside ? group[k / width / height * along[1] + row * along[2] + column * along[3]] : 0, weight[k]};
    }
    if (const auto sum = add(terms.data(), terms.size())) Elements<float>(out)[i] = *sum;
  }
}

}  // namespace

void ComputeSums(Work& work, const Adder& add) {
  std::vector<DenseTensor> inputs;  // copies, since an output may take an input's place
  for (const auto& list : work.inputs) inputs.push_back(Load(*list[0]));
  work.Compute();
  const std::string& op = work.kernel.op;
  if (op == "add_grad") return AddGradient(work, inputs, add);
  if (OneOf(op, "conv2d depthwise_conv2d")) Convolve(work, inputs, add);
  else if (OneOf(op, "dot mean mean_all squared_l2_norm sum")) Reduce(work, inputs, add);
  else Matmul(work, inputs, add);
}

}  // namespace sim
