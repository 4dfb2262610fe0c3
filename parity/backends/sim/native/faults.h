// Faults: changes, planted by name, to the way a kernel works. Honest variants of a kernel use the same switch.
#pragma once

#include "work.h"

namespace sim {

struct Fault;
using Hook = void (*)(Work&, const Fault&);

enum class Stage {
  kBefore,   // changes inputs or attributes
  kInstead,  // computes the outputs
  kAfter,    // changes outputs before they are rounded
  kRounded,  // changes outputs as they will be stored
};

struct Kind {
  const char* name;
  const char* options;  // with their defaults, as `key=value,...`
  Stage stage;
  Hook apply;
  const char* kernels = nullptr;  // the only ones that it is implemented for
};

struct Fault {
  const Kind* kind;
  std::string op, dtype;
  std::map<std::string, std::string> options;
  int64_t calls = 0;

  const std::string& Text(const std::string& key) const { return options.at(key); }
  double Number(const std::string& key) const { return ParseNumber(Text(key), key); }

  // Counts the call, and tells whether this fault acts on it.
  bool Strikes(const Call& call);

  // The outputs to spoil: the chosen one, else all of a gradient kernel and the first of any other.
  std::vector<DenseTensor*> Targets(const Work& work) const;
};

// Each file of kinds adds its own while the library loads.
std::vector<Kind>& Kinds();
bool AddKinds(std::initializer_list<Kind> kinds);

std::vector<Fault> ParseFaults(const std::string& text);

// The position of an argument given by name or by position; -1 if there is none.
int Position(const Names& arguments, const std::string& wanted);

// Replaces each element x, at flat index i, of a floating-point twin by change(x, i).
template <typename Change>
void Edit(DenseTensor* twin, Change change) {
  if (!HasData(twin)) return;
  const auto edit = [&](auto* values) {
    for (int64_t i = 0, count = twin->numel(); i < count; ++i) values[i] = change(double{values[i]}, i);
  };
  if (twin->dtype() == DataType::FLOAT32) edit(static_cast<float*>(twin->data()));
  if (twin->dtype() == DataType::FLOAT64) edit(static_cast<double*>(twin->data()));
}

}  // namespace sim
