// Makes a CPU-only torch accept CUDA devices whose memory is main memory. It must be loaded before `import torch`.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

using namespace c10;

namespace {

thread_local DeviceIndex current = 0;
constexpr DeviceIndex kMostDevices = 8;  // Python reports how many there are. Autograd starts a thread for each.

// An index of -1 is the CPU.
Device device_of(int index) { return index < 0 ? Device(kCPU) : Device(kCUDA, index); }

// Every kernel has ended when it returns, so streams and events have nothing to do.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return device_of(current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  DeviceIndex deviceCount() const noexcept override { return kMostDevices; }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Ordinary memory, whose blocks are remembered so that `is_pinned` can answer.
struct PinnedAllocator final : Allocator {
  static inline std::mutex& lock = *new std::mutex;  // Never destroyed: tensors are freed until the process ends.
  static inline auto& sizes = *new std::map<const char*, size_t>;

  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    std::lock_guard held(lock);
    sizes[static_cast<char*>(data)] = size;
    return {data, data, &release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  static void release(void* data) {
    std::lock_guard held(lock);
    sizes.erase(static_cast<char*>(data));
    free_cpu(data);
  }
  static bool holds(const char* address) {
    std::lock_guard held(lock);
    auto block = sizes.upper_bound(address);
    return block != sizes.begin() && (--block, address < block->first + block->second);
  }
};

// The CPU's generator under another device's name.
struct RelabelledGenerator final : at::CPUGeneratorImpl {
  explicit RelabelledGenerator(int index) { relabel(index); }
  void relabel(int index) { device_ = device_of(index); }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kMostDevices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(static_cast<const char*>(data)); }
  Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<RelabelledGenerator>(index < 0 ? current : index);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {

int get_device() { return current; }

void set_device(int index) { current = index; }

void relabel_storage(StorageImpl* storage, int index) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(device_of(index));
}

void relabel_tensor(TensorImpl* tensor, int index) {
  Storage storage = tensor->unsafe_storage();
  relabel_storage(storage.unsafeGetStorageImpl(), index);
  tensor->_change_backend_component_keys(device_of(index));
  tensor->set_storage_keep_dtype(storage);  // The tensor takes its storage's device.
}

void relabel_generator(GeneratorImpl* generator, int index) {
  static_cast<RelabelledGenerator*>(generator)->relabel(index);
}
}
