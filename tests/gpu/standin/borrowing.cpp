// Has CPU tensors borrow the CUDA allocator's blocks. On the stand-in those are host memory, so real
// training runs on them, fragments them and runs out of them.
#include <c10/core/CPUAllocator.h>

#include <atomic>

namespace {
std::atomic<long> allocations{0}, doomed{-1};

struct Borrower final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const bool fails = bytes && allocations++ == doomed;
    auto block = c10::GetAllocator(c10::kCUDA)->allocate(fails ? size_t{1} << 46 : bytes);
    block.unsafe_set_device(c10::kCPU);
    return block;
  }
  c10::DeleterFnPtr raw_deleter() const override { return c10::GetAllocator(c10::kCUDA)->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
}  // namespace

extern "C" void borrow(bool on) {
  static auto* borrower = new Borrower;  // storages point at it until the process ends
  c10::SetCPUAllocator(on ? borrower : c10::GetDefaultCPUAllocator(), 1);
}

// Makes the allocation with that number, counted from now, run out of memory. Returns the count until now.
extern "C" long fail_at(long number) {
  doomed = number;
  return allocations.exchange(0);
}
