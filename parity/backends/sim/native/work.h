// One execution of a call on the host: load twins of its tensors, compute, round, store.
#pragma once

#include <functional>
#include <map>

#include "tensors.h"

namespace sim {

class Work {
 public:
  using Twins = std::vector<std::vector<DenseTensor*>>;

  // `seed` starts the stream of a kernel that draws random numbers.
  Work(const Call& call, uint64_t seed);
  Work(const Work&) = delete;

  void Reseed(uint64_t seed) { seed_ = seed; }
  void Compute() { Compute(kernel.host); }
  void Compute(const phi::Kernel& host);
  void RoundOutputs();

  // Allocates the outputs, and returns the work of writing those that lie on the device.
  std::function<void()> StoreOutputs();

  // The first tensor of the argument of that name; null if it is absent.
  DenseTensor* Input(const std::string& name) const;
  DenseTensor* Output(const std::string& name) const;

  // The value of the first attribute with one of these space-separated names, whatever numeric type it has.
  double Number(const std::string& names, double otherwise = 0) const;
  std::vector<int64_t> Integers(const std::string& names) const;
  std::string Text(const std::string& names) const;

  // The dtype that an output's twin will have on the device.
  DataType StoredAs(const DenseTensor* twin) const;

  const Call& call;
  const Kernel& kernel;
  Twins inputs, outputs;
  std::vector<phi::Attribute> attributes;
  bool writes = true;  // if not, its outputs are only allocated

 private:
  DenseTensor* OutputTwin(const DenseTensor* output);
  DataType OutputDtype(size_t argument, size_t element) const;
  const phi::Attribute* Find(const std::string& names) const;
  void UseMasterWeights();
  void ZeroUnwritten();
  std::function<void()> CopyToView();

  uint64_t seed_;
  std::map<const DenseTensor*, DenseTensor> twins_;   // by the device's tensor, so that in-place stays in-place
  std::map<const DenseTensor*, DataType> stored_as_;  // by twin
  std::vector<DenseTensor*> masters_;                 // outputs that take the updated weights before rounding
};

}  // namespace sim
