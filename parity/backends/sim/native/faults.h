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
  kStored,   // acts on the device's own memory, once the outputs are in it
  kRuntime,  // is of an entry of the runtime, and not of a kernel
};

struct Kind {
  const char* name;
  const char* options;  // with their defaults, as `key=value,...`
  Stage stage;
  Hook apply;
  const char* kernels = nullptr;         // the only ones that it is implemented for
  void (*watch)(const Call&) = nullptr;  // sees the end of every launch while the kind is planted anywhere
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
  bool Strikes(int card, double size);

  // The outputs to spoil: the chosen one, else all of a gradient kernel and the first of any other.
  std::vector<DenseTensor*> Targets(const Work& work) const;
};

// Each file of kinds adds its own while the library loads.
std::vector<Kind>& Kinds();
bool AddKinds(std::initializer_list<Kind> kinds);

std::vector<Fault>& PlantedFaults();
bool IsEntry(const std::string& name);

// Adds to the count of changed elements. Launch counts those in outputs itself.
void CountChanged(int64_t elements);

std::vector<Fault> ParseFaults(const std::string& text);

// The position of an argument given by name or by position; -1 if there is none.
int Position(const Names& arguments, const std::string& wanted);

// Replaces each element x, at flat index i, of a floating-point twin by change(x, i). A complex one counts as two.
template <typename Change>
void Edit(DenseTensor* twin, Change change) {
  if (!HasData(twin)) return;
  const auto edit = [&](auto* values, int parts) {
    for (int64_t i = 0, count = parts * twin->numel(); i < count; ++i) values[i] = change(double{values[i]}, i);
  };
  if (twin->dtype() == DataType::FLOAT32) edit(Elements<float>(*twin), 1);
  if (twin->dtype() == DataType::COMPLEX64) edit(Elements<float>(*twin), 2);
  if (twin->dtype() == DataType::FLOAT64) edit(Elements<double>(*twin), 1);
}

template <typename Change>
void EditAll(const Work::Twins& arguments, Change change) {
  for (const auto& list : arguments)
    for (DenseTensor* twin : list) Edit(twin, change);
}

// Bits that look random, and depend only on `x`.
inline uint64_t Scramble(uint64_t x) {
  for (const uint64_t odd : {0xbf58476d1ce4e5b9, 0x94d049bb133111eb}) x = (x ^ x >> 30) * odd;
  return x ^ x >> 31;
}

}  // namespace sim
