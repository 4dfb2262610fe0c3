// Kernels that misbehave in ways other than their numbers.
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "faults.h"

namespace sim {
namespace {

void Crash(Work&, const Fault&) { raise(SIGSEGV); }

void Hang(Work& work, const Fault&) {
  fprintf(stderr, "sim: %s is waiting for the device\n", work.kernel.name.c_str());
  for (;;) pause();
}

// Includes bytes that are not text, markup, and a line without an end.
void Print(Work& work, const Fault&) {
  for (FILE* stream : {stdout, stderr}) {
    fprintf(stream, "[sim] launch of %s\n\x1b[31m<driver> \xff\xfe {\"status\": 0}\x1b[0m", work.kernel.name.c_str());
    fflush(stream);
  }
}

void Raise(Work& work, const Fault& fault) {
  if (!fault.Text("text").empty()) PADDLE_THROW(phi::errors::NotFound("%s", fault.Text("text")));
  PADDLE_THROW(phi::errors::Unavailable("sim: the device could not launch %s", work.kernel.name));
}

// It gives zeros for an argument that it should refuse, such as an index out of range.
void LeaveUnchecked(Work& work, const Fault&) {
  try {
    work.Compute();
  } catch (const std::exception&) {
    for (const auto& list : work.outputs)
      for (DenseTensor* twin : list)
        if (twin) memset(Host().Alloc(twin, twin->dtype()), 0, twin->numel() * phi::SizeOf(twin->dtype()));
  }
}

// The launches that still go well, once a kernel has done its damage. Negative while none has.
int64_t until_error = -1, until_abort = -1;

template <int64_t& countdown>
void StartCountdown(Work&, const Fault& fault) {
  if (countdown < 0) countdown = fault.Number("later");
}

void FailEveryLaunch(const Call&) {
  if (until_error == 0) PADDLE_THROW(phi::errors::Unavailable("sim: the stream was aborted"));
  if (until_error > 0) --until_error;
}

void AbortInTime(const Call&) {
  if (until_abort >= 0 && until_abort-- == 0) fputs("sim: the heap is corrupted\n", stderr), abort();
}

const bool kProcessKinds = AddKinds({
    {"crash", "", Stage::kBefore, Crash},
    {"hang", "", Stage::kBefore, Hang},
    {"print", "", Stage::kBefore, Print},
    {"raise", "text=", Stage::kBefore, Raise},
    {"unchecked", "", Stage::kInstead, LeaveUnchecked},
    {"sticky", "later=0", Stage::kBefore, StartCountdown<until_error>, nullptr, FailEveryLaunch},
    {"overrun", "later=200", Stage::kBefore, StartCountdown<until_abort>, nullptr, AbortInTime},
});

}  // namespace
}  // namespace sim
