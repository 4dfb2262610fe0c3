#include "tensors.h"

#include "paddle/phi/backends/context_pool.h"

namespace sim {
namespace {

template <typename To, typename From>
void Convert(const void* from, void* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) static_cast<To*>(to)[i] = static_cast<To>(static_cast<const From*>(from)[i]);
}

// Copies between a view's storage and its elements in logical order.
void CopyStrided(const DenseTensor& view, char* packed, bool to_view) {
  const int64_t width = phi::SizeOf(view.dtype()), count = view.numel();
  const int rank = view.dims().size();
  const int64_t *dims = view.dims().Get(), *strides = view.strides().Get();
  char* element = Elements<char>(view);
  std::vector<int64_t> index(rank);
  for (int64_t i = 0; i < count; ++i, packed += width) {
    to_view ? memcpy(element, packed, width) : memcpy(packed, element, width);
    for (int axis = rank - 1; axis >= 0; --axis) {
      element += strides[axis] * width;
      if (++index[axis] < dims[axis]) break;
      element -= strides[axis] * dims[axis] * width;
      index[axis] = 0;
    }
  }
}

// Given an empty tensor, some CPU kernels leave a sum of no terms as it lay in memory.
struct ClearingAllocator : phi::Allocator {
  explicit ClearingAllocator(const phi::Allocator& plain) : plain(const_cast<phi::Allocator&>(plain)) {}

  AllocationPtr Allocate(size_t bytes) override {
    AllocationPtr memory = plain.Allocate(bytes);
    if (clears_memory && bytes) memset(memory->ptr(), 0, bytes);
    return memory;
  }

  phi::Allocator& plain;
};

}  // namespace

bool clears_memory = false;

phi::CPUContext& Host() {
  static phi::CPUContext& host = *[] {
    const phi::DeviceContext& cpu = *phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
    auto* context = new phi::CPUContext(phi::CPUPlace());
    context->SetAllocator(new ClearingAllocator(cpu.GetAllocator()));
    context->SetHostAllocator(&cpu.GetHostAllocator());
    context->SetZeroAllocator(&cpu.GetZeroAllocator());
    context->SetHostZeroAllocator(&cpu.GetHostZeroAllocator());
    context->SetGenerator(new phi::Generator(0));
    context->SetHostGenerator(context->GetGenerator());
    return context;
  }();
  return host;
}

std::recursive_mutex& DeviceMutex() {
  static auto& mutex = *new std::recursive_mutex;
  return mutex;
}

void* AllocateUnlocked(const phi::DeviceContext& owner, DenseTensor* tensor, DataType dtype) {
  const std::shared_ptr<void> at_exit(nullptr, [](void*) { DeviceMutex().lock(); });
  DeviceMutex().unlock();
  return owner.Alloc(tensor, dtype);
}

const Format& FormatOf(DataType dtype) {
  return dtype == DataType::FLOAT16 ? kFloat16 : dtype == DataType::BFLOAT16 ? kBFloat16 : kFloat32;
}

// Paddle 2.6 gives plug-ins no accessor for it.
const Memory& MemoryOf(const DenseTensor& tensor) {
  struct Opened : DenseTensor {
    using DenseTensor::holder_;
  };
  return tensor.*&Opened::holder_;
}

DenseTensor TwinOver(const Memory& memory, const DenseTensor& tensor) {
  return DenseTensor(memory, {Widened(tensor.dtype()), tensor.dims(), tensor.layout()});
}

bool HasData(const DenseTensor* tensor) {
  return tensor && MemoryOf(*tensor) && MemoryOf(*tensor)->ptr() && MemoryOf(*tensor)->size() > 0 &&
         tensor->numel() > 0;
}

int64_t Extent(const DenseTensor& tensor, int first, int end) {
  int64_t count = 1;
  for (int axis = first; axis < std::min(end, tensor.dims().size()); ++axis) count *= tensor.dims()[axis];
  return count;
}

DenseTensor Load(const DenseTensor& tensor) {
  if (!MemoryOf(tensor)) return TwinOver(nullptr, tensor);
  DenseTensor twin = TwinOver(std::make_shared<phi::Allocation>(nullptr, 0, phi::CPUPlace()), tensor);
  if (!HasData(&tensor)) return twin;

  const int64_t count = tensor.numel(), bytes = count * phi::SizeOf(tensor.dtype());
  const void* from = tensor.data();
  std::vector<char> packed;
  if (!tensor.meta().is_contiguous()) {
    packed.resize(bytes);
    CopyStrided(tensor, packed.data(), false);
    from = packed.data();
  } else if (tensor.meta().offset + bytes > tensor.capacity()) {
    Fail("an input's memory is too small for its shape and dtype");
  }
  void* to = Host().Alloc(&twin, twin.dtype());
  if (tensor.dtype() == DataType::FLOAT16) Convert<float, phi::dtype::float16>(from, to, count);
  else if (tensor.dtype() == DataType::BFLOAT16) Convert<float, phi::dtype::bfloat16>(from, to, count);
  else memcpy(to, from, bytes);
  return twin;
}

void Store(const DenseTensor& twin, DataType dtype, void* memory) {
  if (dtype == DataType::FLOAT16) Convert<phi::dtype::float16, float>(twin.data(), memory, twin.numel());
  else if (dtype == DataType::BFLOAT16) Convert<phi::dtype::bfloat16, float>(twin.data(), memory, twin.numel());
  else memcpy(memory, twin.data(), twin.numel() * phi::SizeOf(dtype));
}

void StoreStrided(const DenseTensor& twin, DenseTensor* view) {
  std::vector<char> packed(twin.numel() * phi::SizeOf(view->dtype()));
  Store(twin, view->dtype(), packed.data());
  CopyStrided(*view, packed.data(), true);
}

}  // namespace sim
